"""The simulated operator of one job that has a manifest. state_operator.py is for jobs that have none."""

import dataclasses
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from moorage.core.decode.first_hosts import on_first_host
from moorage.core.decode.job import read_job
from moorage.core.errors import FieldError
from moorage.core.fold.jobs.mutations import Mutation
from moorage.core.framework.jobs import JobKind, RoleSpec
from moorage.core.model.job import ENDED, Exclusive, Indexes, Job
from moorage.core.model.meta import object_key
from moorage.core.model.objects import Object
from moorage.core.model.pod import Pod
from moorage.core.simulation.api_server import Arrival
from moorage.core.simulation.manifest import Manifest

MOST_PODS = 100_000


class RoleKey(NamedTuple):
    """Names a role within one part of its job, such as one group of a LeaderWorkerSet."""

    part: int
    role: str


@dataclass
class _RolePods:
    """The pods of one role, by key. `live` includes those that are terminating, and `started` counts those that run."""

    live: dict[str, Pod] = field(default_factory=dict)
    done: set[str] = field(default_factory=set)
    started: int = 0


class StoredJob:
    """A job as the API server stores it: its manifest, and the object and spec that are decoded from that."""

    def __init__(self, arrival: Arrival, kind: JobKind) -> None:
        assert arrival.job is not None
        assert isinstance(arrival.object, Object)
        self.kind = kind
        self.manifest, self.api_server = arrival.job
        self.object = arrival.object
        self.runtime = arrival.runtime
        self.spec = read_job(kind, self.manifest.content)
        if (pods := self.spec.parts * sum(map(_runs, self.spec.roles))) > MOST_PODS:
            with self.manifest.blamed():
                raise FieldError("", f"it would make {pods:,} pods, and a simulated job may make {MOST_PODS:,}")

    def edit(self, change: Mutation) -> None:
        with self.manifest.blamed():
            while change(self.manifest.content):
                pass
            decoded = self.api_server.decode(self.manifest.content)
        assert isinstance(decoded, Object)
        self.object = replace(decoded, created=self.object.created)
        self.spec = read_job(self.kind, self.manifest.content)

    def create_child(self, content: Mapping[str, Any]) -> Arrival:
        """Create an object that it controls, which has its age and by default its runtime."""
        own = {"namespace": self.object.namespace, "ownerReferences": [self.as_owner()]}
        content = {**content, "metadata": {**(content.get("metadata") or {}), **own}}
        made = self.api_server.create(Manifest(f"{self.manifest.origin}, its {content['kind']}", content))
        runtime = self.runtime if made.runtime is None else made.runtime
        return dataclasses.replace(made, object=replace(made.object, created=self.object.created), runtime=runtime)

    def as_owner(self) -> dict[str, Any]:
        """Return the owner reference that its pods and child jobs carry."""
        content, own = self.manifest.content, self.object
        reference = {"apiVersion": content["apiVersion"], "kind": content["kind"], "name": own.name, "uid": own.uid}
        return reference | {"controller": True}


class Operator:
    """Works out which pods one job lacks or should lose, and its status. `JobControllers` acts on that."""

    def __init__(self, job: StoredJob, pod_owner: StoredJob) -> None:
        """`pod_owner` has the roles. It is the job itself, or the child job through which that makes its pods.

        A placeholder has no suspend flag. `granted` says how many pods of each role its admission lets run.
        """
        self.granted: Mapping[str, int] = {}
        self.job = job
        self.pod_owner = pod_owner
        self._pods: dict[RoleKey, _RolePods] = {}
        self._role_keys: dict[str, RoleKey] = {}
        self._templates: dict[RoleKey, tuple[RoleSpec, Arrival]] = {}
        self._has_lost_a_pod = False
        # The indexes that have ended, by whether they succeeded.
        self._ended: dict[bool, tuple[tuple[int, int], ...]] = {True: (), False: ()}

    def adopt(self, pod: Pod) -> None:
        """Count a pod as one of the job's."""
        assert self.pod_owner.object.job is not None
        part = pod.labels.get(self.pod_owner.kind.part, "")
        self._role_keys[pod.key] = RoleKey(int(part) if part.isdecimal() else 0, self.pod_owner.object.job.role_of(pod))

    @property
    def pod_keys(self) -> list[str]:
        return list(self._role_keys)

    def see(self, pod: Pod, *, gone: bool = False, for_good: bool = False) -> None:
        """Take in a change to an adopted pod. One that is gone `for_good` is not replaced."""
        pods = self._pods_of(self._role_keys[pod.key])
        pods.started -= _is_running(pods.live.pop(pod.key, None))
        if for_good or pod.succeeded:
            indexes = self._own.indexes
            if indexes and pod.key not in pods.done and (index := pod.labels.get(indexes.label, "")).isdecimal():
                self._ended[pod.succeeded] = _with_index(self._ended[pod.succeeded], int(index))
            pods.done.add(pod.key)
            self._has_lost_a_pod |= gone and not pod.succeeded
        elif not (gone or pod.finished):
            pods.live[pod.key] = pod
            pods.started += _is_running(pod)

    @property
    def outcome(self) -> str:
        """Succeeded, Failed, or empty while the job has not ended."""
        roles = list(self._roles())
        if self._own.outcome or self.job.kind.apart or self.job.kind.part:
            return self._own.outcome
        if ENDED in self.job.object.annotations:
            return "Failed"
        if any(role.leads for _, role in roles):
            return "Succeeded" if any(role.leads and self._pods_of(role_key).done for role_key, role in roles) else ""
        if not (any(_runs(role) for _, role in roles) and all(self._is_done(*each) for each in roles)):
            return ""
        return "Failed" if self._has_lost_a_pod else "Succeeded"

    def objects(self) -> Iterator[Object[Any]]:
        """Yield the job and its child job, with the status that the pods give them."""
        ready = all(self._pods_of(key).started >= self._left(key, role) for key, role in self._due_roles())
        ready |= self._only_holds_quota
        left = {role.name: self._left(role_key, role) for role_key, role in self._roles()}
        for stored in dict.fromkeys([self.pod_owner, self.job]):
            job = stored.object.job
            assert job is not None
            if not (stored.kind.apart or stored.kind.part):
                roles = tuple(replace(role, left=left[role.name]) for role in job.roles)
                job = replace(job, roles=roles, ready=ready and not self._suspended, outcome=self.outcome)
            if job.indexes and not stored.kind.apart:
                job = replace(job, indexes=self._progress(job.indexes))
            yield replace(stored.object, job=job)

    def _progress(self, indexes: Indexes) -> Indexes:
        begun = sum(pods.started + len(pods.done) for pods in self._pods.values())
        return replace(
            indexes, succeeded=self._ended[True], failed=self._ended[False], all_started=begun >= indexes.count
        )

    def surplus(self) -> Iterator[Pod]:
        """Yield the pods to delete, sparing those that have nodes and then the oldest."""
        stopped, roles = self._suspended or self.outcome, dict(self._roles())
        for role_key, pods in self._pods.items():
            if stopped or role_key not in roles:
                # A pod that matches no role stays for as long as the job runs.
                wanted = 0 if stopped or role_key.role else len(pods.live)
            else:
                wanted = roles[role_key].count
            if len(pods.live) > wanted:
                staying = (pod for pod in pods.live.values() if not pod.terminating)
                yield from sorted(staying, key=lambda pod: (not pod.node, pod.created))[wanted:]

    def missing(self, is_taken: Callable[[str], bool]) -> Iterator[tuple[RoleKey, Arrival]]:
        """Yield the pods to create now."""
        if self._suspended or self.outcome or self._only_holds_quota:
            return
        for role_key, role in list(self._due_roles()):
            pods = self._pods_of(role_key)
            if (lacking := self._left(role_key, role) - len(pods.live)) > 0 and self._may_begin(role_key, role):
                template = self._template(role_key, role)
                assert isinstance(template.object, Pod)
                new_pods = (
                    self._exclusive_pods(role_key, role, role.exclusive, template.object, is_taken)
                    if role.exclusive
                    else self._numbered_pods(role_key, role, template.object, is_taken)
                )
                for pod in list(islice(new_pods, lacking)):
                    yield role_key, dataclasses.replace(template, object=self._mutated(pod))

    def uncreated(self, is_taken: Callable[[str], bool]) -> Iterator[tuple[RoleKey, str]]:
        """Yield the role and name of each pod that the job still lacks, whether or not it is due."""
        if self.outcome or (self._only_holds_quota and self.granted):
            return
        for role_key, role in self._roles():
            lacking = max(self._left(role_key, role) - len(self._pods_of(role_key).live), 0)
            yield from ((role_key, name) for _, name in islice(self._free_names(role_key, count(), is_taken), lacking))

    @property
    def _own(self) -> Job:
        assert self.job.object.job is not None
        return self.job.object.job

    @property
    def _suspended(self) -> bool:
        return self._own.suspended or (self.job.kind.placeholder and not self.granted)

    @property
    def _only_holds_quota(self) -> bool:
        """A placeholder gets pods if it has a controller or a runtime. Any other waits for a job to adopt it."""
        return self.job.kind.placeholder and self.job.object.controller is None and self.job.runtime is None

    def _pods_of(self, role_key: RoleKey) -> _RolePods:
        return self._pods.setdefault(role_key, _RolePods())

    def _roles(self) -> Iterator[tuple[RoleKey, RoleSpec]]:
        spec = self.pod_owner.spec
        return ((RoleKey(part, role.name), role) for part in range(spec.parts) for role in spec.roles)

    def _due_roles(self) -> Iterator[tuple[RoleKey, RoleSpec]]:
        """Yield the roles whose predecessors have all finished."""
        by_name = {role.name: role for role in self.pod_owner.spec.roles}
        for role_key, role in self._roles():
            if all(self._is_done(role_key._replace(role=name), by_name[name]) for name in role.after):
                yield role_key, role

    def _left(self, role_key: RoleKey, role: RoleSpec) -> int:
        """Return how many pods the role should have now."""
        left = role.count if role.left is None else min(role.left, role.count)
        left = min(left, self.granted.get(role.name, left))
        return max(min(left, _runs(role) - len(self._pods_of(role_key).done)), 0)

    def _is_done(self, role_key: RoleKey, role: RoleSpec) -> bool:
        return len(self._pods_of(role_key).done) >= _runs(role) or (role.count > 0 and not self._left(role_key, role))

    def _may_begin(self, role_key: RoleKey, role: RoleSpec) -> bool:
        """A role that is created later waits until enough pods of the other roles run."""
        if not role.later:
            return True
        early = (other for other in self.pod_owner.spec.roles if other.after == role.after and not other.later)
        return all(
            self._pods_of(own := role_key._replace(role=other.name)).started
            >= min(self._left(own, other), other.count if other.minimum is None else other.minimum)
            for other in early
        )

    def _numbered_pods(
        self, role_key: RoleKey, role: RoleSpec, template: Pod, is_taken: Callable[[str], bool]
    ) -> Iterator[Pod]:
        for number, name in self._free_names(role_key, range(_runs(role)) if role.index_label else count(), is_taken):
            labels = {**template.labels, **({role.index_label: str(number)} if role.index_label else {})}
            yield on_first_host(replace(template, name=name, labels=labels))

    def _exclusive_pods(
        self, role_key: RoleKey, role: RoleSpec, exclusive: Exclusive, template: Pod, is_taken: Callable[[str], bool]
    ) -> Iterator[Pod]:
        """A group's other pods are refused until its first has a node."""
        live = self._pods_of(role_key).live.values()
        present = Counter(pod.labels.get(exclusive.label) for pod in live)
        placed = {pod.labels.get(exclusive.label) for pod in live if _is_running(pod)}
        width, runs = (total // len(exclusive.groups) for total in (role.count, _runs(role)))
        for index, group in enumerate(exclusive.groups):
            names = self._free_names(role_key, range(index * runs, (index + 1) * runs), is_taken)
            for _, name in islice(names, max((width if group in placed else 1) - present[group], 0)):
                yield exclusive.confine(replace(template, name=name), group)

    def _mutated(self, pod: Pod) -> Pod:
        mutate = self.pod_owner.kind.mutate_pod
        return mutate(self.pod_owner.manifest.content, pod) if mutate else pod

    def _free_names(
        self, role_key: RoleKey, numbers: Iterable[int], is_taken: Callable[[str], bool]
    ) -> Iterator[tuple[int, str]]:
        own, pods = self.job.object, self._pods_of(role_key)
        stem = "-".join([own.name, *([str(role_key.part)] if self.pod_owner.kind.part else []), role_key.role])
        for index in numbers:
            key = object_key(own.namespace, name := f"{stem.removesuffix('-main')}-{index}")
            if key not in pods.done and not is_taken(key):
                yield index, name

    def _template(self, role_key: RoleKey, role: RoleSpec) -> Arrival:
        """Return the pod that a role's pods are copies of, as the API server would have created it."""
        if role_key not in self._templates or self._templates[role_key][0] is not role:
            pod_owner, kind, keys = self.pod_owner, self.pod_owner.kind, role.template.get("metadata") or {}
            labels = {**(keys.get("labels") or {}), **role.labels}
            labels |= {kind.label: pod_owner.object.name} if kind.label and not kind.name_of else {}
            labels |= {kind.part: str(role_key.part)} if kind.part else {}
            metadata = {
                "name": role.name,
                "namespace": pod_owner.object.namespace,
                "labels": labels,
                "annotations": keys.get("annotations") or {},
                "ownerReferences": [pod_owner.as_owner()],
            }
            content = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": role.template["spec"]}
            origin = f"{pod_owner.manifest.origin}, the pods of {role.name}"
            made = pod_owner.api_server.create(Manifest(origin, content))
            runtime = self.job.runtime if made.runtime is None else made.runtime
            self._templates[role_key] = (role, dataclasses.replace(made, runtime=runtime))
        return self._templates[role_key][1]


def _runs(role: RoleSpec) -> int:
    """Return how many of the role's pods must succeed."""
    return role.count if role.runs is None else role.runs


def _with_index(ranges: tuple[tuple[int, int], ...], index: int) -> tuple[tuple[int, int], ...]:
    """Add an index to rising ranges, and join those that then touch."""
    before = after = bisect_left(ranges, (index, 0))
    first, end = index, index + 1
    if before and ranges[before - 1][1] == first:
        before -= 1
        first = ranges[before][0]
    if after < len(ranges) and ranges[after][0] == end:
        end = ranges[after][1]
        after += 1
    return (*ranges[:before], (first, end), *ranges[after:])


def _is_running(pod: Pod | None) -> bool:
    return bool(pod and pod.node and not pod.terminating)
