"""Moorage against what the real YuniKorn did with the same random queues and applications.

yunikorn_answers.txt has a line for each seed, with the outcome of each step. `tests/support/yunikorn_answers.py` makes
it. A case is compared up to the step at which the two part, and one of the differences below must show in that step.
"""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.peer_cases import first_difference
from tests.support.real_yunikorn import program
from tests.support.yunikorn_answers import answers
from tests.support.yunikorn_cases import Case, case_of, counts, moorage_outcomes
from tests.support.yunikorn_turns import possible_outcomes

LINES = (line.split(": ") for line in Path(__file__).with_name("yunikorn_answers.txt").read_text().splitlines())
YUNIKORNS = {int(seed): outcomes.split(",") for seed, outcomes in LINES}


class Parting(NamedTuple):
    """The step at which the two part. Each list has an application's pods on nodes, with the room held for more."""

    case: Case
    step: int
    ours: list
    theirs: list
    before: list
    our_outcome: str

    def cores(self, pods, queue):
        return sum(
            count * each.cpu
            for count, each in zip(pods, self.case.applications, strict=True)
            if queue in each.queue.path
        )

    def victims(self, pods):
        return [
            each for each, now, before in zip(self.case.applications, pods, self.before, strict=True) if now < before
        ]

    def is_yunikorns_with(self, **rule):
        """Say whether YuniKorn's order of turns would give our outcome, with one of its rules changed."""
        outcomes = () if self.case.preempts else possible_outcomes(self.case, **rule)
        return any(each[self.step] == self.our_outcome for each in outcomes)

    def has_part_of_a_gang(self, pods):
        return any(
            each.gang and 0 < count < each.members for each, count in zip(self.case.applications, pods, strict=True)
        )


def parting(seed, **options):
    case, theirs = case_of(seed), YUNIKORNS[seed]
    if (found := first_difference(moorage_outcomes(case, **options), theirs)) is None:
        return None
    step, ours = found
    before = theirs[step - 1] if step else " ".join("0" * len(case.applications))
    return Parting(
        case, step, *([*map(sum, zip(*counts(each), strict=True))] for each in (ours, theirs[step], before)), ours
    )


def yunikorn_places_a_gang_pod_by_pod(at):
    return at.is_yunikorns_with(whole_gangs=True)


def yunikorn_ends_a_preemption_with_part_of_a_gang(at):
    return at.case.preempts and at.has_part_of_a_gang(at.theirs) and not at.has_part_of_a_gang(at.ours)


def yunikorn_spares_a_pod_that_is_larger_than_what_a_guarantee_lacks(at):
    if not (at.case.preempts and at.victims(at.ours)):
        return False
    asker = at.case.applications[at.step]
    lacking = asker.queue.guaranteed - at.cores(at.theirs, asker.queue)
    return all(asker.cpu <= lacking < each.cpu for each in at.victims(at.ours))


def yunikorn_evicts_a_pod_whose_room_stays_idle(at):
    def wastes(pods):
        return any(each.cpu <= sum(at.case.nodes) - at.cores(pods, at.case.top) for each in at.victims(pods))

    return at.case.preempts and wastes(at.theirs) and not wastes(at.ours)


def yunikorn_evicts_a_queue_to_below_its_guarantee(at):
    def undercuts(pods):
        return any(at.cores(pods, each.queue) + each.cpu <= each.queue.guaranteed for each in at.victims(pods))

    return at.case.preempts and undercuts(at.theirs) and not undercuts(at.ours)


def yunikorn_lets_a_parent_take_more_than_its_guarantee_from_others(at):
    def oversteps(pods):
        return any(
            parent not in victim.queue.path and at.cores(pods, parent) > parent.guaranteed > 0
            for parent in at.case.applications[at.step].queue.path[1:]
            for victim in at.victims(pods)
        )

    return at.case.preempts and oversteps(at.theirs) and not oversteps(at.ours)


def yunikorn_compares_bytes_with_cores_in_a_fair_queue(at):
    return at.is_yunikorns_with(by_dominant_share=True)


# The differences that docs/yunikorn.md lists, each with the seeds that show it.
DIFFERENCES = {
    yunikorn_places_a_gang_pod_by_pod: [6, 40, 62, 74, 100, 172, 174, 194, 220, 232, 234, 236, 240, 264],
    yunikorn_ends_a_preemption_with_part_of_a_gang: [
        15,
        45,
        49,
        65,
        85,
        105,
        127,
        185,
        187,
        213,
        223,
        245,
        253,
        263,
        281,
        325,
        327,
        339,
        345,
        353,
        363,
        373,
    ],
    yunikorn_spares_a_pod_that_is_larger_than_what_a_guarantee_lacks: [225],
    yunikorn_evicts_a_pod_whose_room_stays_idle: [115, 125, 289],
    yunikorn_evicts_a_queue_to_below_its_guarantee: [137, 335],
    yunikorn_lets_a_parent_take_more_than_its_guarantee_from_others: [87, 347],
    yunikorn_compares_bytes_with_cores_in_a_fair_queue: [182],
}


def test_what_runs_and_what_is_evicted_is_as_in_yunikorn_but_for_the_known_differences():
    # For time, the rest are left to the runs that have the real one.
    seeds, found = list(YUNIKORNS)[: None if program("yunikorn-scheduler") else 80], defaultdict(list)
    for at in filter(None, map(parting, seeds)):
        found[next((shows for shows in DIFFERENCES if shows(at)), "unexplained")].append(at.case.seed)
    assert found == {shows: known for shows, each in DIFFERENCES.items() if (known := sorted({*each} & {*seeds}))}


@pytest.mark.parametrize("seed", [3, 10, 20, 32, 286])
def test_a_cold_cache_decides_alike(seed):
    assert parting(seed, thorough=True) is None


@pytest.mark.skipif(not program("yunikorn-scheduler"), reason="YUNIKORN names no folder with YuniKorn's programs")
async def test_the_real_yunikorn_still_answers_so(tmp_path):
    seeds = [seed for seed in YUNIKORNS if seed < 16]
    assert await answers(seeds, tmp_path) == {seed: YUNIKORNS[seed] for seed in seeds}
