"""What is done to an object at each path of the admission webhook."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from moorage.adapters.kubernetes.client import FAILURES, describe
from moorage.adapters.webhook import guards
from moorage.adapters.webhook.address import (
    DELEGATE_PATH,
    GRACE_PATH,
    IDENTIFY_PATH,
    MUTATE_PATH,
    NODE_NAME_PATH,
    OPTIONAL_PATH,
    OUTFIT_PATH,
    PRIORITY_PATH,
    USER_PATH,
    WARN_PATH,
)
from moorage.adapters.webhook.identities import identities, stamp
from moorage.adapters.webhook.pod_mutation import ListObjects, mutate_pod
from moorage.adapters.webhook.reviews import AdmissionRequest, Step, UnreadableError, User
from moorage.adapters.webhook.rivals import HasRival, no_rival
from moorage.adapters.webhook.submitting_jobs import ReadOwner, submitting_job
from moorage.adapters.webhook.users import stamp_user
from moorage.adapters.webhook.warning import warnings_on
from moorage.core.model.objects import POD
from moorage.core.policy import Policy
from moorage.core.webhooks.delegation import PodLineage, awaits_delegate, decorate
from moorage.core.webhooks.submission import objects_to_read, resubmit, submit

NamespaceLabels = Callable[[str], Awaitable[Mapping[str, str]]]
_Stamp = Callable[[dict[str, Any], dict[str, Any] | None, User, Policy, dict[str, Any] | None], None]


def steps(
    policy: Policy,
    namespace_labels: NamespaceLabels,
    read_owner: ReadOwner,
    list_objects: ListObjects,
    has_rival: HasRival = no_rival,
) -> dict[str, Step]:
    """Return the step for each path."""

    async def mutate(request: AdmissionRequest, manifest: dict[str, Any]) -> None:
        labels = await _labels(request, namespace_labels)
        if request.old_object is None:
            wanted = objects_to_read(manifest, labels, policy)
            found = {(kind.id, name): await read_owner(kind, request.namespace, name) for kind, name in wanted}
            submit(manifest, labels, policy, found=found)
        else:
            resubmit(manifest, request.old_object, labels, policy)

    async def delegate(request: AdmissionRequest, pod: dict[str, Any]) -> None:
        if request.old_object is not None or pod["kind"] != POD.name or not awaits_delegate(pod, policy):
            return
        lineage = PodLineage(pod, policy)
        while wanted := lineage.wanted():
            lineage.add(await read_owner(wanted.kind, request.namespace, wanted.name))
        if found := lineage.job():
            decorate(pod, *found, policy)

    async def identify(how: _Stamp, request: AdmissionRequest, manifest: dict[str, Any]) -> None:
        parent = await submitting_job(request, read_owner, policy)
        how(manifest, request.old_object, request.user_info, policy, parent)

    async def identify_unless_rival(request: AdmissionRequest, manifest: dict[str, Any]) -> None:
        left = [each.scheduler for each in identities(policy) if await has_rival(each.scheduler)]
        await identify(partial(stamp, but_for=left), request, manifest)

    async def mutate_if_pod(request: AdmissionRequest, pod: dict[str, Any]) -> None:
        if pod["kind"] == POD.name:
            await mutate_pod(pod, request.old_object, policy, list_objects, has_rival)

    async def warn(request: AdmissionRequest, manifest: dict[str, Any]) -> list[str]:
        return warnings_on(manifest, policy)

    return {
        NODE_NAME_PATH: _pin_to_node,
        GRACE_PATH: partial(_if_readable, partial(_bound_grace, policy, namespace_labels, read_owner, list_objects)),
        PRIORITY_PATH: lambda request, job: guards.check_priority_class(job, request.namespace, list_objects),
        WARN_PATH: warn,
        OUTFIT_PATH: mutate_if_pod,
        MUTATE_PATH: mutate,
        OPTIONAL_PATH: partial(_if_readable, mutate),
        DELEGATE_PATH: delegate,
        IDENTIFY_PATH: identify_unless_rival,
        USER_PATH: partial(identify, stamp_user),
    }


async def _labels(request: AdmissionRequest, namespace_labels: NamespaceLabels) -> Mapping[str, str]:
    try:
        return await namespace_labels(request.namespace) if request.namespace else {}
    except FAILURES as failure:
        raise UnreadableError(f"cannot read the namespace {request.namespace}: {describe(failure)}") from failure


async def _pin_to_node(request: AdmissionRequest, pod: dict[str, Any]) -> list[str]:
    return guards.pin_to_node(pod)


async def _bound_grace(
    policy: Policy,
    namespace_labels: NamespaceLabels,
    read: ReadOwner,
    list_objects: ListObjects,
    request: AdmissionRequest,
    manifest: dict[str, Any],
) -> list[str]:
    """Bound the grace period that a new pod, an Eviction or a pod's deletion asks for."""
    is_pod, name = manifest["kind"] == POD.name, str(manifest["metadata"].get("name"))
    pod = manifest if is_pod else await read(POD, request.namespace, name)
    labels = await _labels(request, namespace_labels)
    if pod is None or not (most := await guards.longest_grace(pod, request.namespace, labels, policy, list_objects)):
        return []
    if request.operation != "DELETE":
        return guards.cap_grace(manifest, most)
    guards.check_deletion(pod, request.grace, most)
    return []


async def _if_readable(step: Step, request: AdmissionRequest, manifest: dict[str, Any]) -> list[str] | None:
    with suppress(UnreadableError):
        return await step(request, manifest)
    return None
