"""Finds the Job whose pod made a request, so that what a job submits counts for that job's user.

A pod's token names the pod, and the API server passes that on to webhooks. So the pod's own word is not needed.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from moorage.adapters.webhook.reviews import AdmissionRequest
from moorage.core.errors import FieldError
from moorage.core.model.job import USER
from moorage.core.model.job_accounts import JOB_ACCOUNT_PREFIX
from moorage.core.model.objects import POD, Kind
from moorage.core.paths import get_path
from moorage.core.policy import Policy

# Takes a kind, a namespace and a name.
ReadOwner = Callable[[Kind[Any], str, str], Awaitable[dict[str, Any] | None]]

_ACCOUNTS = "system:serviceaccount:"
_POD_NAME, _POD_UID = "authentication.kubernetes.io/pod-name", "authentication.kubernetes.io/pod-uid"


async def submitting_job(request: AdmissionRequest, read: ReadOwner, policy: Policy) -> dict[str, Any] | None:
    """Return the Job, if it has a user and is of the request's namespace.

    An account that was made for a Job is refused anywhere but in that Job's pods. It would count as another user.
    """
    if not request.user_info.username.startswith(_ACCOUNTS):
        return None
    namespace, _, account = request.user_info.username.removeprefix(_ACCOUNTS).partition(":")
    job = await _job_of_token(request, read, policy) if namespace == request.namespace else None
    is_its_own = get_path(job, ("spec", "template", "spec", "serviceAccountName")) == account
    if is_its_own and get_path(job, ("metadata", "annotations", USER)):
        return job
    if account.startswith(JOB_ACCOUNT_PREFIX):
        raise FieldError("", f"the service account {account} may submit only from the pods of a Job that has a user")
    return None


async def _job_of_token(request: AdmissionRequest, read: ReadOwner, policy: Policy) -> dict[str, Any] | None:
    name, uid = ("".join(request.user_info.extra.get(key) or ()) for key in (_POD_NAME, _POD_UID))
    # Without the plugin jobs, Moorage has no right to read one.
    if not (name and (jobs := policy.job_kinds.get("Job.batch"))):
        return None
    pod = await read(POD, request.namespace, name)
    if get_path(pod, ("metadata", "uid")) != uid:
        return None
    for owner in get_path(pod, ("metadata", "ownerReferences")) or ():
        if owner.get("controller") and (owner["apiVersion"], owner["kind"]) == ("batch/v1", "Job"):
            job = await read(jobs.kind, request.namespace, owner["name"])
            return job if get_path(job, ("metadata", "uid")) == owner["uid"] else None
    return None
