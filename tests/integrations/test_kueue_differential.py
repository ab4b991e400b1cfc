"""Moorage against what a real Kueue did with the same random queues and jobs.

kueue_answers.txt has a line for each seed, with the outcome of each step. `tests/support/real_kueue.py` makes it.
"""

import os
from pathlib import Path

import pytest

from tests.support.kueue_cases import case_of, moorage_outcomes, shares_fairly
from tests.support.real_kueue import answers
from tests.support.seeds import seeds

LINES = (line.split(": ") for line in Path(__file__).with_name("kueue_answers.txt").read_text().splitlines())
KUEUES = {int(seed): outcomes.split(",") for seed, outcomes in LINES}

# The differences that docs/kueue.md lists. Each seed has the step at which the two part, and what Moorage does there.
DIFFERENCES = {
    "Kueue gives freed quota to a StrictFIFO head before it tries the others": {
        9: (10, "+4x -1"),
        15: (9, "+4x +6x -0"),
        31: (9, "+6x -0"),
        41: (9, "+7x -0"),
        47: (9, "+6x -0"),
        55: (11, "+8x -2"),
        59: (9, "+8x -0"),
        113: (10, "+8x -1"),
        117: (9, "+5x +8x -0"),
        119: (11, "+4y -2"),
        125: (10, "+5x +7x -1"),
        137: (10, "+6x -1"),
        177: (9, "+6x -0"),
        201: (10, "+3x +6x +7x -2"),
        273: (10, "+6x -1"),
        285: (9, "+7x -0"),
        207: (10, "+7x +8x -1"),
        243: (10, "+7y +8y -1"),
        251: (10, "+7x -1"),
        259: (11, "+5x -2"),
        289: (9, "+3x -0"),
    },
    "Kueue tries one job of every queue before the second of any": {
        89: (9, "+3x +6x -0"),
        111: (10, "+5x +6x -1"),
        181: (9, "+6x +7x -0"),
        229: (9, "+8x -0"),
        235: (9, "+7x -0"),
        247: (9, "+4y +8y -0"),
        277: (10, "+5x +7x -1"),
    },
    "in Kueue, a head that would borrow keeps quota that it could not use, or that is another queue's own": {
        97: (4, "+4x"),
        313: (10, "+7x -1"),
    },
    "in Kueue, a head that could never be admitted holds up its queue": {83: (7, "+7x")},
    "with PreemptionOverBorrowing, Kueue can leave a job waiting that could start": {
        114: (8, "+8x -0 -1"),
        248: (7, "+7y"),
        301: (9, "+5x +6y -0"),
    },
    "with fair sharing, Kueue evicts from a cohort that borrows only in another flavor": {262: (5, "")},
}
KNOWN = {seed: difference for seeds in DIFFERENCES.values() for seed, difference in seeds.items()}


def first_difference(seed, **options):
    steps = enumerate(zip(moorage_outcomes(case_of(seed), **options), KUEUES[seed], strict=True))
    return next(((step, ours) for step, (ours, theirs) in steps if ours != theirs), None)


def test_admissions_flavors_and_evictions_are_kueues_but_for_the_known_differences():
    played = [*KUEUES][: len(seeds(len(KUEUES), in_ci=120))]
    assert {seed: first_difference(seed) for seed in played} == {seed: KNOWN.get(seed) for seed in played}


@pytest.mark.parametrize("seed", seeds(12, in_ci=4))
def test_a_cold_cache_decides_alike(seed):
    assert first_difference(seed, thorough=True) == KNOWN.get(seed)


@pytest.mark.skipif(not os.environ.get("KUEUE"), reason="KUEUE names no binary of Kueue, nor KUEUE_CRDS its CRDs")
@pytest.mark.parametrize("fair", [False, True])
async def test_the_real_kueue_still_answers_so(fair, tmp_path):
    asked = [seed for seed in range(0, 32, 2) if shares_fairly(seed) == fair]
    assert await answers(asked, tmp_path) == {seed: KUEUES[seed] for seed in asked}
