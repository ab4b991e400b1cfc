"""`moorage release --follow`, and the Deployment that a release leaves behind to run it.

A running job's template cannot lose a scheduling gate, so its later pods would wait for ever once Moorage has gone.
"""

import time
from collections.abc import Iterator
from typing import Any

import click

from moorage.adapters.api_paths import api_path, kind_path
from moorage.adapters.cli.printing.text import complain, printable
from moorage.adapters.cli.release.cluster import LEASE, apply_step, live_controllers, survey, surveyed_kinds
from moorage.adapters.cli.release.installation import Installation
from moorage.adapters.registry import without_systems
from moorage.adapters.remote.connection import Connection
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.paths import Manifest
from moorage.core.model.job import RELEASED
from moorage.core.model.objects import POD
from moorage.core.policy import Policy
from moorage.core.release.plan import ReleaseStep, plan_gates, title
from moorage.core.release.template_gates import gated_jobs

FOLLOWER = "moorage-release"
_RBAC = "rbac.authorization.k8s.io"
_ROLE = api_path(f"{_RBAC}/v1", "clusterroles", name=FOLLOWER)
POLL_SECONDS = 5.0
# Listing the whole cluster is dear, so it is done this seldom unless the gated pods have changed.
SURVEY_SECONDS = 600.0
_COPIED = ("securityContext", "imagePullSecrets", "nodeSelector", "tolerations")


def follow(connection: Connection, whole: Policy) -> None:
    """Lift the gates of released jobs' new pods until the last such job has ended, then delete the Deployment."""
    known, due = set[str](), 0.0
    while True:
        try:
            gated = set(_gated_pods(connection))
            if (gated - known or time.monotonic() >= due) and not next(live_controllers(connection), None):
                if not _lift_gates(connection, whole):
                    break
                known, due = gated, time.monotonic() + SURVEY_SECONDS
        except RemoteError as error:
            complain(str(error))
        time.sleep(POLL_SECONDS)
    click.echo("No released job has a gate in its templates any more.")
    if connection.find(_ROLE):
        connection.request("DELETE", _ROLE)


def _gated_pods(connection: Connection) -> Iterator[str]:
    for page in connection.pages(kind_path(POD), {"fieldSelector": "spec.nodeName="}):
        yield from (pod["metadata"]["uid"] for pod in page["items"] if pod["spec"].get("schedulingGates"))


def _lift_gates(connection: Connection, whole: Policy) -> bool:
    """Lift the gates that nobody else will, and say whether any job is left to follow."""
    failures: list[str] = []
    found = survey(connection, whole, lambda name, error: failures.append(f"{name}: {error}"))
    if failures:
        raise RemoteError(failures[0])
    policy = without_systems(found.live, whole)
    followed = [
        job for job in gated_jobs(found.state, policy, found.template_gates) if RELEASED in job.source.annotations
    ]
    for step in plan_gates(found.state, policy) if followed else ():
        if isinstance(step, ReleaseStep):
            name = title(step.kind.name, step.target)
            try:
                apply_step(connection, step)
                click.echo(printable(f"{name}: {step.action}"))
            except RemoteError as error:
                failures.append(f"{name}: {error}")
    if failures:
        raise RemoteError(failures[0])
    return bool(followed)


def leave_follower(connection: Connection, moorage: Installation, whole: Policy) -> None:
    """Create the Deployment and its rights. Its ClusterRole owns the rest, so that one deletion removes all."""
    role = _put(connection, "clusterroles", _manifest(f"{_RBAC}/v1", "ClusterRole") | {"rules": _rules(whole)})
    owner = {"apiVersion": role["apiVersion"], "kind": role["kind"], "name": FOLLOWER, "uid": role["metadata"]["uid"]}
    here = {"ownerReferences": [owner], "namespace": moorage.namespace}
    _put(connection, "serviceaccounts", _manifest("v1", "ServiceAccount", **here))
    # It goes before the jobs that the release has resumed, and evicts none.
    first = {"value": 10**9, "preemptionPolicy": "Never"}
    _put(
        connection,
        "priorityclasses",
        _manifest("scheduling.k8s.io/v1", "PriorityClass", ownerReferences=[owner]) | first,
    )
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": FOLLOWER},
        "subjects": [{"kind": "ServiceAccount", "name": FOLLOWER, "namespace": moorage.namespace}],
    }
    named = _manifest(f"{_RBAC}/v1", "ClusterRoleBinding", ownerReferences=[owner])
    _put(connection, "clusterrolebindings", named | binding)
    _put(connection, "deployments", _manifest("apps/v1", "Deployment", **here) | {"spec": _deployment_spec(moorage)})


def _manifest(api_version: str, kind: str, **metadata: Any) -> Manifest:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": FOLLOWER, **metadata}}


def _put(connection: Connection, plural: str, manifest: Manifest) -> Manifest:
    path = api_path(manifest["apiVersion"], plural, manifest["metadata"].get("namespace", ""))
    if found := connection.find(f"{path}/{FOLLOWER}"):
        manifest["metadata"]["resourceVersion"] = found["metadata"]["resourceVersion"]
        return connection.request("PUT", f"{path}/{FOLLOWER}", body=manifest)
    return connection.request("POST", path, body=manifest)


def _rules(whole: Policy) -> list[dict[str, list[str]]]:
    read = (*(decoder.kind for decoder in surveyed_kinds(whole)), LEASE)
    return [
        *(
            {"apiGroups": [kind.api_version.rpartition("/")[0]], "resources": [kind.plural], "verbs": ["list"]}
            for kind in read
        ),
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "update"]},
        {"apiGroups": [_RBAC], "resources": ["clusterroles"], "resourceNames": [FOLLOWER], "verbs": ["get", "delete"]},
    ]


def _deployment_spec(moorage: Installation) -> dict[str, Any]:
    labels = {"app.kubernetes.io/name": FOLLOWER}
    container = {
        **{key: value for key, value in moorage.container.items() if key in ("image", "securityContext", "resources")},
        "name": FOLLOWER,
        "command": ["moorage", "release", "--follow"],
    }
    pod = {key: value for key, value in moorage.pod_spec.items() if key in _COPIED}
    pod |= {"serviceAccountName": FOLLOWER, "priorityClassName": FOLLOWER, "containers": [container]}
    return {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
