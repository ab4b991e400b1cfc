"""From an order to its objects."""

import getpass
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from moorage.core.errors import MoorageError
from moorage.integrations.kjob import keys
from moorage.integrations.kjob.furnishing import equip, furnish
from moorage.integrations.kjob.modes import SHAPERS
from moorage.integrations.kjob.order import Order, checked_mode
from moorage.integrations.kjob.profiles import profile_of_image, read_profile
from moorage.integrations.kjob.queues import Queues
from moorage.integrations.kjob.source import Manifest, Source
from moorage.integrations.slurm.batch import Batch, earliest_id
from moorage.integrations.slurm.job import run_in
from moorage.integrations.slurm.keys import LAST_ID
from moorage.integrations.slurm.pod.times import time_limit
from moorage.integrations.slurm.request import Request
from moorage.integrations.slurm.sbatch.reading import given, read_request

_FIRST_NODE_SECONDS = 60.0
_LONGEST_LABEL = 63
# KubeRay derives longer names from a RayJob's, and refuses one of over 47 characters. The API server adds five.
_LONGEST_PREFIX = 42


@dataclass(frozen=True)
class Assembly:
    source: Source
    time: datetime
    environment: Mapping[str, str]
    note: Callable[[str], None]

    def build(self, order: Order) -> tuple[Manifest, list[Manifest]]:
        mode, namespace = checked_mode(order), order.namespace or self.source.namespace
        if order.profile:
            profile = read_profile(self.source, namespace, order.profile, mode)
        else:
            profile = profile_of_image(order.image or "", mode)
        request = self._request(order) if mode is keys.SLURM else None
        if missing := [
            flag for flag in profile.required_flags if flag not in order.given | (request.given if request else set())
        ]:
            raise MoorageError(f"no {missing[0]} specified; the profile {order.profile} needs --{', --'.join(missing)}")

        root = _root(profile.template, order, mode, namespace)
        pods = SHAPERS[mode](root, order)
        for pod in pods:
            furnish(pod, order, profile.bundles, self._variables(namespace, order.profile or mode.name.lower()))
        labels, queues = root["metadata"]["labels"], Queues(self.source, namespace, self.note)
        queues.enqueue(labels, order, request.partition if request else "")
        queues.prioritise(labels, pods, order)
        if keys.LOCAL_QUEUE in labels and _can_be_suspended(root):
            # With no webhook, it would otherwise start pods before it is admitted.
            root["spec"]["suspend"] = True
        _limit_time(root["metadata"], order, request)
        children = self._run_script(root, order, request) if request else []
        for pod in pods:
            equip(pod, shared_memory=request is not None)
        return _as_text(root), _as_text(children)

    def _request(self, order: Order) -> Request:
        if order.script is None:
            raise MoorageError("no script specified")
        options = [*([] if order.time is None else [given("time", order.time)]), *(order.sbatch_options or ())]
        script, lenient = order.script, bool(order.ignore_unknown_flags)
        request = read_request(script.content, script.name, options, self.environment, ignore_unknown=lenient)
        for note in request.notes:
            self.note(note)
        return request

    def _run_script(self, job: Manifest, order: Order, request: Request) -> list[Manifest]:
        assert order.script is not None
        metadata = job["metadata"]
        batch = Batch(
            script=order.script.content,
            arguments=order.script.arguments,
            request=request,
            job_id=order.job_id or self._free_id(metadata["namespace"]),
            user=self._user,
            environment=self.environment,
            container=order.worker_container or "",
            init_image=order.init_image or "",
            first_node_timeout=_FIRST_NODE_SECONDS
            if order.first_node_ip_timeout is None
            else order.first_node_ip_timeout,
        )
        metadata["annotations"][keys.SCRIPT] = order.script.name
        children = run_in(job, batch, self.note)
        # Kueue admits a Job whole, so a wide array might never start.
        if (at_once := job["spec"]["parallelism"] // batch.nodes) > 1 and keys.LOCAL_QUEUE in metadata["labels"]:
            if batch.nodes == 1:
                metadata["annotations"].setdefault("kueue.x-k8s.io/job-min-parallelism", "1")
            else:
                self.note(f"its LocalQueue must have room for {at_once} elements at once; --array=...%N lowers that")
        for child in children:
            child["metadata"]["labels"] |= _own_labels(order, keys.SLURM)
        return children

    def _free_id(self, namespace: str) -> int:
        earliest = earliest_id(self.time)
        later = self.source.list(keys.SLURM.api_version, keys.SLURM.kind, namespace, f"{LAST_ID}>{earliest - 1}")
        return max([earliest, *(int(job["metadata"]["labels"][LAST_ID]) + 1 for job in later)])

    @property
    def _user(self) -> str:
        # In a container the user may have no name.
        with suppress(KeyError, OSError):
            return self.environment.get("USER") or getpass.getuser()
        return ""

    def _variables(self, namespace: str, profile: str) -> dict[str, str]:
        stamp = self.time.isoformat(timespec="seconds").replace("+00:00", "Z")
        task = f"{namespace}_{profile}"
        return {
            "USER_ID": self._user,
            "TASK_NAME": task,
            "TASK_ID": f"{self._user}_{stamp}_{task}",
            "PROFILE": task,
            "TIMESTAMP": stamp,
        }


def _root(template: Manifest, order: Order, mode: keys.Mode, namespace: str) -> Manifest:
    own, ending = template.get("metadata", {}), f"{mode.name.lower()}-"
    start = f"{order.profile[: _LONGEST_PREFIX - len(ending) - 1].rstrip('.-')}-" if order.profile else ""
    metadata = {
        "generateName": start + ending,
        "namespace": namespace,
        "labels": {**own.get("labels", {}), **_own_labels(order, mode)},
        "annotations": dict(own.get("annotations", {})),
    }
    return {"apiVersion": mode.api_version, "kind": mode.kind, "metadata": metadata, "spec": template["spec"]}


def _can_be_suspended(root: Manifest) -> bool:
    return root["kind"] in ("Job", "RayCluster") or bool(root["spec"].get("shutdownAfterJobFinishes"))


def _own_labels(order: Order, mode: keys.Mode) -> dict[str, str]:
    if len(order.profile or "") > _LONGEST_LABEL:
        raise MoorageError(f"a profile's name becomes a label, which has at most {_LONGEST_LABEL} characters")
    return {**({keys.PROFILE: order.profile} if order.profile else {}), keys.MODE: mode.name}


def _limit_time(metadata: Manifest, order: Order, request: Request | None) -> None:
    try:
        seconds = request.seconds if request else None if order.time is None else time_limit(order.time)
    except ValueError as error:
        raise MoorageError(f"--time: {error}") from None
    if seconds:
        metadata["annotations"][keys.TIME_LIMIT] = str(seconds)
    # Kueue's limit is of the whole Job, and an array's is of each element.
    if seconds and not (request and request.array):
        metadata["labels"][keys.MAX_SECONDS] = str(seconds)


def _as_text(value: Any) -> Any:
    """A name from the command line may hold bytes that are no UTF-8, which JSON cannot carry."""
    if isinstance(value, str):
        return value.encode(errors="surrogateescape").decode(errors="replace")
    if isinstance(value, dict):
        return {_as_text(key): _as_text(item) for key, item in value.items()}
    return [_as_text(item) for item in value] if isinstance(value, list) else value
