"""Nothing that a tenant writes lifts its quota, keeps another queue from its guarantee, or shows another's names."""

from collections import Counter

import pytest

from moorage.core.fold.jobs import members
from moorage.plugins import shields
from tests.support.tenant_history import TenantHistory

OUTCOMES = """
    Preempted TimeLimitExceeded OverLimit OverUserLimit OverTimeLimit OverBudget OverGuarantee
    NamespaceNotAllowed hidden
"""


def run(seeds):
    seen = Counter()
    for seed in seeds:
        print("seed", seed)
        history = TenantHistory(seed)
        history.run(changes=30)
        seen += history.seen
    return seen


def test_it_holds_over_random_histories():
    seen = run(range(30))
    assert not [outcome for outcome in OUTCOMES.split() if not seen[outcome]]


@pytest.mark.parametrize(
    ("module", "name", "broken", "message"),
    [
        (members, "with_start_terms", lambda member, state: member, "beyond its limit|past their time limits"),
        (shields, "_is_reclaimed", lambda victim: False, "honest/owed"),
    ],
    ids=["terms do not bind", "any pod may call itself critical"],
)
def test_the_histories_find_an_escape(monkeypatch, module, name, broken, message):
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(AssertionError, match=message):
        run(range(30))
