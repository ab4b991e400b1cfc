"""Decodes pods."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from moorage.core.decode.constraints import Affinity, Spread, check_placement
from moorage.core.decode.gpus import gpu_share, reported_device
from moorage.core.decode.metadata import Metadata, Wire, WireObject
from moorage.core.decode.sizing import Container, SizedSpec, Status, extended_by_container, size_pod
from moorage.core.errors import FieldError
from moorage.core.model.devices import ClaimSource
from moorage.core.model.gpus import RESERVATIONS, RESERVED_SLOT, RESERVED_UUID
from moorage.core.model.job import GANG_MINIMUM
from moorage.core.model.limits import MOST_CONTAINERS, MOST_ENTRIES, MOST_RESOURCES, at_most
from moorage.core.model.pod import (
    ALLOTTED,
    KUBE_SCHEDULER,
    Cause,
    HostPort,
    Pod,
    Toleration,
    VolumeClaim,
    persisted_part,
)
from moorage.core.model.quantity import END_OF_TIME
from moorage.core.model.resources import Resources
from moorage.core.model.restarts import REQUEUE_CODE
from moorage.core.model.start_terms import CONDITION, StartTerms


class Named(Wire):
    name: str


class VolumeSource(Wire):
    claim_name: str


class ResourceClaim(Wire):
    name: str
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class Volume(Wire):
    name: str
    persistent_volume_claim: VolumeSource | None = None
    ephemeral: Wire | None = None


class SchedulingGroup(Wire):
    pod_group_name: str = ""


class WorkloadRef(Wire):
    name: str = ""
    pod_group: str = ""
    pod_group_replica_key: str = ""


class Spec(SizedSpec):
    scheduler_name: str = ""
    node_name: str = ""
    priority: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] = 0
    priority_class_name: str = ""
    preemption_policy: Literal["", "PreemptLowerPriority", "Never"] = ""
    scheduling_gates: tuple[Named, ...] = ()
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()
    affinity: Affinity = msgspec.field(default_factory=Affinity)
    topology_spread_constraints: tuple[Spread, ...] = ()
    termination_grace_period_seconds: int | None = None
    host_network: bool = False
    host_users: bool = True
    volumes: tuple[Volume, ...] = ()
    resource_claims: tuple[ResourceClaim, ...] = ()
    # `workloadRef` is what Kubernetes 1.35 has in place of `schedulingGroup`.
    scheduling_group: SchedulingGroup | None = None
    workload_ref: WorkloadRef | None = None


class WirePod(WireObject):
    spec: Spec
    status: Status = msgspec.field(default_factory=Status)


class BareSpec(Wire):
    resource_claims: tuple[ResourceClaim, ...] = ()
    scheduler_name: str = ""
    node_name: str = ""
    scheduling_gates: tuple[Named, ...] = ()
    termination_grace_period_seconds: int | None = None


class BarePod(WireObject):
    """The few fields that are still read of a pod that cannot be decoded in full."""

    spec: BareSpec
    status: Status = msgspec.field(default_factory=Status)


class SizedPod(Wire):
    spec: SizedSpec


_decode = msgspec.json.Decoder(WirePod).decode
_NO_AFFINITY = Affinity()
_MOST_CLAIMS = 32
_LONGEST_REASON = 64


def decode_pod(raw: bytes | msgspec.Raw) -> tuple[Pod, str]:
    """Return the pod and its resource version."""
    wire = _decode(raw)
    metadata, spec = wire.metadata, wire.spec
    requests, ports = size_pod(spec, wire.status), tuple(_host_ports(spec))
    lists = (requests, ports, metadata.labels, spec.containers, spec.init_containers, spec.tolerations, spec.volumes)
    if len(spec.resource_claims) > _MOST_CLAIMS:
        raise FieldError(
            "spec.resourceClaims", f"it has {len(spec.resource_claims)} entries, and the limit is {_MOST_CLAIMS}"
        )
    is_placed_by_rules = spec.node_selector or spec.topology_spread_constraints or spec.affinity != _NO_AFFINITY
    if is_placed_by_rules or sum(map(len, lists)) > MOST_RESOURCES:
        _check_size(wire, requests, ports)
    pod = Pod(
        **metadata.common_fields(),
        **_scheduling_status(metadata, spec, wire.status),
        priority=spec.priority,
        priority_class=spec.priority_class_name,
        never_preempts=spec.preemption_policy == "Never",
        requests=requests,
        tolerations=spec.tolerations,
        node_terms=spec.affinity.node_terms(spec.node_selector),
        node_preferences=spec.affinity.node_preferences(),
        affinity=tuple(spec.affinity.pod_terms(metadata.namespace)),
        spread=tuple(spread.constraint(metadata.labels) for spread in spec.topology_spread_constraints),
        host_ports=ports,
        volume_claims=tuple(_volume_claims(metadata.name, spec)),
        resource_claims=tuple(claim.name for claim in spec.resource_claims),
        node_features=_needed_features(
            spec.init_containers + spec.containers, host_network=spec.host_network, host_users=spec.host_users
        ),
        scheduling_group=_scheduling_group(spec),
    )
    if len(spec.containers) + len(spec.init_containers) > 1 and any("/" in name for name in requests):
        pod = replace(pod, containers=extended_by_container(spec))
    if metadata.namespace == RESERVATIONS and RESERVED_SLOT in metadata.labels:
        pod = replace(pod, allotted=((RESERVED_UUID, reported_device(raw)),))
    elif pod.annotations:
        pod = _with_share(pod)
    return pod, metadata.resource_version


def read_pod(manifest: Mapping[str, Any]) -> Pod:
    """Decode a pod's manifest, such as one made from a template. Raise FieldError if a field is wrong."""
    try:
        return decode_pod(msgspec.json.encode(manifest))[0]
    except msgspec.ValidationError as error:
        raise FieldError.of(error, WirePod) from None


def _check_size(wire: WirePod, requests: Resources, ports: tuple[HostPort, ...]) -> None:
    spec = wire.spec
    try:
        at_most(MOST_CONTAINERS, len(spec.containers) + len(spec.init_containers), "containers")
        at_most(MOST_RESOURCES, len(requests) - 1, "resources")
        at_most(MOST_ENTRIES, len(wire.metadata.labels), "labels")
        at_most(MOST_ENTRIES, len(spec.tolerations), "tolerations")
        at_most(MOST_ENTRIES, len(spec.volumes), "volumes")
        # Other pods must avoid the ports of a pod that runs, however many those are.
        at_most(MOST_ENTRIES, 0 if spec.node_name else len(ports), "host ports")
        check_placement(len(spec.node_selector), spec.affinity, spec.topology_spread_constraints)
    except ValueError as error:
        raise FieldError("", str(error)) from None


def _with_share(pod: Pod) -> Pod:
    """Read the pod's share of a GPU and its allotment from its annotations. An unbound pod's allotment is dropped."""
    share, allotted = gpu_share(pod.annotations), persisted_part(tuple(pod.annotations.items()))
    if not (share or allotted):
        return pod
    others = {key: value for key, value in pod.annotations.items() if not key.startswith(ALLOTTED)}
    return replace(pod, annotations=others, share=share, allotted=tuple(sorted(allotted)) if pod.node else ())


def salvage_pod(raw: bytes | msgspec.Raw, problem: str) -> tuple[Pod, str]:
    """Keep enough of an undecodable pod to tell its owner, and to count its requests if it runs."""
    bare = msgspec.json.decode(raw, type=BarePod)
    requests: Resources = {"pods": 1}
    with suppress(msgspec.ValidationError, FieldError):
        requests = size_pod(msgspec.json.decode(raw, type=SizedPod).spec, bare.status)
    if len(requests) > MOST_RESOURCES + 1 and not bare.spec.node_name:
        requests = {"pods": 1}
    fields = _scheduling_status(bare.metadata, bare.spec, bare.status)
    pod = Pod(**bare.metadata.common_fields(), **fields, requests=requests, problem=problem)
    return _with_share(pod), bare.metadata.resource_version


def _scheduling_status(metadata: Metadata, spec: Spec | BareSpec, status: Status) -> dict[str, Any]:
    """Return the fields of `Pod` that say who schedules it, and how far it has come."""
    scheduled = status.condition("PodScheduled")
    fields: dict[str, Any] = {
        "scheduler": spec.scheduler_name or KUBE_SCHEDULER,
        "node": spec.node_name,
        "gates": tuple(gate.name for gate in spec.scheduling_gates),
        "grace": 30 if spec.termination_grace_period_seconds is None else max(spec.termination_grace_period_seconds, 0),
        "finished": status.phase in ("Succeeded", "Failed"),
        "succeeded": status.phase == "Succeeded",
        "leaves": _end_of_grace(metadata.deletion_timestamp) if metadata.deletion_timestamp else 0.0,
    }
    if spec.resource_claims:
        fields["claim_sources"] = tuple(_claim_sources(spec, status))
    if status.extended_resource_claim_status:
        fields["extended_claim"] = status.extended_resource_claim_status.resource_claim_name
    if spec.node_name:
        bound = scheduled.last_transition_time if scheduled and scheduled.status == "True" else None
        started = bound or status.start_time or metadata.creation_timestamp
        if (minimum := metadata.annotations.get(GANG_MINIMUM, "")[:9]).isdecimal():
            fields["gang_minimum"] = int(minimum)
        if recorded := status.condition(CONDITION):
            fields["terms"] = StartTerms.parse(recorded.message)
        if metadata.deletion_timestamp and (target := status.condition("DisruptionTarget")) and target.status == "True":
            fields["disruption"] = target.reason[:_LONGEST_REASON]
        if fields["finished"]:
            fields["ended"] = max(_ends_of_containers(status), default=0.0)
            if status.phase == "Failed" and (code := metadata.annotations.get(REQUEUE_CODE)):
                fields["ending"] = _ending(status, code)
        return fields | {"started": started.timestamp() if started else 0.0}
    reported = Cause(scheduled.reason, scheduled.message) if scheduled and scheduled.status == "False" else None
    return fields | {"reported": reported, "nominated": status.nominated_node_name}


def _claim_sources(spec: Spec | BareSpec, status: Status) -> Iterator[ClaimSource]:
    """An entry that the status lists without a claim's name needs no claim."""
    generated = {each.name: each.resource_claim_name for each in status.resource_claim_statuses}
    for each in spec.resource_claims:
        if not each.resource_claim_template_name:
            yield ClaimSource(each.name, each.resource_claim_name)
        elif generated.get(each.name) != "":
            yield ClaimSource(each.name, generated.get(each.name, ""), each.resource_claim_template_name)


def _ends_of_containers(status: Status) -> Iterator[float]:
    for each in (*status.init_container_statuses, *status.container_statuses):
        if each.state and each.state.terminated and each.state.terminated.finished_at:
            yield each.state.terminated.finished_at.timestamp()


def _ending(status: Status, requeue_code: str) -> str:
    if (disruption := status.condition("DisruptionTarget")) and disruption.status == "True":
        return "Disrupted"
    ends = (each.state.terminated for each in status.container_statuses if each.state)
    return "Requeued" if any(end and str(end.exit_code) == requeue_code for end in ends) else ""


def _end_of_grace(deletion_timestamp: str) -> float:
    try:
        return datetime.fromisoformat(deletion_timestamp).timestamp()
    except ValueError:
        # A grace period has no upper bound, so this can lie past the year 9999.
        return END_OF_TIME


def _scheduling_group(spec: Spec) -> str:
    if spec.scheduling_group:
        return spec.scheduling_group.pod_group_name
    named = spec.workload_ref
    return f"{named.name}/{named.pod_group}/{named.pod_group_replica_key}" if named else ""


def _host_ports(spec: Spec) -> Iterator[HostPort]:
    for container in (*(init for init in spec.init_containers if init.is_sidecar), *spec.containers):
        for port in container.ports:
            if number := port.host_port or (port.container_port if spec.host_network else 0):
                yield HostPort(number, port.protocol or "TCP", port.host_ip or "0.0.0.0")


def _volume_claims(pod_name: str, spec: Spec) -> Iterator[VolumeClaim]:
    for volume in spec.volumes:
        if volume.persistent_volume_claim is not None:
            yield VolumeClaim(volume.persistent_volume_claim.claim_name)
        elif volume.ephemeral is not None:
            yield VolumeClaim(f"{pod_name}-{volume.name}", ephemeral=True)


def _needed_features(containers: Iterable[Container], *, host_network: bool, host_users: bool) -> tuple[str, ...]:
    """List the features that the pod's node must have in `status.declaredFeatures`, as kube-scheduler infers them.

    Other features bear only on updates of a pod that has a node, which the API server checks.
    """
    features: tuple[str, ...] = ("UserNamespacesHostNetworkSupport",) if host_network and not host_users else ()
    for container in containers:
        for rule in container.restart_policy_rules:
            if rule.action == "RestartAllContainers":
                return ("RestartAllContainersOnContainerExits", *features)
    return features
