"""Plays one job's operator: says which pods it would create and delete, and keeps its status."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from moorage.adapters.manifests import Manifest
from moorage.adapters.simulator.intake import Arrival
from moorage.core.decode.job import read_job
from moorage.core.errors import FieldError
from moorage.core.extensions.jobs import JobKind, RoleSpec
from moorage.core.jobs.changes import Change
from moorage.core.model.job import ENDED, Exclusive, Job
from moorage.core.model.meta import object_key
from moorage.core.model.objects import Object
from moorage.core.model.pod import Pod

MOST_PODS = 100_000


class Slot(NamedTuple):
    """A role, within one part of its job."""

    part: int
    role: str


@dataclass
class _Squad:
    """The pods of one slot, by key."""

    # Those that are being deleted are still here.
    live: dict[str, Pod] = field(default_factory=dict)
    done: set[str] = field(default_factory=set)
    started: int = 0


class Stored:
    """A job as the API server has it."""

    def __init__(self, arrival: Arrival, kind: JobKind) -> None:
        assert arrival.job is not None
        assert isinstance(arrival.object, Object)
        self.kind = kind
        self.manifest, self.intake = arrival.job
        self.object = arrival.object
        self.runtime = arrival.runtime
        self.spec = read_job(kind, self.manifest.content)
        if (pods := self.spec.parts * sum(map(_runs, self.spec.roles))) > MOST_PODS:
            with self.manifest.blamed():
                raise FieldError("", f"it would make {pods:,} pods, and a simulated job may make {MOST_PODS:,}")

    def edit(self, change: Change) -> None:
        with self.manifest.blamed():
            while change(self.manifest.content):
                pass
            decoded = self.intake.decode(self.manifest.content)
        assert isinstance(decoded, Object)
        self.object, self.spec = (
            replace(decoded, created=self.object.created),
            read_job(self.kind, self.manifest.content),
        )

    def as_owner(self) -> dict[str, Any]:
        content, own = self.manifest.content, self.object
        reference = {"apiVersion": content["apiVersion"], "kind": content["kind"], "name": own.name, "uid": own.uid}
        return reference | {"controller": True}


class Operator:
    def __init__(self, job: Stored, maker: Stored) -> None:
        """`maker` has the roles. It is the job itself, unless that works through another."""
        self.job = job
        self.maker = maker
        self._squads: dict[Slot, _Squad] = {}
        self._slots: dict[str, Slot] = {}
        self._models: dict[Slot, tuple[RoleSpec, Arrival]] = {}

    def enlist(self, pod: Pod) -> None:
        assert self.maker.object.job is not None
        part = pod.labels.get(self.maker.kind.part, "")
        self._slots[pod.key] = Slot(int(part) if part.isdecimal() else 0, self.maker.object.job.role_of(pod))

    @property
    def enlisted(self) -> list[str]:
        return list(self._slots)

    def see(self, pod: Pod, *, gone: bool = False, for_good: bool = False) -> None:
        squad = self._squad(self._slots[pod.key])
        squad.started -= _is_running(squad.live.pop(pod.key, None))
        if for_good or (pod.succeeded):
            squad.done.add(pod.key)
        elif not (gone or pod.finished):
            squad.live[pod.key] = pod
            squad.started += _is_running(pod)

    @property
    def outcome(self) -> str:
        roles = list(self._roles())
        if self._own.outcome or self.job.kind.apart or self.job.kind.part:
            return self._own.outcome
        if ENDED in self.job.object.annotations:
            return "Failed"
        if any(role.leads for _, role in roles):
            return "Succeeded" if any(role.leads and self._squad(slot).done for slot, role in roles) else ""
        return "Succeeded" if any(_runs(role) for _, role in roles) and all(self._is_done(*e) for e in roles) else ""

    def objects(self) -> Iterator[Object[Any]]:
        """Yield the job, and the one that it works through, with the status that the pods give them."""
        ready = all(self._squad(slot).started >= self._left(slot, role) for slot, role in self._due_roles())
        left = {role.name: self._left(slot, role) for slot, role in self._roles()}
        for stored in dict.fromkeys([self.maker, self.job]):
            job = stored.object.job
            assert job is not None
            if not (stored.kind.apart or stored.kind.part):
                roles = tuple(replace(role, left=left[role.name]) for role in job.roles)
                job = replace(job, roles=roles, ready=ready and not self._own.suspended, outcome=self.outcome)
            yield replace(stored.object, job=job)

    def surplus(self) -> Iterator[Pod]:
        stopped, roles = self._own.suspended or self.outcome, dict(self._roles())
        for slot, squad in self._squads.items():
            wanted = 0 if stopped else roles[slot].count if slot in roles else 0 if slot.role else len(squad.live)
            if len(squad.live) > wanted:
                staying = (pod for pod in squad.live.values() if not pod.terminating)
                yield from sorted(staying, key=lambda pod: (not pod.node, pod.created))[wanted:]

    def missing(self, is_taken: Callable[[str], bool]) -> Iterator[tuple[Slot, Arrival]]:
        if self._own.suspended or self.outcome:
            return
        for slot, role in list(self._due_roles()):
            squad = self._squad(slot)
            if (lacking := self._left(slot, role) - len(squad.live)) > 0 and self._may_begin(slot, role):
                model = self._model(slot, role)
                assert isinstance(model.object, Pod)
                pods = (
                    self._exclusive_pods(slot, role, role.exclusive, model.object, is_taken)
                    if role.exclusive
                    else self._numbered_pods(slot, role, model.object, is_taken)
                )
                for pod in list(islice(pods, lacking)):
                    yield slot, dataclasses.replace(model, object=self._mutated(pod))

    def unborn(self, is_taken: Callable[[str], bool]) -> Iterator[tuple[Slot, str]]:
        """Yield the slot and name of each pod that the job has yet to be given."""
        for slot, role in () if self.outcome else self._roles():
            lacking = max(self._left(slot, role) - len(self._squad(slot).live), 0)
            yield from ((slot, name) for _, name in islice(self._free_names(slot, count(), is_taken), lacking))

    @property
    def _own(self) -> Job:
        assert self.job.object.job is not None
        return self.job.object.job

    def _squad(self, slot: Slot) -> _Squad:
        return self._squads.setdefault(slot, _Squad())

    def _roles(self) -> Iterator[tuple[Slot, RoleSpec]]:
        spec = self.maker.spec
        return ((Slot(part, role.name), role) for part in range(spec.parts) for role in spec.roles)

    def _due_roles(self) -> Iterator[tuple[Slot, RoleSpec]]:
        by_name = {role.name: role for role in self.maker.spec.roles}
        for slot, role in self._roles():
            if all(self._is_done(slot._replace(role=name), by_name[name]) for name in role.after):
                yield slot, role

    def _left(self, slot: Slot, role: RoleSpec) -> int:
        left = role.count if role.left is None else min(role.left, role.count)
        return max(min(left, _runs(role) - len(self._squad(slot).done)), 0)

    def _is_done(self, slot: Slot, role: RoleSpec) -> bool:
        return len(self._squad(slot).done) >= _runs(role) or (role.count > 0 and not self._left(slot, role))

    def _may_begin(self, slot: Slot, role: RoleSpec) -> bool:
        if not role.later:
            return True
        early = (other for other in self.maker.spec.roles if other.after == role.after and not other.later)
        return all(
            self._squad(own := slot._replace(role=other.name)).started
            >= min(self._left(own, other), other.count if other.minimum is None else other.minimum)
            for other in early
        )

    def _numbered_pods(self, slot: Slot, role: RoleSpec, model: Pod, is_taken: Callable[[str], bool]) -> Iterator[Pod]:
        for number, name in self._free_names(slot, range(_runs(role)) if role.index_label else count(), is_taken):
            labels = {**model.labels, **({role.index_label: str(number)} if role.index_label else {})}
            yield replace(model, name=name, labels=labels)

    def _exclusive_pods(
        self, slot: Slot, role: RoleSpec, exclusive: Exclusive, model: Pod, is_taken: Callable[[str], bool]
    ) -> Iterator[Pod]:
        """A group's other pods are refused until its first has a node."""
        live = self._squad(slot).live.values()
        present = Counter(pod.labels.get(exclusive.label) for pod in live)
        placed = {pod.labels.get(exclusive.label) for pod in live if _is_running(pod)}
        width, runs = (total // len(exclusive.groups) for total in (role.count, _runs(role)))
        for index, group in enumerate(exclusive.groups):
            names = self._free_names(slot, range(index * runs, (index + 1) * runs), is_taken)
            for _, name in islice(names, max((width if group in placed else 1) - present[group], 0)):
                yield exclusive.confine(replace(model, name=name), group)

    def _mutated(self, pod: Pod) -> Pod:
        mutate = self.maker.kind.mutate_pod
        return mutate(self.maker.manifest.content, pod) if mutate else pod

    def _free_names(
        self, slot: Slot, numbers: Iterable[int], is_taken: Callable[[str], bool]
    ) -> Iterator[tuple[int, str]]:
        own, squad = self.job.object, self._squad(slot)
        stem = "-".join([own.name, *([str(slot.part)] if self.maker.kind.part else []), slot.role])
        for index in numbers:
            key = object_key(own.namespace, name := f"{stem.removesuffix('-main')}-{index}")
            if key not in squad.done and not is_taken(key):
                yield index, name

    def _model(self, slot: Slot, role: RoleSpec) -> Arrival:
        if slot not in self._models or self._models[slot][0] is not role:
            maker, kind, keys = self.maker, self.maker.kind, role.template.get("metadata") or {}
            labels = {**(keys.get("labels") or {}), **role.labels}
            labels |= {kind.label: maker.object.name} if kind.label and not kind.name_of else {}
            labels |= {kind.part: str(slot.part)} if kind.part else {}
            metadata = {
                "name": role.name,
                "namespace": maker.object.namespace,
                "labels": labels,
                "annotations": keys.get("annotations") or {},
                "ownerReferences": [maker.as_owner()],
            }
            content = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": role.template["spec"]}
            made = maker.intake.create(Manifest(f"{maker.manifest.origin}, the pods of {role.name}", content))
            runtime = self.job.runtime if made.runtime is None else made.runtime
            self._models[slot] = (role, dataclasses.replace(made, runtime=runtime))
        return self._models[slot][1]


def _runs(role: RoleSpec) -> int:
    return role.count if role.runs is None else role.runs


def _is_running(pod: Pod | None) -> bool:
    return bool(pod and pod.node and not pod.terminating)
