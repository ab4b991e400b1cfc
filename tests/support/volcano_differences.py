"""The ways in which Moorage differs from Volcano, all listed in docs/volcano.md, each as a test of one step."""

from functools import cached_property

from tests.support.peer_cases import Count, Gang

_NOTHING = 1e-6


class Step:
    """The first step at which the two part. `before` has the gangs of that step as they were before it was acted on."""

    def __init__(self, case, index, ours, answers):
        self.setup, self.ours, self.theirs, self.step = case.options["setup"], ours, answers[index], case.steps[index]
        self.gangs = [gang for gang in case.gangs.values() if gang.name in ours]
        former = answers[index - 1] if index else {}
        self.before = {gang.name: former.get(gang.name, Count(0, gang.pods, 0)) for gang in self.gangs}

    def started(self, outcome, gang):
        return self.before[gang.name].waiting - outcome[gang.name].waiting

    def evicted(self, outcome, gang):
        return outcome[gang.name].evicted - self.before[gang.name].evicted

    def victims(self, outcome):
        return [gang for gang in self.gangs if self.evicted(outcome, gang)]

    def is_reclaimed_only_by_volcano(self, gang):
        reclaimable = self.setup.reclaims and self.setup.queues[gang.queue].get("reclaimable", True)
        return reclaimable and self.evicted(self.theirs, gang) > self.evicted(self.ours, gang)

    def ahead(self, one, other):
        """List the gangs of which more pods started in the one outcome than in the other."""
        return [gang for gang in self.gangs if self.started(one, gang) > self.started(other, gang)]

    def path(self, queue):
        return [queue, *filter(None, [self.setup.queues[queue].get("parent")])]

    def used(self, outcome, queue, resource):
        """Return what runs in and below a queue or, for None, in the cluster."""
        gangs = (gang for gang in self.gangs if queue is None or queue in self.path(gang.queue))
        return sum(outcome[gang.name].running * gang.requests.get(resource, 0) for gang in gangs)

    def guarantee(self, queue, resource):
        return self.setup.queues[queue].get("guarantee", {}).get("resource", {}).get(resource, 0)

    def capability(self, queue, resource):
        """Volcano's realCapability: its own, within what its parent may have less its siblings' guarantees."""
        queues, parent = self.setup.queues, self.setup.queues[queue].get("parent")
        whole = self.capability(parent, resource) if parent else self.setup.total[resource]
        siblings = (name for name, spec in queues.items() if spec.get("parent") == parent and name != queue)
        left = whole - sum(self.guarantee(name, resource) for name in siblings)
        return min(left, queues[queue].get("capability", {}).get(resource, left))

    @cached_property
    def deserved(self):
        """By queue and resource. With proportion, all pods count as asked for, even those that cannot start."""
        if self.setup.sharing == "capacity":
            return {name: spec["deserved"] for name, spec in self.setup.queues.items()}
        found = {gang.queue: {} for gang in self.gangs}
        for resource in self.setup.total:
            for queue, amount in self._divided(resource, list(found)).items():
                found[queue][resource] = amount
        return found

    def _divided(self, resource, queues):
        """Divide as proportion does: in rounds, each of which hands out by weight what is left."""
        amounts, most = dict.fromkeys(queues, 0), dict.fromkeys(queues, 0)
        for gang in self.gangs:
            most[gang.queue] += sum(self.before[gang.name][:2]) * gang.requests.get(resource, 0)
        most = {queue: min(asked, self.capability(queue, resource)) for queue, asked in most.items()}
        while queues and (left := self.setup.total[resource] - sum(amounts.values())) > _NOTHING:
            weights = {queue: self.setup.queues[queue]["weight"] for queue in queues}
            for queue, weight in weights.items():
                raised = min(amounts[queue] + left * weight / sum(weights.values()), most[queue])
                amounts[queue] = max(raised, self.guarantee(queue, resource))
            queues = [queue for queue in queues if amounts[queue] < most[queue]]
        return {queue: round(amount, 3) for queue, amount in amounts.items()}

    def beyond_deserved(self, outcome, gang):
        """Say for each resource of the gang whether its queue has more than it deserves."""
        return [self.used(outcome, gang.queue, each) > self.deserved[gang.queue][each] for each in gang.requests]

    def share(self, queue, outcome):
        parts = self.deserved[queue].items()
        return max((self.used(outcome, queue, each) / amount for each, amount in parts if amount), default=0)


def cuts_a_gang(step):
    """Volcano evicts some pods of a gang, and leaves the rest running below the minimum."""
    return any(0 < step.theirs[gang.name].running < gang.minimum for gang in step.victims(step.theirs))


def overrides_its_own_rules(step):
    """Volcano evicts a minimum that gang protects, or a priority that is no lower than that of any pod that waited."""
    for gang in step.victims(step.theirs):
        if step.setup.tiers == "sparing" and step.theirs[gang.name].running < gang.minimum:
            return True
        rivals = (each for each in step.gangs if each.queue == gang.queue and step.before[each.name].waiting)
        if not step.setup.reclaims and all(each.priority <= gang.priority for each in rivals):
            return True
    return False


def enqueues_to_preempt(step):
    """Moorage starts a group in the place of lower priorities of its queue, where Volcano's vote keeps it Pending."""

    displaced = [each for each in step.gangs if step.ours[each.name].running < step.theirs[each.name].running]
    return (
        step.setup.preempts
        and step.setup.enqueues
        and any(
            not step.theirs[gang.name].running
            and any(each.queue == gang.queue and each.priority < gang.priority for each in displaced)
            and _is_refused(step, gang)
            for gang in step.ahead(step.ours, step.theirs)
        )
    )


def _is_refused(step, gang):
    """Say whether the gang's minResources would be too much for its queue, or for the cluster when overcommitted."""

    def least(gangs, resource):
        return sum(each.minimum * each.requests.get(resource, 0) for each in gangs)

    running = [each for each in step.gangs if step.theirs[each.name].running]
    waiting = [each for each in step.gangs if not step.theirs[each.name].running]
    for resource in gang.requests:
        taken = step.used(step.theirs, None, resource) + least(waiting, resource)
        if step.setup.tiers == "chart" and taken > step.setup.total[resource] * 1.2:
            return True
        for queue in step.path(gang.queue):
            own = (each for each in running if queue in step.path(each.queue))
            if least([gang, *own], resource) > step.capability(queue, resource):
                return True
    return False


def counts_what_is_not_enqueued(step):
    """With proportion, pods that are not enqueued shrink the other queues' shares in Volcano, so those reclaim less."""
    if not (step.setup.sharing == "proportion" and step.setup.enqueues and step.victims(step.ours)):
        return False
    queues = {gang.queue for gang in step.ahead(step.ours, step.theirs) if any(step.beyond_deserved(step.ours, gang))}
    waiting = (gang for gang in step.gangs if not step.ours[gang.name].running and step.ours[gang.name].waiting)
    return bool(queues) and any(gang.queue not in queues and _is_refused(step, gang) for gang in waiting)


def leaves_room_idle(step):
    """With proportion, Moorage lets a queue go beyond its share, into room that Volcano leaves idle."""
    beyond = [gang for gang in step.gangs if any(step.beyond_deserved(step.ours, gang))]
    fuller = any(step.used(step.ours, None, each) > step.used(step.theirs, None, each) for each in step.setup.total)
    gained = any(step.ours[gang.name].running > step.theirs[gang.name].running for gang in beyond)
    return step.setup.sharing == "proportion" and fuller and gained


def reclaims_for_one_resource(step):
    """With capacity, Volcano reclaims between two queues that are each within only some of what they deserve."""
    return step.setup.sharing == "capacity" and any(
        set(step.beyond_deserved(step.theirs, gang)) == {True, False}
        and any(
            each.queue != gang.queue and not all(step.beyond_deserved(step.before, each))
            for each in step.victims(step.theirs)
        )
        for gang in step.ahead(step.theirs, step.ours)
    )


def reclaims_under_a_full_parent(step):
    """Moorage reclaims from a sibling what their parent's capability lacks. Volcano reclaims only for want of nodes."""
    for gang in step.ahead(step.ours, step.theirs):
        for parent in step.path(gang.queue)[1:]:
            wanted = gang.minimum * gang.requests["cpu"]
            is_full = step.used(step.before, parent, "cpu") + wanted > step.capability(parent, "cpu")
            siblings = (each for each in step.victims(step.ours) if each.queue != gang.queue)
            if is_full and any(parent in step.path(each.queue) for each in siblings):
                return not any(step.beyond_deserved(step.ours, gang))
    return False


def reclaims_what_is_deserved(step):
    """With the chart's tiers, Volcano's first tier picks victims from a queue that is within what it deserves."""
    return step.setup.tiers == "chart" and any(
        not any(step.beyond_deserved(step.before, victim))
        and any(each.queue != victim.queue for each in step.ahead(step.theirs, step.before))
        for victim in step.victims(step.theirs)
        if step.is_reclaimed_only_by_volcano(victim)
    )


def judges_by_the_parent(step):
    """Volcano reclaims from another branch, though that is within what it deserves or the reclaimer's is beyond it."""

    def is_beyond(outcome, gang):
        top = step.path(gang.queue)[-1]
        return any(step.used(outcome, top, each) > step.deserved[top][each] for each in gang.requests)

    return step.setup.hierarchy and any(
        step.path(victim.queue)[-1] != step.path(gang.queue)[-1]
        and (is_beyond(step.theirs, gang) or not is_beyond(step.before, victim))
        for gang in step.ahead(step.theirs, step.before)
        for victim in step.victims(step.theirs)
        if step.is_reclaimed_only_by_volcano(victim)
    )


def lends_a_guarantee(step):
    """With a hierarchy, Volcano lets a queue take what another is guaranteed, unless a parent has a capability."""
    return step.setup.hierarchy and any(
        step.used(step.theirs, queue, "cpu") > step.capability(queue, "cpu")
        for gang in step.ahead(step.theirs, step.ours)
        for queue in step.path(gang.queue)
    )


def preempts_and_reclaims_at_once(step):
    """Moorage starts a gang with victims both in its own queue and in another. Volcano seeks one sort at a time."""
    queues = {gang.queue for gang in step.victims(step.ours)}
    waiting = (gang for gang in step.ahead(step.ours, step.theirs) if not step.theirs[gang.name].running)
    return len(queues) > 1 and not step.victims(step.theirs) and any(gang.queue in queues for gang in waiting)


def keeps_a_stale_share(step):
    """Volcano works out a parent's share once a cycle, so the first branch takes all that it can."""
    return any(
        len(step.path(theirs.queue)) > 1
        and step.started(step.theirs, theirs) > max(theirs.minimum - step.before[theirs.name].running, 1)
        and (top := step.path(theirs.queue)[-1]) != (other := step.path(ours.queue)[-1])
        and step.share(top, step.before) <= step.share(other, step.before)
        for theirs in step.ahead(step.theirs, step.ours)
        for ours in step.ahead(step.ours, step.theirs)
    )


def gives_the_room_to_another(step):
    """Volcano holds no room for the group that arrived and evicted. Another takes it, so it waits or evicts more."""
    others = [gang for gang in step.ahead(step.theirs, step.ours) if gang != step.step]
    theirs, ours = (sum(step.evicted(each, gang) for gang in step.gangs) for each in (step.theirs, step.ours))
    return (
        isinstance(step.step, Gang)
        and bool(others and theirs)
        and (theirs > ours or step.step in step.ahead(step.ours, step.theirs))
    )


def breaks_a_tie(step):
    """Two queues come to one priority and one share. Volcano favours the older, and Moorage goes by their groups."""
    common = {name: min(step.ours[name], step.theirs[name]) for name in step.ours}

    def tie(one, other, outcome):
        keys = {(step.setup.queues[each].get("priority", 0), step.share(each, outcome)) for each in (one, other)}
        return one != other and len(keys) == 1

    theirs, ours = ({gang.queue for gang in step.victims(each)} for each in (step.theirs, step.ours))
    if any(tie(one, other, step.before) for one in theirs - ours for other in ours - theirs):
        return True
    pairs = [
        (one.queue, other.queue)
        for one in step.ahead(step.theirs, step.ours)
        for other in step.ahead(step.ours, step.theirs)
    ]
    return any(tie(*pair, outcome) for pair in pairs if pair[0] < pair[1] for outcome in (step.before, common))


def enqueues_in_another_order(step):
    """Queues take turns to enqueue. What Volcano has promised a queue does not count for its turn, and here it does."""
    refused = [gang for gang in step.ahead(step.theirs, step.ours) if not step.ours[gang.name].running]
    waiting = [gang for gang in step.gangs if gang.minimum and not step.before[gang.name].running]
    if not (step.setup.enqueues and step.setup.tiers == "chart" and refused) or step.victims(step.theirs):
        return False
    promised = sum(gang.minimum * gang.requests["cpu"] for gang in waiting)
    is_contested = step.used(step.before, None, "cpu") + promised > step.setup.total["cpu"] * 1.2
    return is_contested and len({gang.queue for gang in waiting}) > 1


def takes_a_minimum_before_extras(step):
    """Volcano evicts the lowest priority whole, where Moorage finds enough extras."""
    whole = [gang for gang in step.victims(step.theirs) if step.theirs[gang.name].running < gang.minimum]
    ours = step.victims(step.ours)
    return bool(whole and ours) and all(step.ours[gang.name].running >= gang.minimum for gang in ours)


def preempts_beyond_its_share(step):
    """With proportion, Moorage lets a higher priority replace a lower one in a queue that stays beyond its share."""
    return step.setup.sharing == "proportion" and any(
        {each.queue for each in step.victims(step.ours)} == {gang.queue}
        and any(step.beyond_deserved(step.ours, gang))
        and all(
            step.used(step.ours, gang.queue, each) <= step.used(step.before, gang.queue, each) for each in gang.requests
        )
        for gang in step.ahead(step.ours, step.theirs)
    )


DIFFERENCES = (
    cuts_a_gang,
    overrides_its_own_rules,
    enqueues_to_preempt,
    leaves_room_idle,
    counts_what_is_not_enqueued,
    reclaims_for_one_resource,
    reclaims_under_a_full_parent,
    reclaims_what_is_deserved,
    judges_by_the_parent,
    lends_a_guarantee,
    preempts_and_reclaims_at_once,
    gives_the_room_to_another,
    breaks_a_tie,
    keeps_a_stale_share,
    enqueues_in_another_order,
    takes_a_minimum_before_extras,
    preempts_beyond_its_share,
)


def explain(case, index, ours, answers):
    """Name the difference that this step shows, if it shows one."""
    step = Step(case, index, ours, answers)
    return next((each.__name__ for each in DIFFERENCES if each(step)), None)
