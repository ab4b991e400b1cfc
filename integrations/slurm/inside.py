"""Gives a job sbatch, squeue and Slurm's other commands: the program, and an account with the submitter's role.

An init container copies the program out of Moorage's image. The submitter creates the account and its RoleBinding, so
the API server sees to it that the job gets no right that they lack.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from moorage.core.errors import MoorageError
from moorage.core.model.job import USER
from moorage.core.model.job_accounts import JOB_ACCOUNT_PREFIX
from moorage.integrations.slurm import keys
from moorage.integrations.slurm.request import Batch
from moorage.integrations.slurm.sbatch import shell

Manifest = dict[str, Any]

# The chart names Moorage's image in this ConfigMap, which every user may read.
PUBLISHED = ("moorage-client", "kube-public")
# The program sets this variable to the folder that it was called in.
CALLED_IN = "SLURM_AGENT_CALLED_IN"
# The pod has an scontrol of its own, which passes on what it cannot do.
COMMANDS = ("sacct", "sbatch", "scancel", "sinfo", "squeue")

_ROLE, _RBAC = "moorage-submitter", "rbac.authorization.k8s.io"
_FORBIDDEN = 403
_USE = re.compile(
    rf"""(?:{"|".join(COMMANDS)})(?![\w.=-])
    | scontrol(?:[ ]+-\S+)*[ ]+(?:u?hold|release|requeuehold|show[ ]+(?:config|hostlist))
    | scontrol(?:[ ]+-\S+)*[ ]+(?:requeue|show[ ]+job\w*)[ =]+(?!"?\$\{{?SLURM_)["$\d]
    | snakemake[ ].{{0,2000}}--executor[ =]slurm(?![\w-])""",
    re.VERBOSE,
)
_MENTION = re.compile(rf"(?<![\w./$-])(?:{_USE.pattern})", re.VERBOSE)
_SHIM = '#!/usr/bin/env bash\nexec "${{BASH_SOURCE[0]%/*/*}}/client/run" {} "$@"\n'


@runtime_checkable
class Submitting(Protocol):
    """A source of objects that is the cluster itself, with no files in between."""

    def get(self, api_version: str, kind: str, name: str, namespace: str = "") -> Manifest | None: ...

    def submit(self, root: Manifest, children: Sequence[Manifest] = (), *, dry_run: bool = False) -> object: ...


class _UnavailableError(Exception):
    """Why the job cannot have the commands, and the remedy."""


def start_where_submitted(container: Manifest, environment: Mapping[str, str]) -> None:
    """A job that another submits has that one's volumes, so it can start in the same folder, as it would in Slurm."""
    if folder := environment.get(CALLED_IN):
        container["workingDir"] = folder


def provide_commands(
    job: Manifest,
    container: Manifest,
    config_map: Manifest,
    batch: Batch,
    cluster: object,
    note: Callable[[str], None],
) -> list[Manifest]:
    """Change a job that needs the commands, and return its further children. `cluster` is None if there is none."""
    text = batch.script.decode(errors="surrogateescape")
    mentioned = _MENTION.search(re.sub(r"(?m)(^|\s)#.*", "", text).replace("\\\n", " "))
    if not (mentioned if batch.request.commands is None else batch.request.commands):
        return []
    if cluster is None:
        note("with no cluster to name Moorage's image, these objects do not give the job sbatch and the other commands")
        return []
    try:
        if not isinstance(cluster, Submitting):
            raise _UnavailableError("it would not find a profile that comes from files; apply it, and leave out --from")
        published = _published(cluster)
        children = _account(job, batch, cluster, note)
    except _UnavailableError as cause:
        _refuse(text, batch, str(cause), note)
        return []
    _add_program(job, container, published)
    config_map["data"] |= {name: _SHIM.format(name) for name in (*COMMANDS, "sacctmgr", "sshare")}
    # The webhook replaces the value. It would name nobody on a job with no queue, nor then on what that submits.
    job["metadata"]["annotations"].setdefault(USER, batch.user or "unknown")
    return children


def _refuse(text: str, batch: Batch, cause: str, note: Callable[[str], None]) -> None:
    """Raise an error if the job is sure to need the commands. A word in a string may be no call, and gives a note."""
    call = next((each for each in shell.commands(text, {}) if _USE.match(" ".join(each.words))), None)
    source = "script" if batch.script_name in ("", "-") else batch.script_name
    subject = f"{source}, line {call.line}: {call.words[0]}" if call else "sbatch and the other commands"
    problem = f"{subject} cannot reach the cluster from this job: {cause}"
    if (call or batch.request.commands) and not batch.is_lenient:
        raise MoorageError(f"{problem}\n--ignore-unknown-flags submits it even so")
    note(problem)


def _published(cluster: Submitting) -> dict[str, str]:
    found = None
    try:
        found = cluster.get("v1", "ConfigMap", *PUBLISHED)
    except MoorageError as error:
        if getattr(error, "status", 0) != _FORBIDDEN:
            raise
    data: dict[str, str] = (found or {}).get("data", {})
    if not data.get("image"):
        raise _UnavailableError(
            f"the ConfigMap {PUBLISHED[1]}/{PUBLISHED[0]} does not name Moorage's image; "
            "an administrator gets that with the chart's rbac.jobAccounts, on Kubernetes 1.30 or later"
        )
    return data


def _account(job: Manifest, batch: Batch, cluster: Submitting, note: Callable[[str], None]) -> list[Manifest]:
    """Give the pods an account of their own, unless the profile has one, and return what must be made for that."""
    pod, namespace = job["spec"]["template"]["spec"], job["metadata"]["namespace"]
    if own := pod.get("serviceAccountName") or pod.get("serviceAccount"):
        note(f"in the job, Slurm's commands act as the profile's service account {own}, which needs the role {_ROLE}")
        return []
    name = JOB_ACCOUNT_PREFIX + job["metadata"]["name"]

    def child(api_version: str, kind: str, **fields: object) -> Manifest:
        metadata = {"name": name, "namespace": namespace, "labels": {keys.JOB_ID: str(batch.job_id)}}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}

    account = child("v1", "ServiceAccount", automountServiceAccountToken=False)
    binding = child(
        f"{_RBAC}/v1",
        "RoleBinding",
        roleRef={"apiGroup": _RBAC, "kind": "ClusterRole", "name": _ROLE},
        subjects=[{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
    )
    try:
        usual = cluster.get("v1", "ServiceAccount", "default", namespace) or {}
        # Only a real request is checked for rights beyond the user's own. The Job has no uid yet.
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job["metadata"]["name"], "uid": "none"}
        cluster.submit(binding | {"metadata": binding["metadata"] | {"ownerReferences": [owner]}}, dry_run=True)
    except MoorageError as error:
        if getattr(error, "status", 0) != _FORBIDDEN:
            raise
        raise _UnavailableError(
            f"you may not give it the role {_ROLE}; ask an administrator to bind you to that role in {namespace}"
        ) from None
    pod["serviceAccountName"] = name
    # The pods would have had these from the namespace's default account.
    if not pod.get("imagePullSecrets"):
        pod["imagePullSecrets"] = usual.get("imagePullSecrets", [])
    if usual.get("metadata", {}).get("annotations", {}).keys() - {"kubectl.kubernetes.io/last-applied-configuration"}:
        note("the job has its own service account, without the annotations of `default`, such as a cloud identity")
    return [account, binding]


def _add_program(job: Manifest, container: Manifest, published: Mapping[str, str]) -> None:
    pod, profile = job["spec"]["template"]["spec"], job["metadata"]["labels"].get("kjobctl.x-k8s.io/profile", "")
    credentials = [
        {"serviceAccountToken": {"path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
    ]
    pod["volumes"] += [
        {"name": "slurm-client", "emptyDir": {}},
        {"name": "slurm-account", "projected": {"sources": credentials}},
    ]
    client, account = ({"name": f"slurm-{each}", "mountPath": f"/slurm/{each}"} for each in ("client", "account"))
    container["volumeMounts"] += [client, account]
    # By the names of sbatch's parameters.
    defaults = {"profile": profile, "image": container["image"], "worker_container": [container["name"]]}
    init = {
        "name": "slurm-commands",
        "image": published["image"],
        "command": ["python", "-P", "-m", "moorage.adapters.cli.inside.install"],
        "args": [client["mountPath"], account["mountPath"], job["metadata"]["namespace"], json.dumps(defaults)],
        "volumeMounts": [client],
        **like_worker(container),
    }
    init.pop("workingDir", None)
    if policy := published.get("pullPolicy"):
        init["imagePullPolicy"] = policy
    pod["initContainers"] = [*pod.get("initContainers", ()), init]
    secrets = [*pod.pop("imagePullSecrets", ()), *({"name": name} for name in published.get("pullSecrets", "").split())]
    if secrets:
        pod["imagePullSecrets"] = list({each["name"]: each for each in secrets}.values())


def like_worker(worker: Manifest) -> Manifest:
    """Return the fields that an init container takes from the worker.

    It ends before the worker starts, so the same CPU and memory cost nothing. A ResourceQuota may demand some.
    """
    sizes = {
        kind: {name: amount for name, amount in worker["resources"].get(kind, {}).items() if name in ("cpu", "memory")}
        for kind in ("requests", "limits")
    }
    return {"resources": sizes, **{each: worker[each] for each in ("securityContext", "workingDir") if each in worker}}
