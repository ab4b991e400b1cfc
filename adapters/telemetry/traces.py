"""Turns the leader's records into a trace for each workload.

A story is opened when a record first touches its workload, so a new leader has no list of pods to go through.
"""

from collections import Counter
from collections.abc import Iterator

from moorage.adapters.telemetry.outlet import Outlet
from moorage.adapters.telemetry.spans import Attributes
from moorage.adapters.telemetry.story import Story
from moorage.core.events import (
    Admit,
    Bind,
    BindFailed,
    BindSucceeded,
    Evict,
    Held,
    Observed,
    Record,
    Released,
    Staged,
    Started,
    Wait,
)
from moorage.core.fold.workload_view import DELETED, WorkloadView, workload_view_key
from moorage.core.model.objects import POD
from moorage.core.state.cluster import JOB, ClusterState

# Its pods have become those of another workload, as when their job is seen after them.
_REGROUPED = "Regrouped"


class Traces:
    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._stories: dict[str, Story] = {}
        self._term_began, self._shadow = 0.0, False

    def saw(self, record: Record, before: ClusterState, after: ClusterState) -> None:
        if isinstance(record.event, Started):
            self._stories, self._term_began, self._shadow = {}, record.time, record.event.shadow
            return
        self._tell(record, before)
        # By subject, one of its pods that changed, if any did.
        touched: dict[str, str] = {}
        for kind, key in _changes(record, before, after):
            if kind == JOB and (key in self._stories or key in before.workloads):
                touched.setdefault(key, "")
            elif kind == POD.id:
                touched |= dict.fromkeys(self._subjects_of(key, before, after), key)
        for key, pod in touched.items():
            self._follow(key, pod, record.time, before, after)

    def _subjects_of(self, pod: str, *states: ClusterState) -> Iterator[str]:
        """What has finished is no news, unless its story is still open."""
        for state in states:
            member = state.members.get(pod)
            if member and (key := workload_view_key(member)) and (key in self._stories or not member.pod.finished):
                yield key

    def _follow(self, key: str, pod: str, now: float, before: ClusterState, after: ClusterState) -> None:
        story, subject = self._stories.get(key), WorkloadView.of(key, after)
        if outcome := subject.outcome:
            former = WorkloadView.of(key, before)
            regrouped = outcome == DELETED and pod in after.pods and former.job_state is None
            if not (story or regrouped or former.outcome or _is_orphan(pod, before)):
                story = self._open(former)
            if story:
                del self._stories[key]
                story.end(now, _REGROUPED if regrouped else outcome)
            return
        if story and (story.uid != subject.uid or subject.created < story.created):
            self._stories.pop(key).end(now, _REGROUPED)
            story = None
        if story is None and not (story := self._take_up(subject, pod, before)):
            return
        if (observed := after.pods.get(pod)) and observed.node and not observed.finished:
            story.run(observed.started or now)
        story.follow(subject, now)

    def _take_up(self, subject: WorkloadView, pod: str, before: ClusterState) -> Story | None:
        """Half a list may show a pod without its job, or a gang without its eldest. Those wait for a decision."""
        if _is_orphan(pod, subject.state):
            return None
        # The pod that changed may have been its eldest, or the last to know since when it runs.
        if workload_view_key(before.members.get(pod)) == subject.key:
            former = WorkloadView.of(subject.key, before)
            return self._open(subject if former.outcome else former)
        if subject.created < int(self._term_began) and (not subject.uid or subject.under_way):
            return None
        return self._open(subject)

    def _open(self, subject: WorkloadView) -> Story:
        story = self._stories[subject.key] = Story(subject, self._outlet, shadow=self._shadow)
        if subject.created >= self._term_began or subject.untouched:
            story.begin()
        return story

    def _story(self, workload: str, state: ClusterState) -> Story | None:
        """The workload of a decision may be one of several that its job has."""
        key: str | None = workload
        if workload not in state.jobs:
            workload_pods = state.workloads.get(workload)
            key = (
                workload_view_key(next(iter(next(iter(workload_pods.groups.values())).values())))
                if workload_pods
                else None
            )
        if key is None or key in self._stories:
            return self._stories.get(key or "")
        subject = WorkloadView.of(key, state)
        return None if subject.outcome else self._open(subject)

    def _tell(self, record: Record, before: ClusterState) -> None:
        match event := record.event:
            case BindSucceeded() | BindFailed():
                if story := self._stories.get(workload_view_key(before.members.get(event.binding.pod)) or ""):
                    story.settle(event.binding.pod, record.time, event.message if isinstance(event, BindFailed) else "")
            case Evict():
                self._tell_eviction(record, event, before)
            case Wait() | Admit() | Bind() | Held() | Released() | Staged():
                if story := self._story(event.workload, before):
                    _tell_decision(story, record, before)

    def _tell_eviction(self, record: Record, evict: Evict, before: ClusterState) -> None:
        """Each victim's span links to the span of the workload that gets its room, and that to each of theirs."""
        members = filter(None, (before.members.get(victim.pod) for victim in evict.victims))
        struck: Counter[Story | None] = Counter()
        for workload, pods in Counter(member.workload_key or "" for member in members).items():
            struck[self._story(workload, before)] += pods
        own = self._story(evict.workload, before)
        if not evict.hold:
            struck[own] += 0
        mark, now = (record.time, record.seq), record.time
        why: Attributes = {"moorage.seq": record.seq, "moorage.ground": evict.ground.value}
        why = {**why, "moorage.message": evict.message}
        cause = own.trace.reserve("preemption", mark) if own and evict.hold else None
        effects = []
        for story, pods in struck.items():
            if story and (context := story.trace.reserve("eviction", mark)):
                effects.append(context)
                attributes = {**why, "moorage.pods": pods, **({"moorage.for": evict.workload} if evict.hold else {})}
                story.trace.send(context, "eviction", now, now, attributes, links=[cause] if cause else [])
        if own:
            own.trace.send(cause, "preemption", now, now, {**why, "moorage.pods": len(evict.victims)}, links=effects)


def _tell_decision(story: Story, record: Record, before: ClusterState) -> None:
    match record.event:
        case Wait() as wait:
            story.wait(record, wait)
        case Admit() as admit:
            story.admit(record, admit)
        case Bind() as bind:
            story.place(record, bind, {binding.pod for binding in bind.bindings if binding.pod in before.pods})
        case Held(hold=hold) if hold.key not in before.holds:
            story.note(record, "hold", {"moorage.purpose": hold.purpose.value, "moorage.pods": len(hold.places)})
        case Released(message=message):
            story.note(record, "release", {"moorage.message": message})
        case Staged(step=step):
            story.note(record, "stage", {"moorage.step": step.value})


def _is_orphan(pod: str, state: ClusterState) -> bool:
    """Its job has yet to be seen, or has been deleted before it."""
    claim = state.ownerships.get(pod)
    return claim is not None and claim.orphan


def _changes(record: Record, before: ClusterState, after: ClusterState) -> Iterator[tuple[str, str]]:
    """Unlike `ChangeLog.since`, it also leads back to a change log that was empty, as a new leader's may be."""
    # The watch's word on a bind changes no member, and so leaves no change log.
    if isinstance(record.event, Observed):
        yield record.event.object.kind, record.event.object.key
    link = after.change_log
    while link.change is not None and link.earlier is not None and link.change is not before.change_log.change:
        yield link.change
        link = link.earlier
