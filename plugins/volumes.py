"""Keeps a pod where its bound volumes can be reached, and holds it back while a claim is unbound."""

from collections.abc import Iterator
from typing import Any

import msgspec

from moorage.core.api import (
    About,
    ArrayFilter,
    Cause,
    Depends,
    Kind,
    Mask,
    Nodes,
    NodeTerm,
    Object,
    Pod,
    Precheck,
    Refusal,
    View,
    hookimpl,
)

_WAITING = "WaitingForVolume"
_BIND_COMPLETED = "pv.kubernetes.io/bind-completed"
_OUT_OF_REACH = Refusal("node(s) didn't match PersistentVolume's node affinity")


class _Fields(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class _ClaimSpec(_Fields, frozen=True):
    volume_name: str = ""


class _ClaimStatus(_Fields, frozen=True):
    phase: str = ""


class _Claim(_Fields, frozen=True):
    spec: _ClaimSpec = _ClaimSpec()
    status: _ClaimStatus = _ClaimStatus()


class _NodeSelector(_Fields, frozen=True):
    node_selector_terms: tuple[NodeTerm, ...] = ()


class _NodeAffinity(_Fields, frozen=True):
    required: _NodeSelector | None = None


class _VolumeSpec(_Fields, frozen=True):
    node_affinity: _NodeAffinity = _NodeAffinity()


class _Volume(_Fields, frozen=True):
    spec: _VolumeSpec = _VolumeSpec()


_CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims", schema=_Claim)
_VOLUME = Kind("v1", "PersistentVolume", "persistentvolumes", schema=_Volume, namespaced=False)
_READS = ("namespace", "volume_claims")


@hookimpl
def moorage_about() -> About:
    return About(rank=130)


@hookimpl
def moorage_kinds() -> list[Kind[Any]]:
    return [_CLAIM, _VOLUME]


@hookimpl
def moorage_prechecks() -> list[Precheck]:
    return [
        # Apart from the other, since reading the uid gives each pod a shape of its own.
        Precheck(_check_ownership, when=_ephemeral_claims, reads=(*_READS, "uid"), uses=(_CLAIM,)),
        Precheck(_check_bound, when=lambda pod: pod.volume_claims, reads=_READS, uses=(_CLAIM, _VOLUME)),
    ]


@hookimpl
def moorage_filters() -> list[ArrayFilter]:
    return [
        ArrayFilter(
            _check_reach, when=lambda pod: pod.volume_claims, reads=_READS, uses=(_CLAIM, _VOLUME), depends=Depends.NODE
        )
    ]


def _ephemeral_claims(pod: Pod) -> list[str]:
    return [claim.name for claim in pod.volume_claims if claim.ephemeral]


def _check_ownership(pod: Pod, view: View) -> Cause | None:
    for name in _ephemeral_claims(pod):
        claim = view.get(_CLAIM, name, pod.namespace)
        if claim and not any(owner.controller and owner.uid == pod.uid for owner in claim.owners):
            return Cause(_WAITING, f'persistentvolumeclaim "{name}" was not created for this pod')
    return None


def _check_bound(pod: Pod, view: View) -> Cause | None:
    for wanted in pod.volume_claims:
        if trouble := _trouble_with(view.get(_CLAIM, wanted.name, pod.namespace), view):
            return Cause(_WAITING, f'persistentvolumeclaim "{wanted.name}" {trouble}')
    return None


def _trouble_with(claim: Object[_Claim] | None, view: View) -> str | None:
    if claim is None:
        return "not found"
    if claim.body is None:
        return f"cannot be read: {claim.problem}"
    if claim.terminating:
        return "is being deleted"
    name = claim.body.spec.volume_name
    if claim.body.status.phase == "Lost":
        return f'has lost its persistentvolume "{name}"'
    if not name or _BIND_COMPLETED not in claim.annotations:
        return (
            "is not bound; if its class is WaitForFirstConsumer it will stay so, as Moorage does not provision volumes"
        )
    volume = view.get(_VOLUME, name)
    if volume is None:
        return f'is bound to persistentvolume "{name}", which does not exist'
    return f'is bound to persistentvolume "{name}", which cannot be read: {volume.problem}' if volume.problem else None


def _check_reach(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
    for wanted in pod.volume_claims:
        claim = view.get(_CLAIM, wanted.name, pod.namespace)
        volume = view.get(_VOLUME, claim.body.spec.volume_name) if claim and claim.body else None
        if volume and volume.body and (required := volume.body.spec.node_affinity.required):
            yield _OUT_OF_REACH, ~nodes.matching(required.node_selector_terms)
