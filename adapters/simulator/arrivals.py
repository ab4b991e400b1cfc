"""Turns a set of manifests into the objects that arrive in a simulation."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from moorage.adapters.manifests import Note
from moorage.adapters.simulator.lint import is_core_kind, lint
from moorage.core.errors import MoorageError, did_you_mean
from moorage.core.events import AnyObject
from moorage.core.framework.jobs import Lookup
from moorage.core.framework.webhooks import WEBHOOKS, Identity, Webhooks
from moorage.core.model.meta import Owner, object_key
from moorage.core.model.objects import NAMESPACE, Object
from moorage.core.model.pod import Pod
from moorage.core.notices import notice_on_pod, warning_for_job
from moorage.core.paths import get_path
from moorage.core.policy import Policy
from moorage.core.simulation.api_server import NAME_LABEL, PRIORITY_CLASS, ApiServer, Arrival
from moorage.core.simulation.manifest import Manifest

_LONG_AGO = -1e12


def to_arrivals(
    manifests: Iterable[Manifest], policy: Policy, note: Note, *, partial_owners: bool = False, in_cluster: bool = False
) -> list[Arrival]:
    """Validate and decode manifests, add the objects that they imply, and pass warnings to `note`.

    With `partial_owners`, a pod's job that is not among the manifests was left out, and is not gone. `in_cluster` says
    that they are to be added to a real cluster's state.
    """
    drawn_on = [name for kind in policy.job_kinds.values() for name in kind.draws_on]
    api_server = ApiServer(list(_useful(manifests, policy, [*policy.kinds, PRIORITY_CLASS, *drawn_on], note)), policy)
    accepted: dict[tuple[str, str, float], tuple[Manifest, Arrival]] = {}
    for manifest in (manifest for manifest in api_server.manifests if manifest.watched_as(policy) in policy.kinds):
        arrival = api_server.create(manifest, in_cluster=in_cluster)
        created = arrival.object
        # An object that arrives again at another time is an edit. A pod cannot be edited.
        version = (created.kind, created.key, 0 if isinstance(created, Pod) else arrival.time)
        first, earlier = accepted.setdefault(version, (manifest, arrival))
        if earlier != arrival:
            problem = f"{created.kind} {created.key} differs from the one in {first.origin}"
            raise MoorageError(f"{manifest.origin}: metadata.name: {problem}")
    arrivals = [arrival for _, arrival in accepted.values()]
    for warning in lint([(manifest, arrival.object) for manifest, arrival in accepted.values()], policy.kinds):
        note(warning)
    for notice in _notices(list(accepted.values()), policy):
        note(notice)
    jobs = {(each.object.kind, each.object.key) for each in arrivals if each.job}
    # Owners were also left out of a dump of a cluster's pods that has no job at all.
    dumped = (get_path(manifest.content, ("metadata", "resourceVersion")) for manifest, _ in accepted.values())
    if partial_owners or (not jobs and any(dumped)):
        arrivals = [_with_nominal_owner(each, jobs, policy) for each in arrivals]
    return _dated([*_implied_namespaces(arrivals), *_implied_webhooks(policy), *arrivals])


def _with_nominal_owner(arrival: Arrival, jobs: Collection[tuple[str, str]], policy: Policy) -> Arrival:
    """Take the uid out of the pod's reference to a controller that is not among these, so that it is not waited for."""
    pod, owner = arrival.object, arrival.object.controller
    if not (isinstance(pod, Pod) and owner) or (owner.kind_id, object_key(pod.namespace, owner.name)) in jobs:
        return arrival
    if owner.kind_id not in policy.job_kinds and policy.job_labels.isdisjoint(pod.labels):
        return arrival
    owners = tuple(replace(each, uid="") if each is owner else each for each in pod.owners)
    return dataclasses.replace(arrival, object=replace(pod, owners=owners))


def _useful(manifests: Iterable[Manifest], policy: Policy, kinds: list[str], note: Note) -> Iterator[Manifest]:
    """Yield the manifests of the watched kinds, and warn of the rest."""
    skipped: Counter[str] = Counter()
    first_skipped: dict[str, Manifest] = {}
    for manifest in manifests:
        if "/" not in (version := manifest.content["apiVersion"]) and version != "v1":
            raise MoorageError(f"{manifest.origin}: apiVersion: expected v1 or GROUP/VERSION, not {version!r}")
        watched, labels = manifest.watched_as(policy), get_path(manifest.content, ("metadata", "labels"))
        if watched in policy.job_kinds or watched not in kinds:
            keys = labels if isinstance(labels, dict) else ()
            if remark := warning_for_job(version, manifest.content["kind"], keys, policy):
                note(f"{manifest.origin}: {remark}")
        if watched in kinds:
            yield manifest
            continue
        if version == "v1" and not is_core_kind(name := manifest.content["kind"]):
            hint = did_you_mean(name.capitalize(), kinds)
            raise MoorageError(f"{manifest.origin}: kind: apiVersion v1 has no {name!r}{hint}")
        skipped[manifest.kind_id] += 1
        first_skipped.setdefault(manifest.kind_id, manifest)
    for kind, count in skipped.items():
        others = f" and {count - 1} more" if count > 1 else ""
        alone = [name.removeprefix(f"{kind}:") for name in kinds if name.startswith(f"{kind}:")]
        but = f" other than {', '.join(alone)}" if alone else ""
        note(f"{first_skipped[kind].origin}{others}: skipped, as the simulator has no use for a {kind}{but}")


def _notices(accepted: list[tuple[Manifest, Arrival]], policy: Policy) -> Iterator[str]:
    """Yield what the owners of pods would be told in a cluster, each text once."""
    objects: dict[str, dict[str, Object[Any]]] = defaultdict(dict)
    for found in (arrival.object for _, arrival in accepted if isinstance(arrival.object, Object)):
        objects[found.kind][found.key] = found
    origins: dict[str, str] = {}
    for manifest, arrival in accepted:
        for pod in _pods_of(arrival.object, manifest):
            if notice := notice_on_pod(pod, policy, Lookup(objects.__getitem__)):
                origins.setdefault(notice.message, manifest.origin)
    return (f"{origin}: {message}" for message, origin in origins.items())


def _pods_of(found: AnyObject, manifest: Manifest) -> list[Pod]:
    """Return the pod itself, or the templates of a job that name a scheduling group, as pods of that job."""
    if not isinstance(found, Object):
        return [found] if isinstance(found, Pod) else []
    templates = (role.template for role in (found.job.roles if found.job else ()) if role.template.scheduling_group)
    owner = Owner(manifest.content["apiVersion"], manifest.content["kind"], found.name, controller=True)
    return [replace(template, owners=(owner,)) for template in templates]


def _implied_namespaces(arrivals: list[Arrival]) -> Iterator[Arrival]:
    declared = {arrival.object.name for arrival in arrivals if arrival.object.kind == NAMESPACE.id}
    for name in sorted({arrival.object.namespace for arrival in arrivals} - declared - {""}):
        yield Arrival(Object(kind=NAMESPACE.id, name=name, uid=f"Namespace//{name}", labels={NAME_LABEL: name}))


def _implied_webhooks(policy: Policy) -> Iterator[Arrival]:
    """Pretend that the identity webhook is installed, so that what the manifests say of their users is trusted."""
    if WEBHOOKS.id in policy.kinds:
        names = [{"name": each.webhook} for _, each in policy.webhooks if isinstance(each, Identity)]
        body = msgspec.convert({"webhooks": names}, Webhooks)
        yield Arrival(Object(kind=WEBHOOKS.id, name=WEBHOOKS.only, uid=WEBHOOKS.id, body=body, created=_LONG_AGO))


def _dated(arrivals: list[Arrival]) -> list[Arrival]:
    """Date each pod, job and group by its arrival. Those dumped from a cluster keep their order, before time 0."""
    newest = max((arrival.object.created for arrival in arrivals), default=0.0)
    first: dict[tuple[str, str], float] = {}

    def dated(arrival: Arrival) -> Arrival:
        created = arrival.object
        age = newest - created.created if created.created and not arrival.time else 0.0
        if isinstance(created, Object) and created.namespace and not arrival.job:
            # A PodGroup's age is that of its workload, and an edit does not change it.
            since = first.setdefault((created.kind, created.key), arrival.time - age)
            return dataclasses.replace(arrival, object=replace(created, created=since))
        if arrival.job:
            return dataclasses.replace(arrival, object=replace(created, created=arrival.time - age))
        if not isinstance(created, Pod):
            return arrival
        leaves = arrival.time + arrival.grace if created.terminating else 0.0
        pod = replace(created, created=arrival.time - (0.0 if created.node else age), started=0.0, leaves=leaves)
        return dataclasses.replace(arrival, object=pod)

    return list(map(dated, arrivals))
