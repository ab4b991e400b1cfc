"""Gives pytest the fixture `moorage_simulate`.

pytest imports this in every run wherever Moorage is installed, so it imports nothing of Moorage until a test asks.
"""

from functools import partial
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from moorage.adapters.testing.checked import CheckedSimulator


@pytest.fixture
def moorage_simulate(request: pytest.FixtureRequest) -> "CheckedSimulator":
    """Schedule builders, manifests and files in Moorage's simulator. Fail if a plugin raises or is wrongly cached."""
    from moorage.adapters.testing.checked import CheckedSimulator

    # pytest shows such a section only for a test that fails.
    show = partial(request.node.add_report_section, "call", "simulation")
    return CheckedSimulator(request.path.parent, show)
