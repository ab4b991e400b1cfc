"""The policy in force: all that the enabled plugins contributed, in order."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from moorage.core.decode.decoder import Decoder
from moorage.core.decode.gpus import with_devices
from moorage.core.errors import FieldError, PluginError
from moorage.core.events import AnyObject, Observed, PolicyRecord, Record
from moorage.core.framework.eviction import Budget, Shield, Tactic
from moorage.core.framework.exports import MetricSource, Subresource
from moorage.core.framework.jobs import JobKind, JobProjector, PodJobKind, Translator
from moorage.core.framework.plugin import Field, StateSlice, Subscriber
from moorage.core.framework.pod_keeping import PodKeeper
from moorage.core.framework.preparation import Preparer
from moorage.core.framework.queueing import QueueForest, QueueSource, Sharing, Voter
from moorage.core.framework.rules import Allotter, ArrayFilter, ArrayScorer, Filter, Precheck, Scorer
from moorage.core.framework.systems import BookingSource, NodeLabeller, System
from moorage.core.framework.tenants import TenantSource
from moorage.core.framework.view import Projector
from moorage.core.framework.webhooks import Delegate, Webhook
from moorage.core.framework.workloads import Annotator, Grouper, GroupReader, Order
from moorage.core.model.gpus import DeviceTypes
from moorage.core.model.meta import kind_id, object_key
from moorage.core.model.objects import Kind, Object
from moorage.core.model.pod import Pod
from moorage.core.model.selectors import Selector
from moorage.core.model.workload import Membership

T = TypeVar("T")

# Contributions in order, each with the name of its plugin.
Contributed = tuple[tuple[str, T], ...]


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What the enabled plugins contribute, by type, and lookups derived from that. `registry.py` builds it.

    `record` is enough to build it again, `node_selector` selects the nodes that we schedule on, and `kinds` has the
    watched kinds by `Kind.id`.
    """

    record: PolicyRecord
    node_selector: Selector
    kinds: Mapping[str, Kind[Any]]
    devices: DeviceTypes
    fields: Contributed[Field]
    slices: Contributed[StateSlice[Any]]
    groupers: Contributed[Grouper | GroupReader]
    annotators: Contributed[Annotator]
    jobs: Contributed[JobKind | PodJobKind]
    translators: Contributed[Translator]
    systems: Contributed[System | BookingSource | NodeLabeller]
    orders: Contributed[Order]
    queues: Contributed[QueueSource | QueueForest]
    sharing: Contributed[Sharing]
    tenants: Contributed[TenantSource]
    voters: Contributed[Voter]
    prechecks: Contributed[Precheck]
    filters: Contributed[Filter | ArrayFilter]
    scorers: Contributed[Scorer | ArrayScorer]
    allotters: Contributed[Allotter]
    preparers: Contributed[Preparer]
    tactics: Contributed[Tactic]
    shields: Contributed[Shield | Budget]
    projectors: Contributed[Projector | JobProjector | PodKeeper | MetricSource | Subresource]
    webhooks: Contributed[Webhook]
    subscribers: Contributed[Subscriber]

    @cached_property
    def meters(self) -> Contributed[StateSlice[Any]]:
        """The slices that have a meter."""
        return tuple((plugin, owned) for plugin, owned in self.slices if owned.meter)

    @cached_property
    def tenant_source(self) -> TenantSource | None:
        return self.tenants[0][1] if self.tenants else None

    @cached_property
    def subresources(self) -> tuple[Subresource, ...]:
        return tuple(each for _, each in self.projectors if isinstance(each, Subresource))

    @cached_property
    def job_kinds(self) -> Mapping[str, JobKind]:
        """The kinds of job that have an object, by `Kind.id`."""
        return {kind.kind.id: kind for _, kind in self.jobs if isinstance(kind, JobKind)}

    @cached_property
    def enclosing_kinds(self) -> tuple[JobKind, ...]:
        """The kinds whose jobs enclose others. A wrapper may adopt a placeholder, so wrappers go first."""
        enclosing = (kind for kind in self.job_kinds.values() if kind.encloses)
        return tuple(sorted(enclosing, key=lambda kind: kind.placeholder))

    @cached_property
    def jobs_by_name(self) -> Mapping[str, JobKind | PodJobKind]:
        return {kind.name: kind for _, kind in self.jobs}

    @cached_property
    def job_labels(self) -> frozenset[str]:
        """The pod labels that may name a job."""
        return frozenset(kind.label for _, kind in self.jobs if kind.label)

    @cached_property
    def admitting_labels(self) -> frozenset[str]:
        """The labels that mark a job as needing admission, such as Kueue's queue name."""
        return frozenset(translator.label for _, translator in self.translators if translator.label)

    @cached_property
    def readers(self) -> Mapping[str, tuple[str, System]]:
        """By scheduler name, the dialect that reads its pods, with the name of its plugin."""
        systems = ((plugin, each) for plugin, each in self.systems if isinstance(each, System))
        return {each.scheduler: (plugin, each) for plugin, each in systems if each.read}

    @cached_property
    def _pod_groupers(self) -> Contributed[Grouper]:
        return tuple((plugin, each) for plugin, each in self.groupers if isinstance(each, Grouper))

    @cached_property
    def group_reader(self) -> tuple[str, GroupReader] | None:
        """What reads the pods' scheduling groups, with the name of its plugin."""
        return next(((plugin, each) for plugin, each in self.groupers if isinstance(each, GroupReader)), None)

    @cached_property
    def delegates(self) -> Mapping[str, Delegate]:
        """The schedulers that jobs are delegated to, by scheduler name."""
        return {each.scheduler: each for _, each in self.webhooks if isinstance(each, Delegate)}

    @cached_property
    def bookings(self) -> Mapping[str, BookingSource]:
        """The sources of groups that must be enqueued, by `Kind.id`."""
        return {each.kind.id: each for _, each in self.systems if isinstance(each, BookingSource)}

    def kind_of(self, api_version: str, kind: str, namespace: str, name: str) -> str:
        """Return the id under which this object is watched, if it is."""
        whole = kind_id(api_version, kind)
        alone = (f"{whole}:{key}" for key in (object_key(namespace or "default", name), name))
        return next((each for each in alone if each in self.kinds), whole)

    @cached_property
    def queue_kinds(self) -> frozenset[str]:
        """The ids of the kinds that queues and pools come from."""
        return frozenset(kind.id for _, source in self.queues for kind in source.kinds)

    def tactic(self, kind: type[T]) -> T | None:
        """Return the first of its kind."""
        return next((tactic for _, tactic in self.tactics if isinstance(tactic, kind)), None)

    @property
    def fingerprint(self) -> str:
        """A short hash of `record`, which tells one policy from another."""
        return hashlib.sha256(msgspec.json.encode(self.record, order="sorted")).hexdigest()[:12]

    def decoders(self) -> list[Decoder]:
        return [self.decoder(kind) for kind in self.kinds.values()]

    def decoder(self, kind: Kind[Any]) -> Decoder:
        fields = [field.path for _, field in self.fields if field.kind.id == kind.id]
        return Decoder(kind, fields, self.job_kinds.get(kind.id), self.devices)

    def membership(self, pod: Pod, *, grouping: Pod, group: Membership | None = None) -> Membership:
        """Return the pod's membership: `group` or else a grouper's, or a workload of its own; then annotated.

        Groupers are given `grouping`, which is the pod without the metadata that it inherits.
        """
        return self.annotated(pod, group or self.grouped(grouping) or Membership(kind="pod", name=pod.name))

    def annotated(self, pod: Pod, membership: Membership) -> Membership:
        """Pass the membership through each annotator. One that fails leaves an obstacle."""
        labels, annotations = pod.labels, pod.annotations
        for plugin, annotator in self.annotators:
            if (key := annotator.key) and key not in annotations and key not in labels:
                continue
            try:
                annotated = annotator.annotate(pod, membership)
                if not isinstance(annotated, Membership):
                    raise TypeError(f"an annotator must return a Membership, not {annotated!r}")
            except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
                annotated = replace(membership, obstacle=PluginError(plugin, error).cause)
            membership = annotated
        return membership

    def grouped(self, pod: Pod) -> Membership | None:
        """Return the membership from the first grouper that has one. One that fails leaves an obstacle."""
        for plugin, grouper in self._pod_groupers:
            try:
                membership = grouper.group(pod)
                if not isinstance(membership, Membership | None):
                    raise TypeError(f"a grouper must return a Membership or None, not {membership!r}")
            except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
                return Membership(kind="pod", name=pod.name, obstacle=PluginError(plugin, error).cause)
            if membership is not None:
                return membership
        return None

    def typed(self, stored: AnyObject) -> AnyObject:
        """Give an object read from the log its body's type back. It stays plain data if no plugin watches its kind."""
        kind, stored = self.kinds.get(stored.kind), with_devices(stored, self.devices)
        if not isinstance(stored, Object) or stored.body is None or kind is None or kind.schema is None:
            return stored
        try:
            return replace(stored, body=msgspec.convert(msgspec.to_builtins(stored.body), kind.schema))
        except msgspec.ValidationError as error:
            return replace(stored, body=None, problem=str(FieldError.of(error)))

    def typed_record(self, record: Record) -> Record:
        """Apply `typed` to the object of a record that was read from the log."""
        if isinstance(record.event, Observed) and isinstance(record.event.object, Object | Pod):
            return replace(record, event=Observed(self.typed(record.event.object)))
        return record

    def typed_slices(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Give stored slices their types back. One that no longer fits its type starts afresh."""
        slices = dict(stored)
        for _, owned in self.slices:
            if owned.name in slices:
                value = slices.pop(owned.name)
                with suppress(msgspec.ValidationError):
                    slices[owned.name] = msgspec.json.decode(msgspec.json.encode(value), type=owned.type)
        return slices
