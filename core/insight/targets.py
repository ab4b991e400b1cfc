"""Resolves the KIND/NAME that a user asks about to a workload, with all its pods."""

from collections.abc import Iterable, Iterator
from http import HTTPStatus
from typing import Any, NamedTuple

from moorage.core.errors import near_matches
from moorage.core.fold.jobs.ownership import ancestors, named_by_label
from moorage.core.framework.jobs import JobKind, Lookup
from moorage.core.insight.answers import Ref
from moorage.core.insight.context import QueryContext
from moorage.core.insight.questions import RefusedError
from moorage.core.model.meta import object_key
from moorage.core.model.objects import POD, Kind, Object
from moorage.core.model.workload import Member
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobState

LONE_POD = "pod"
_SHORT_NAMES = {"po": "pod", "vcjob": "volcanojob", "vj": "volcanojob", "pg": "podgroup", "deploy": "deployment"}
_SHORT_NAMES |= {"sts": "statefulset", "cj": "cronjob", "lws": "leaderworkerset", "slurm": "job"}


class Target(NamedTuple):
    """The workload that a question is about. `members` are by name, with expected pods. `source` is its own object."""

    ref: Ref
    members: list[Member]
    job_state: JobState | None = None
    source: Object[Any] | None = None

    @property
    def key(self) -> str:
        return f"{self.ref.namespace}/{self.ref.kind}/{self.ref.name}"

    @property
    def created(self) -> float:
        return self.source.created if self.source else min((each.pod.created for each in self.members), default=0.0)


def ref_of(key: str) -> Ref:
    """Parse NAMESPACE/KIND/NAME."""
    namespace, kind, name = key.split("/", 2)
    return Ref(kind=kind, namespace=namespace, name=name)


def key_of(member: Member) -> str:
    """Return the key of a pod's job, or else of its workload, or else of the pod itself."""
    return member.job or member.workload_key or f"{member.pod.namespace}/{LONE_POD}/{member.pod.name}"


def target_of(key: str, state: ClusterState) -> Target | None:
    """Look up a workload by its exact key."""
    ref, job_state, workload_pods = ref_of(key), state.jobs.get(key), state.workloads.get(key)
    if job_state:
        keys = [*job_state.pods.by_key, *(expected for expected, _, _ in job_state.expected_keys())]
        source = job_state.resolved.source
        members = _by_name(map(state.members.get, keys))
        return Target(ref, members, job_state, state.objects(source.kind).get(source.key))
    if ref.kind == LONE_POD and (member := state.members.get(object_key(ref.namespace, ref.name))):
        return Target(ref, [member])
    if not workload_pods:
        return None
    return Target(ref, _by_name(each for group in workload_pods.groups.values() for each in group.values()))


def find(asked: Ref, state: ClusterState, policy: Policy) -> Target | None:
    """Look up a workload as a user names it, with the kind spelt in any way that kubectl takes."""
    key = object_key(asked.namespace, asked.name)
    for kind in kinds_meant(asked.kind, policy):
        target = target_of(f"{asked.namespace}/{kind}/{asked.name}", state)
        watched = object_kind(kind, policy)
        source = state.objects(watched.id).get(key) if watched else None
        if target and target.members:
            return target._replace(source=target.source or source)
        if source:
            ref = Ref(kind=kind, namespace=asked.namespace, name=asked.name)
            members = _by_name(traced_to(source, state)) or _by_name(_descendants(source, state, policy))
            return Target(ref, members, target and target.job_state, source)
    words = words_for(asked.kind)
    groups = (each for each in state.workloads if each.startswith(f"{asked.namespace}/") and each.endswith(asked.name))
    found = (each for each in groups if (ref := ref_of(each)).name == asked.name and ref.kind.lower() in words)
    return target_of(key, state) if (key := min(found, default="")) else None


def kinds_meant(word: str, policy: Policy) -> list[str]:
    """List the kinds that a user's word may mean, as kubectl would. An exact name comes first."""
    words, names = words_for(word), [LONE_POD, *policy.jobs_by_name, *(each.group for each in policy.bookings.values())]
    exact = [name for name in dict.fromkeys(names) if name.lower() in words]
    return exact + [name for name in names if name not in exact and _answers_to(object_kind(name, policy), words)]


def not_found(asked: Ref, context: QueryContext) -> RefusedError:
    """Make the 404 error, with near matches from the namespace that was asked about and no other."""
    state, is_known_kind = context.state, bool(kinds_meant(asked.kind, context.policy))
    title, prefix = f"{asked.kind}/{asked.name}", f"{asked.namespace}/"
    message = f"the log has no {title} in namespace {asked.namespace}"
    if not is_known_kind and (system := context.dialects.with_kind(lambda kind: _names(kind, asked.kind))):
        message += f"; that is a kind of {system}, which this controller does not serve"
    elif not is_known_kind and "gang" not in words_for(asked.kind):
        message += "; KIND is pod, gang, podgroup or a kind of job"
    keys = (key.removeprefix(prefix) for key in (*state.jobs, *state.workloads) if key.startswith(prefix))
    pods = (f"{LONE_POD}/{key.removeprefix(prefix)}" for key in state.pods if key.startswith(prefix))
    by_name: dict[str, str] = {}
    for kind, _, name in (each.partition("/") for each in (*keys, *pods)):
        by_name.setdefault(name, kind.lower())
    if near := [f"{by_name[name]}/{name}" for name in near_matches(asked.name, by_name, most=3)]:
        message += f" (did you mean {' or '.join(near)}?)"
    return RefusedError(HTTPStatus.NOT_FOUND, message)


def words_for(word: str) -> set[str]:
    """Expand a short name, and add the singular."""
    word = _SHORT_NAMES.get(word.lower(), word.lower())
    return {word, word.removesuffix("s")}


def _names(kind: JobKind, word: str) -> bool:
    return kind.name.lower() in words_for(word) or _answers_to(kind.kind, words_for(word))


def _answers_to(kind: Kind[Any] | None, words: set[str]) -> bool:
    if kind is None or kind is POD:
        return False
    group = kind.api_version.rpartition("/")[0]
    return any(name in words or f"{name}.{group}" in words for name in (kind.name.lower(), kind.plural))


def object_kind(name: str, policy: Policy) -> Kind[Any] | None:
    """Return the Kubernetes kind of the object behind a kind of workload, if it has one."""
    if isinstance(job := policy.jobs_by_name.get(name), JobKind):
        return job.kind
    return next((each.kind for each in policy.bookings.values() if each.group == name), None)


def traced_to(source: Object[Any], state: ClusterState) -> Iterator[Member]:
    """Yield the pods whose job or group was resolved through this object."""
    readers = state.dependents.get((source.kind, source.key), ())
    return (state.members[key] for key in readers if key in state.ownerships)


def _descendants(source: Object[Any], state: ClusterState, policy: Policy) -> Iterator[Member]:
    """Find an object's pods by a scan. That is for another scheduler's pods, which the state does not index."""
    lookup = Lookup(state.objects)
    for pod in (pod for pod in state.pods.values() if pod.namespace == source.namespace):
        line = ancestors(pod, policy, lookup)
        if any(each is source for each in (*line, *named_by_label(pod, line, policy, lookup))):
            yield state.members[pod.key]


def _by_name(members: Iterable[Member | None]) -> list[Member]:
    return sorted(filter(None, members), key=lambda member: member.pod.name)
