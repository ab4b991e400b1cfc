"""YuniKorn's order of turns, written out, to find the cases in which a tie decides.

It breaks ties by the order of a Go map, which is random. This tries every order.
"""

from fractions import Fraction
from itertools import permutations

from tests.support.yunikorn_cases import ENDINGS, outcome


def possible_outcomes(case, *, by_dominant_share=False, whole_gangs=False):
    """Return each sequence of outcomes that YuniKorn could give in a case without preemption.

    Each option puts a rule of Moorage's in the place of one of its own.
    """
    turns, count = _Turns(case, by_dominant_share, whole_gangs), len(case.applications)
    nothing = (0,) * count
    histories = {((), nothing, nothing)}
    for step in range(2 + ENDINGS):
        arrived, after = count - (step == 0), set()
        for outcomes, placed, ended in histories:
            if (
                step >= 2
                and (index := case.next_to_end([a - b for a, b in zip(placed, ended, strict=True)])) is not None
            ):
                ended = _more(ended, index, 1)
            after |= {
                ((*outcomes, turns.written(each, ended)), each, ended) for each in turns.rests(placed, ended, arrived)
            }
        histories = after
    return {outcomes for outcomes, _, _ in histories}


def _more(counts, index, added):
    return tuple(count + added * (at == index) for at, count in enumerate(counts))


class _Turns:
    """A state is how many pods or placeholders of each application have been placed, and how many of those ended."""

    def __init__(self, case, by_dominant_share, whole_gangs):
        self._by_dominant_share = by_dominant_share
        self._at_once = [each.members if each.gang and whole_gangs else 1 for each in case.applications]
        self._case, self._all = case, case.applications
        self._cores, self._gibibytes = sum(case.nodes), case.gibibytes * len(case.nodes)

    def written(self, placed, ended):
        running = [
            (0 if count < each.members else 1 if each.alone else count) if each.gang else count - gone
            for each, count, gone in zip(self._all, placed, ended, strict=True)
        ]
        return outcome(running, [a - b - c for a, b, c in zip(placed, ended, running, strict=True)])

    def rests(self, placed, ended, arrived):
        found, states = set(), {placed}
        while states:
            following = set()
            for state in states:
                self._held = [a - b for a, b in zip(state, ended, strict=True)]
                self._pending = [(each.members - state[at]) * (at < arrived) for at, each in enumerate(self._all)]
                self._begun = [bool(state[at] and (self._held[at] or self._pending[at])) for at in range(len(state))]
                chosen = self._next(self._case.top)
                following |= {_more(state, index, self._at_once[index]) for index in chosen}
                found |= set() if chosen else {state}
            states = following
        return found

    def _below(self, queue):
        return [index for index, each in enumerate(self._all) if queue in each.queue.path]

    def _total(self, counts, indexes):
        sizes = [(counts[at] * self._all[at].cpu, counts[at] * self._all[at].gibibytes, counts[at]) for at in indexes]
        return tuple(map(sum, zip((0, 0, 0), *sizes, strict=True)))

    def _is_waiting(self, index):
        each = self._all[index]
        limit = min(queue.most or self._cores for queue in each.queue.path)
        too_large = each.members * each.cpu > limit or each.members * each.gibibytes > self._gibibytes
        return self._pending[index] and not (each.gang and too_large)

    def _next(self, queue):
        """Return the applications that could get the next turn."""
        if not queue.children:
            fitting = [index for index in self._below(queue) if self._is_waiting(index) and self._fits(index)]
            first = min(map(self._place_in_queue, fitting), default=None)
            return {index for index in fitting if self._place_in_queue(index) == first}
        children = [each for each in queue.children if any(map(self._is_waiting, self._below(each)))]
        below = {each: self._next(each) for each in children}
        orders = (self._sorted(list(order), queue, faulty) for order in permutations(children) for faulty in (0, 1))
        return {index for order in orders for index in next(filter(None, map(below.get, order)), ())}

    def _sorted(self, queues, parent, faulty):
        """Sort as Go does. If `faulty`, each queue is measured by the `max` of the one that was first in its place."""
        before = list(queues)
        for start in range(1, len(queues)):
            for at in range(start, 0, -1):
                measures = before if faulty else queues
                ours, theirs = (self._turn(queues[each], measures[each], parent) for each in (at, at - 1))
                more, less = (self._waiting_in(queues[each]) for each in (at, at - 1))
                has_more = more != less and all(a >= b for a, b in zip(more, less, strict=True))
                if not (ours < theirs or (ours == theirs and has_more)):
                    break
                queues[at - 1 : at + 1] = queues[at], queues[at - 1]
        return queues

    def _waiting_in(self, queue):
        return self._total(self._pending, filter(self._is_waiting, self._below(queue)))

    def _turn(self, queue, measured_as, parent):
        cores, gibibytes, _ = self._total(self._held, self._below(queue))
        measure = queue.guaranteed or next((each.most for each in measured_as.path if each.most), self._cores)
        share, priority = max(Fraction(cores, measure), Fraction(gibibytes, self._gibibytes)), self._priority(queue)
        return (share, -priority) if parent.inherited("application.sort.priority") else (-priority, share)

    def _priority(self, queue):
        waiting = [index for index in self._below(queue) if self._is_waiting(index)]
        below = [self._priority(each) for each in queue.children if set(self._below(each)) & set(waiting)]
        highest = max(below or [self._all[index].priority for index in waiting])
        return int(queue.properties.get("priority.offset", 0)) + (
            0 if "priority.policy" in queue.properties else highest
        )

    def _place_in_queue(self, index):
        each, queue = self._all[index], self._all[index].queue
        place = self._usage(index) if queue.inherited("application.sort.policy") else index
        return (place, -each.priority) if queue.inherited("application.sort.priority") else (-each.priority, place)

    def _usage(self, index):
        """What has no guarantee counts as its raw amount, be that bytes, thousandths of a core or pods."""
        (cores, gibibytes, pods), guaranteed = self._total(self._held, [index]), self._all[index].queue.guaranteed
        if self._by_dominant_share:
            return max(Fraction(cores, self._cores), Fraction(gibibytes, self._gibibytes))
        return sorted(
            [Fraction(cores, guaranteed) if guaranteed else cores * 1000, gibibytes * 2**30, pods], reverse=True
        )

    def _fits(self, index):
        each, count = self._all[index], self._at_once[index]
        bounds = [(self._below(queue), queue.most or self._cores, queue.applications) for queue in each.queue.path]
        for (kind, name), (cores, applications) in each.queue.limits.items():
            who = [other.group if kind == "groups" else other.user for other in self._all]
            if name in (who[index], "*"):
                alike = [at for at in self._below(each.queue) if who[at] == who[index]]
                bounds.append((alike, cores or self._cores, applications))
        for indexes, most, applications in bounds:
            cores, gibibytes, _ = self._total(self._held, indexes)
            if cores + count * each.cpu > most or gibibytes + count * each.gibibytes > self._gibibytes:
                return False
            if applications and not self._begun[index] and sum(self._begun[at] for at in indexes) >= applications:
                return False
        return True
