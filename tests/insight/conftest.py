import math
from contextlib import ExitStack
from itertools import count

import pytest

from moorage.core.insight.forecast import expected_start, what_if
from moorage.core.insight.forecast import explain as explain_module
from tests.support.insight import logged
from tests.support.scene import default_policy


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    for module, budget in ((explain_module, "_SUGGESTING_SECONDS"), (expected_start, "_SECONDS"), (what_if, "SECONDS")):
        monkeypatch.setattr(module, budget, math.inf)


@pytest.fixture
def cluster(tmp_path):
    """Simulate these objects up to a time, with a log."""
    numbers = count()
    with ExitStack() as stack:

        def cluster(*objects, until=100.0, policy=None, **options):
            directory = tmp_path / f"log-{next(numbers)}"
            log = stack.enter_context(logged(directory, *objects, policy=policy or default_policy(), **options))
            return log.run(until)

        yield cluster
