"""Builds a job's objects from its options and its profile."""

import getpass
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from moorage.core.errors import MoorageError
from moorage.integrations.kjob import code_volume, keys, pytorch
from moorage.integrations.kjob.options import JobOptions, checked_mode
from moorage.integrations.kjob.profiles import Manifest, Source, profile_of_image, read_profile
from moorage.integrations.kjob.queues import QueueResolver
from moorage.integrations.kjob.templates import APPLY_FLAGS, add_common_settings, add_gpu_support, main_container
from moorage.integrations.kjob.variables import set_variables
from moorage.integrations.slurm.inside import CALLED_IN
from moorage.integrations.slurm.job import run_in
from moorage.integrations.slurm.keys import LAST_ID
from moorage.integrations.slurm.machines import Asking, check_fit
from moorage.integrations.slurm.pod.times import time_limit
from moorage.integrations.slurm.request import Batch, Request, earliest_id
from moorage.integrations.slurm.retention import ID_RECORD, recorded_id
from moorage.integrations.slurm.sbatch.reading import given, read_request
from moorage.integrations.slurm.waiting import waiting_annotations

_FIRST_NODE_SECONDS = 60.0
_LONGEST_LABEL = 63
# KubeRay derives longer names from a RayJob's, and refuses one of over 47 characters. The API server adds five.
_LONGEST_PREFIX = 42
_LETTERS = "bcdfghjklmnpqrstvwxz2456789"


@dataclass(frozen=True)
class JobAssembler:
    """Does the work of `Builder.build`, with the arguments of the builder's constructor."""

    source: Source
    time: datetime
    environment: Mapping[str, str]
    note: Callable[[str], None]

    def build(self, options: JobOptions) -> tuple[Manifest, list[Manifest]]:
        mode, namespace = checked_mode(options), options.namespace or self.source.namespace
        if options.profile:
            profile = read_profile(self.source, namespace, options.profile, keys.JOB if mode is keys.PYTORCH else mode)
        else:
            profile = profile_of_image(options.image or "", mode)
        request = self._request(options) if mode is keys.SLURM else None
        given_flags = options.given | (request.given if request else set())
        if missing := [flag for flag in profile.required_flags if flag not in given_flags]:
            needed = ", ".join(f"--{flag}" for flag in missing)
            raise MoorageError(f"no {missing[0]} specified; the profile {options.profile} needs {needed}")

        root = _root(profile.template, options, mode, namespace)
        pods = APPLY_FLAGS[mode](root, options)
        for pod in pods:
            variables = self._variables(namespace, options.profile or mode.name.lower())
            add_common_settings(pod, options, profile.bundles, variables)
        labels, queues = root["metadata"]["labels"], QueueResolver(self.source, namespace, self.note)
        partition = queues.enqueue(labels, options, request.partition if request else "")
        if request and partition:
            request = replace(request, variables={**request.variables, "SLURM_JOB_PARTITION": partition})
        queues.prioritise(labels, pods, options)
        if keys.LOCAL_QUEUE in labels and _can_be_suspended(root):
            # With no webhook, it would otherwise start pods before it is admitted.
            root["spec"]["suspend"] = True
        _limit_time(root["metadata"], options, request)
        children = self._complete(root, pods, options, request)
        for pod in pods:
            add_gpu_support(pod, shared_memory=mode in (keys.SLURM, keys.PYTORCH))
        root = _as_text(root)
        if request and isinstance(self.source, Asking):
            check_fit(root, request, self.source, self.note)
        return root, _as_text(children)

    def _complete(
        self, root: Manifest, pods: list[Manifest], options: JobOptions, request: Request | None
    ) -> list[Manifest]:
        """Give the job what may need objects beside it, and return those."""
        assert options.mode is not None
        metadata, children = root["metadata"], []
        code = options.code or (code_volume.inherited(self.environment) if request else None)
        if code:
            code_volume.start_in_code(pods[0]["spec"], main_container(pods[0]["spec"], options))
        if request:
            children += self._run_script(root, options, request)
        elif options.name or options.env or options.code or options.mode is keys.PYTORCH:
            prefix = metadata.pop("generateName")
            metadata["name"] = options.name or _made_up(prefix)
        if options.env:
            children += set_variables(pods, options.env, self.environment, metadata["name"])
        if options.mode is keys.PYTORCH:
            children += pytorch.distribute(root, 1 if options.nodes is None else options.nodes)
        if code:
            pod = pods[0]["spec"]
            children.append(code_volume.unpack(pod, main_container(pod, options), code, metadata["name"]))
            where = f"{code.files:,} file(s) go to {code_volume.FOLDER}, where the job starts"
            for remark in (f"--code: {where}; what it writes there is lost with the pod", *code.notes):
                self.note(remark)
        for child in children:
            own = child["metadata"]
            own |= {
                "namespace": metadata["namespace"],
                "labels": own.get("labels", {}) | _own_labels(options, options.mode),
            }
        return children

    def _request(self, options: JobOptions) -> Request:
        if options.script is None:
            raise MoorageError("no script specified")
        given_options = [
            *([] if options.time is None else [given("time", options.time)]),
            *(options.sbatch_options or ()),
        ]
        script, lenient = options.script, bool(options.ignore_unknown_flags)
        request = read_request(script.content, script.name, given_options, self.environment, ignore_unknown=lenient)
        for note in request.notes:
            self.note(note)
        return request

    def _run_script(self, job: Manifest, options: JobOptions, request: Request) -> list[Manifest]:
        assert options.script is not None
        metadata, timeout = job["metadata"], options.first_node_ip_timeout
        batch = Batch(
            script=options.script.content,
            script_name=options.script.name,
            arguments=options.script.arguments,
            request=request,
            job_id=options.job_id or self._free_id(metadata["namespace"]),
            user=self._user,
            # With --code it starts in that folder, even if another job submits it.
            environment={
                name: value for name, value in self.environment.items() if name != CALLED_IN or not options.code
            },
            weak_variables=frozenset(self._variables("", "")),
            is_lenient=bool(options.ignore_unknown_flags),
            container=options.worker_container or "",
            init_image=options.init_image or "",
            first_node_timeout=_FIRST_NODE_SECONDS if timeout is None else timeout,
        )
        metadata["annotations"][keys.SCRIPT] = options.script.name

        def find(api_version: str, kind: str, labels: str) -> Iterable[Manifest]:
            return self.source.list(api_version, kind, metadata["namespace"], labels)

        has_cluster = isinstance(self.source, Asking)
        metadata["annotations"] |= waiting_annotations(batch, self.time, find if has_cluster else None, self.note)
        children = run_in(job, batch, self.note, self.source if isinstance(self.source, Asking) else None)
        # Kueue admits a Job whole, so a wide array might never start.
        if (at_once := job["spec"]["parallelism"] // batch.nodes) > 1 and keys.LOCAL_QUEUE in metadata["labels"]:
            if batch.nodes == 1:
                metadata["annotations"].setdefault("kueue.x-k8s.io/job-min-parallelism", "1")
            else:
                self.note(f"its LocalQueue must have room for {at_once} elements at once; --array=...%N lowers that")
        return children

    def _free_id(self, namespace: str) -> int:
        earliest = max(
            earliest_id(self.time), recorded_id(self.source.get("v1", "ConfigMap", ID_RECORD, namespace)) + 1
        )
        later = self.source.list(keys.SLURM.api_version, keys.SLURM.kind, namespace, f"{LAST_ID}>{earliest - 1}")
        return max([earliest, *(int(job["metadata"]["labels"][LAST_ID]) + 1 for job in later)])

    @property
    def _user(self) -> str:
        # In a container the user may have no name.
        with suppress(KeyError, OSError):
            return self.environment.get("USER") or getpass.getuser()
        return ""

    def _variables(self, namespace: str, profile: str) -> dict[str, str]:
        """Return the environment variables that kjob gives every container."""
        stamp = self.time.isoformat(timespec="seconds").replace("+00:00", "Z")
        task = f"{namespace}_{profile}"
        return {
            "USER_ID": self._user,
            "TASK_NAME": task,
            "TASK_ID": f"{self._user}_{stamp}_{task}",
            "PROFILE": task,
            "TIMESTAMP": stamp,
        }


def _root(template: Manifest, options: JobOptions, mode: keys.Mode, namespace: str) -> Manifest:
    """Return the job's root object, from the profile's template."""
    own, ending = template.get("metadata", {}), f"{mode.name.lower()}-"
    start = f"{options.profile[: _LONGEST_PREFIX - len(ending) - 1].rstrip('.-')}-" if options.profile else ""
    metadata = {
        "generateName": start + ending,
        "namespace": namespace,
        "labels": {**own.get("labels", {}), **_own_labels(options, mode)},
        "annotations": dict(own.get("annotations", {})),
    }
    return {"apiVersion": mode.api_version, "kind": mode.kind, "metadata": metadata, "spec": template["spec"]}


def _made_up(prefix: str) -> str:
    """Pick a name as the API server would, for a job whose children need it. It must do for a Service too."""
    return re.sub("^[^a-z]+", "", prefix).replace(".", "-") + "".join(secrets.choice(_LETTERS) for _ in range(5))


def _can_be_suspended(root: Manifest) -> bool:
    return root["kind"] in ("Job", "RayCluster") or bool(root["spec"].get("shutdownAfterJobFinishes"))


def _own_labels(options: JobOptions, mode: keys.Mode) -> dict[str, str]:
    if len(options.profile or "") > _LONGEST_LABEL:
        raise MoorageError(f"a profile's name becomes a label, which has at most {_LONGEST_LABEL} characters")
    return {**({keys.PROFILE: options.profile} if options.profile else {}), keys.MODE: mode.name}


def _limit_time(metadata: Manifest, options: JobOptions, request: Request | None) -> None:
    try:
        asked = None if request or options.time is None else time_limit(options.time)
        seconds = request.seconds if request else asked
    except ValueError as error:
        raise MoorageError(f"--time: {error}") from None
    if seconds:
        metadata["annotations"][keys.TIME_LIMIT] = str(seconds)
    # Kueue's limit is of the whole Job, and an array's is of each element.
    if seconds and not (request and request.array):
        metadata["labels"][keys.MAX_SECONDS] = str(seconds)


def _as_text(value: Any) -> Any:
    """Replace the bytes that are no UTF-8, which a name from the command line may hold and JSON cannot carry."""
    if isinstance(value, str):
        return value.encode(errors="surrogateescape").decode(errors="replace")
    if isinstance(value, dict):
        return {_as_text(key): _as_text(item) for key, item in value.items()}
    return [_as_text(item) for item in value] if isinstance(value, list) else value
