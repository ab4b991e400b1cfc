"""The policy in force: all that the enabled plugins contributed, in order."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from moorage.core.decode.decoder import Decoder
from moorage.core.errors import FieldError, PluginError
from moorage.core.events import AnyObject, Observed, PolicyRecord, Record
from moorage.core.extensions import (
    ArrayFilter,
    ArrayScorer,
    Field,
    Filter,
    Grouper,
    Order,
    Precheck,
    Scorer,
    StateSlice,
    Subscriber,
)
from moorage.core.model.objects import Kind, Object
from moorage.core.model.pod import Pod
from moorage.core.model.selectors import Selector
from moorage.core.model.workload import Member, Membership

T = TypeVar("T")

# Each with the name of its plugin.
Contributed = tuple[tuple[str, T], ...]


@dataclass(frozen=True, kw_only=True)
class Policy:
    record: PolicyRecord
    pool: Selector
    kinds: Mapping[str, Kind[Any]]
    fields: Contributed[Field]
    slices: Contributed[StateSlice[Any]]
    groupers: Contributed[Grouper]
    orders: Contributed[Order]
    prechecks: Contributed[Precheck]
    filters: Contributed[Filter | ArrayFilter]
    scorers: Contributed[Scorer | ArrayScorer]
    subscribers: Contributed[Subscriber]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self.record, order="sorted")).hexdigest()[:12]

    def decoders(self) -> list[Decoder]:
        return [
            Decoder(kind, [field.path for _, field in self.fields if field.kind.id == kind.id])
            for kind in self.kinds.values()
        ]

    def member(self, pod: Pod, assumed_node: str | None) -> Member:
        """Translate an observed pod into the model."""
        if assumed_node or pod.reported:
            pod = replace(pod, node=pod.node or assumed_node or "", reported=None)
        return Member(pod, self._membership(pod) if pod.scheduler in self.record.scheduler_names else None)

    def _membership(self, pod: Pod) -> Membership:
        for plugin, grouper in self.groupers:
            try:
                membership = grouper.group(pod)
                if not isinstance(membership, Membership | None):
                    raise TypeError(f"a grouper must return a Membership or None, not {membership!r}")
            except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
                return Membership(kind="pod", name=pod.name, obstacle=PluginError(plugin, error).cause)
            if membership is not None:
                return membership
        return Membership(kind="pod", name=pod.name)

    def typed(self, stored: AnyObject) -> AnyObject:
        """Give an object read from the log its body's type back. It stays plain data if no plugin watches its kind."""
        kind = self.kinds.get(stored.kind)
        if not isinstance(stored, Object) or stored.body is None or kind is None or kind.schema is None:
            return stored
        try:
            return replace(stored, body=msgspec.convert(msgspec.to_builtins(stored.body), kind.schema))
        except msgspec.ValidationError as error:
            return replace(stored, body=None, problem=str(FieldError.of(error)))

    def typed_record(self, record: Record) -> Record:
        if isinstance(record.event, Observed) and isinstance(record.event.object, Object):
            return replace(record, event=Observed(self.typed(record.event.object)))
        return record

    def typed_slices(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The same for slices. One whose type has changed beyond recognition starts afresh."""
        slices = dict(stored)
        for _, owned in self.slices:
            if owned.name in slices:
                value = slices.pop(owned.name)
                with suppress(msgspec.ValidationError):
                    slices[owned.name] = msgspec.json.decode(msgspec.json.encode(value), type=owned.type)
        return slices
