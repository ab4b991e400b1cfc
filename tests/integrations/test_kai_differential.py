"""Moorage against what a real KAI did with the same random queues and gangs.

kai_answers.txt has a line for each seed, with the outcome of each step. `tests/support/kai_cases.py` makes it. Where
the two part, the step must meet the conditions of one of the differences that docs/kai.md lists.
"""

import os
from collections import Counter
from pathlib import Path

import pytest

from moorage.integrations.kai.queues import Part, divide
from tests.support.kai_cases import GPU, answers, case_of
from tests.support.peer_cases import Count, first_difference, moorage_outcomes, read_answers
from tests.support.real_kai import needs_kai

KAIS = read_answers(Path(__file__).with_name("kai_answers.txt"))
# A sixth of them, of both depths, unless KAI is set.
SEEDS = [seed for seed in KAIS if os.environ.get("KAI") or seed % 12 < 2]

DIFFERENCES = {
    "kai_starts_a_pod_and_evicts_it_at_once": (52, 159, 161),
    "kai_gives_a_preemptors_room_to_another": (57, 100, 114, 177, 179),
    "we_preempt_and_reclaim_in_one_plan": (30, 45, 75, 76, 78, 109, 162),
    "kai_places_all_that_fits_before_any_preempts": (26,),
    "kai_preempts_for_nothing_behind_a_hopeless_workload": (97, 127, 140, 175, 197),
    "kai_forgoes_a_reclaim_that_its_shares_allow": (4, 18, 22, 46, 155),
    "kai_counts_hopeless_workloads_in_shares": (28, 66, 96, 113, 128, 138, 169),
    "we_take_first_from_a_queue_beyond_its_share": (82, 186),
}


class Parting:
    """The first step of a case at which the outcomes differ."""

    def __init__(self, case, step, ours):
        self.gangs, self.queues, self.gpus = case.gangs, case.options["queues"], case.options["gpus"]
        self.ours, self.theirs = ours, KAIS[case.seed][step]
        earlier = KAIS[case.seed][step - 1] if step else {}
        self.before = {name: earlier.get(name, Count(0, self.gangs[name].pods, 0)) for name in ours}
        # What only we started, what only KAI did, and what each evicted.
        self.started, self.started_by_kai = self._more(ours, self.theirs), self._more(self.theirs, ours)
        self.victims, self.kais_victims = (
            [self.gangs[name] for name in ours if each[name].evicted > self.before[name].evicted]
            for each in (ours, self.theirs)
        )

    def _more(self, one, other):
        names = (name for name in one if one[name].running > max(other[name].running, self.before[name].running))
        return [self.gangs[name] for name in names]

    def path(self, queue):
        return [queue, *filter(None, [self.queues[queue].get("parentQueue")])]

    def by_queue(self, pods):
        """Add up the GPUs of so many pods of each gang, for its queue and that one's parent."""
        gpus = Counter()
        for name, count in pods.items():
            gpus.update(dict.fromkeys(self.path(self.gangs[name].queue), count * self.gangs[name].requests[GPU]))
        return gpus

    def kais_share(self, queue):
        """All that waits counts as wanted."""
        wants = self.by_queue({name: each.running + each.waiting for name, each in self.before.items()})
        parent = self.queues[queue].get("parentQueue")
        parts = {
            name: Part(min(wants[name], _limit(each)), each["quota"], each["priority"], each["weight"])
            for name, each in self.queues.items()
            if each.get("parentQueue") == parent
        }
        shares = divide(self.kais_share(parent) if parent else self.gpus, list(parts.values()))
        return dict(zip(parts, shares, strict=True))[queue]

    def hopeless(self):
        """List the gangs whose next pods are too few, beyond a limit, or not preemptible and beyond a quota."""
        firm = self.by_queue(
            {name: each.running for name, each in self.theirs.items() if self.gangs[name].priority >= 100}
        )
        for name, count in self.theirs.items():
            gang = self.gangs[name]
            pods = max(gang.minimum - count.running, 1)
            gpus = pods * gang.requests[GPU]
            beyond = (
                gpus > _limit(self.queues[queue])
                or (gang.priority >= 100 and firm[queue] + gpus > self.queues[queue]["quota"])
                for queue in self.path(gang.queue)
            )
            if count.waiting and (count.waiting < pods or any(beyond)):
                yield gang

    def preempts(self, gang):
        return any(each.queue == gang.queue and each.priority < gang.priority for each in self.victims)

    def reclaims(self, gang):
        return any(each.queue != gang.queue for each in self.victims)


def _limit(queue):
    return queue["limit"] if queue["limit"] >= 0 else 10**6


def kai_starts_a_pod_and_evicts_it_at_once(at):
    pairs = [(at.ours[name], at.theirs[name]) for name in at.ours]
    return all(ours.running == theirs.running and ours.evicted <= theirs.evicted for ours, theirs in pairs)


def kai_gives_a_preemptors_room_to_another(at):
    """The preemptor then waits, or evicts again."""
    evicts_again = any(gang not in at.victims for gang in at.kais_victims) and at.victims
    return at.kais_victims and at.started_by_kai and (at.started or evicts_again)


def we_preempt_and_reclaim_in_one_plan(at):
    return not at.kais_victims and any(at.preempts(gang) and at.reclaims(gang) for gang in at.started)


def kai_places_all_that_fits_before_any_preempts(at):
    return not at.kais_victims and at.started_by_kai and any(map(at.preempts, at.started))


def kai_preempts_for_nothing_behind_a_hopeless_workload(at):
    ahead = (
        gang
        for gang in at.started
        for each in at.hopeless()
        if each.queue == gang.queue and each.priority > gang.priority
    )
    return not at.kais_victims and any(map(at.preempts, ahead))


def kai_forgoes_a_reclaim_that_its_shares_allow(at):
    used = at.by_queue({name: each.running for name, each in at.ours.items()})
    entitled = (gang for gang in at.started if all(used[each] <= at.kais_share(each) for each in at.path(gang.queue)))
    return not at.started_by_kai and any(map(at.reclaims, entitled))


def kai_counts_hopeless_workloads_in_shares(at):
    used = at.by_queue({name: each.running for name, each in at.ours.items()})
    grown = (at.gangs[name] for name, each in at.ours.items() if each.running > at.before[name].running)
    beyond = (gang for gang in grown if any(used[each] > at.kais_share(each) for each in at.path(gang.queue)))
    return any(at.hopeless()) and any(map(at.reclaims, beyond))


def we_take_first_from_a_queue_beyond_its_share(at):
    used = at.by_queue({name: each.running for name, each in at.before.items()})
    ours, theirs = (
        {used[gang.queue] > at.kais_share(gang.queue) for gang in each} for each in (at.victims, at.kais_victims)
    )
    return not (at.started or at.started_by_kai) and (ours, theirs) == ({True}, {False})


KINDS = (
    kai_starts_a_pod_and_evicts_it_at_once,
    kai_gives_a_preemptors_room_to_another,
    we_preempt_and_reclaim_in_one_plan,
    kai_places_all_that_fits_before_any_preempts,
    kai_preempts_for_nothing_behind_a_hopeless_workload,
    kai_forgoes_a_reclaim_that_its_shares_allow,
    kai_counts_hopeless_workloads_in_shares,
    we_take_first_from_a_queue_beyond_its_share,
)


def kind_of_difference(seed, **options):
    if (found := first_difference(moorage_outcomes(case := case_of(seed), **options), KAIS[seed])) is None:
        return None
    parting = Parting(case, *found)
    return next((kind.__name__ for kind in KINDS if kind(parting)), f"unexplained, at step {found[0]}: {found[1]}")


def known(seed):
    return next((kind for kind, seeds in DIFFERENCES.items() if seed in seeds), None)


def test_what_runs_waits_and_is_evicted_is_kais_but_for_the_known_differences():
    assert {seed: kind_of_difference(seed) for seed in SEEDS} == {seed: known(seed) for seed in SEEDS}


@pytest.mark.parametrize("seed", range(2))
def test_a_cold_cache_decides_alike(seed):
    assert kind_of_difference(seed, thorough=True) == known(seed)


@needs_kai
async def test_the_real_kai_still_answers_so(tmp_path):
    assert {seed: outcomes async for seed, outcomes in answers(range(4), tmp_path)} == {
        seed: KAIS[seed] for seed in range(4)
    }
