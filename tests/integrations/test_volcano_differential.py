"""Moorage against what the real Volcano did with the same random queues and gangs.

volcano_answers.txt has a line for each seed, with each step's outcome. `tests/support/volcano_answers.py` makes it.
To save time, most seeds are compared only in a run that has the real Volcano too.
"""

from pathlib import Path

import pytest

from tests.support.peer_cases import first_difference, moorage_outcomes, read_answers
from tests.support.real_volcano import needs_volcano
from tests.support.volcano_answers import answers
from tests.support.volcano_cases import case_of
from tests.support.volcano_differences import explain

VOLCANOS = read_answers(Path(__file__).with_name("volcano_answers.txt"))

# The seeds in which the two part, by the function of `volcano_differences` that holds for that step.
DIFFERENCES = {
    "leaves_room_idle": [6, 18, 30, 39, 42, 72, 90, 108, 117, 123, 126, 129, 141, 144, 168, 186, 201, 219, 231],
    "enqueues_to_preempt": [5, 29, 35, 45, 49, 61, 83, 103, 119, 135, 157, 165, 221, 223, 229],
    "cuts_a_gang": [15, 17, 41, 101, 122, 127, 131, 169, 182, 239],
    "gives_the_room_to_another": [22, 59, 66, 121, 197, 207],
    "breaks_a_tie": [23, 26, 64, 87, 217],
    "lends_a_guarantee": [44, 74, 107, 164],
    "overrides_its_own_rules": [1, 57],
    "reclaims_what_is_deserved": [34, 154],
    "takes_a_minimum_before_extras": [105, 205],
    "preempts_and_reclaims_at_once": [111, 171],
    "judges_by_the_parent": [2],
    "reclaims_under_a_full_parent": [134],
    "keeps_a_stale_share": [176],
    "counts_what_is_not_enqueued": [198],
    "enqueues_in_another_order": [220],
    "reclaims_for_one_resource": [226],
    "preempts_beyond_its_share": [237],
}


def difference(seed, **options):
    case = case_of(seed)
    found = first_difference(moorage_outcomes(case, **options), VOLCANOS[seed])
    return found and (explain(case, *found, VOLCANOS[seed]) or f"unexplained at step {found[0]}: {found[1]}")


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, len(VOLCANOS)), marks=needs_volcano)], ids=["some", "the rest"]
)
def test_what_runs_waits_and_is_evicted_is_volcanos_but_for_the_known_differences(seeds):
    known = {seed: name for name, listed in DIFFERENCES.items() for seed in listed if seed in seeds}
    assert {seed: found for seed in seeds if (found := difference(seed))} == known


@pytest.mark.parametrize("seed", [7, 23])
def test_a_cold_cache_decides_alike(seed):
    assert difference(seed, thorough=True) == difference(seed)


@needs_volcano
async def test_the_real_volcano_still_answers_so(tmp_path):
    assert {seed: outcomes async for seed, outcomes in answers(range(6), tmp_path)} == {
        seed: VOLCANOS[seed] for seed in range(6)
    }
