"""Builds a job from a command's flags, creates it, and stays with it if asked to.

Where the commands look things up.
"""

import itertools
import os
import random
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from datetime import datetime
from functools import cache
from http import HTTPStatus
from typing import Any

import click
import msgspec

from moorage.adapters.cli.printing.manifests import print_manifests
from moorage.adapters.cli.printing.text import note
from moorage.adapters.kubeconfig.files import KubeconfigError, find_access
from moorage.adapters.remote import Cluster, Files
from moorage.adapters.remote.errors import RemoteError
from moorage.core.errors import MoorageError
from moorage.integrations.kjob import Builder
from moorage.integrations.kjob.order import Script
from moorage.integrations.kjob.source import Manifest, Source
from moorage.integrations.slurm.files import MOST_BYTES
from moorage.integrations.slurm.keys import JOB_ID
from moorage.integrations.slurm.sbatch.reading import read_request, split_command_line, wrapped
from moorage.integrations.slurm.sbatch.words import Given

Flags = Mapping[str, Any]

_METHODS: Mapping[str, Callable[[Builder, Any], Builder]] = {
    "namespace": Builder.namespace,
    "profile": Builder.profile,
    "image": Builder.image,
    "localqueue": Builder.local_queue,
    "queue": Builder.queue,
    "priority": Builder.priority,
    "skip_localqueue_validation": Builder.skip_local_queue_validation,
    "skip_priority_validation": Builder.skip_priority_validation,
    "time": Builder.time_limit,
    "pod_template_label": Builder.pod_template_labels,
    "pod_template_annotation": Builder.pod_template_annotations,
    "cmd": Builder.command,
    "request": Builder.requests,
    "parallelism": Builder.parallelism,
    "completions": Builder.completions,
    "replicas": Builder.replicas,
    "min_replicas": Builder.min_replicas,
    "max_replicas": Builder.max_replicas,
    "raycluster": Builder.ray_cluster,
    "ignore_unknown_flags": Builder.ignore_unknown,
    "init_image": Builder.init_image,
    "first_node_ip": Builder.first_node_ip,
    "first_node_ip_timeout": Builder.first_node_ip_timeout,
    "worker_container": Builder.worker_containers,
    "script": lambda builder, script: builder.script(script.content, script.arguments, name=script.name),
    "sbatch_options": lambda builder, words: builder.sbatch_options(*words),
}
# Others may take the id that we had in mind, as when a loop submits in the background.
_MOST_TRIES = 50


def submit(mode: str, flags: Flags, *, as_sbatch: bool = False) -> None:
    flags = _with_script(flags, as_sbatch=as_sbatch) if mode == "Slurm" else flags
    _check(mode, flags)
    with ExitStack() as stack:
        offline = flags["dry_run"] == "client" and (flags["files"] or not flags["profile"])
        cluster = None if offline else stack.enter_context(Cluster(flags["kubeconfig"], flags["context"]))
        builder = _builder(mode, flags, cluster)
        if cluster is None or flags["dry_run"] == "client":
            root, children = builder.build()
        else:
            root, children = _create(builder, cluster, dry_run=flags["dry_run"] == "server")
        _report([root, *children], flags, as_sbatch=as_sbatch)
        if cluster and flags["dry_run"] == "none" and (flags.get("wait") or mode == "Interactive"):
            from moorage.adapters.cli.submit.wait import stay_with

            sys.exit(stay_with(cluster, root, flags))


def format_path(options: Iterable[Given]) -> list[str]:
    return [f"--{each.name}" if each.value is None else f"--{each.name}={each.value}" for each in options]


def _with_script(flags: Flags, *, as_sbatch: bool) -> Flags:
    """Add the script, and what its options ask of the command itself."""
    line = split_command_line(flags["words"], {})
    if line.wrap is None and line.script is None and not as_sbatch:
        raise click.UsageError("give the script after --")
    name = line.script or "-"
    script = Script(_read(name) if line.wrap is None else wrapped(line.wrap), name, line.arguments)
    request = read_request(script.content, name, line.options, os.environ, ignore_unknown=flags["ignore_unknown_flags"])
    asked: dict[str, object] = {
        "parsable": request.parsable,
        "quiet": request.quiet,
        "wait": flags["wait"] or request.wait,
    }
    asked |= {"dry_run": "server"} if request.test_only and flags["dry_run"] == "none" else {}
    # sbatch prints only the id, however long it waits.
    return {
        **flags,
        **asked,
        "script": script,
        "sbatch_options": format_path(line.options),
        "silent": not flags["wait"],
    }


def _read(name: str) -> bytes:
    try:
        with click.open_file(name, "rb") as file:
            content: bytes = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise MoorageError(f"{name}: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise MoorageError(f"{name}: a ConfigMap holds 1 MiB; put the bulk of the script in the image or on a volume")
    return content


def _check(mode: str, flags: Flags) -> None:
    for flag in ("wait_timeout", "stream_container", "rm") if mode != "Interactive" and not flags["wait"] else ():
        if flags[flag]:
            raise click.UsageError(f"--{flag.replace('_', '-')} needs --wait")
    if flags["files"] and not flags["profile"]:
        raise click.UsageError("--from needs --profile")


def _builder(mode: str, flags: Flags, cluster: Cluster | None) -> Builder:
    source: Source
    if cluster:
        source = Both(Files(*flags["files"]), cluster) if flags["files"] else cluster
    else:
        source = Files(*flags["files"], namespace=_usual_namespace(flags))
        flags = {**flags, "skip_localqueue_validation": True, "skip_priority_validation": True}
    once = cache(lambda message: None if flags.get("quiet") else note(message))
    builder = Builder(source, datetime.now().astimezone(), note=once).mode(mode)
    for flag, method in _METHODS.items():
        if (value := flags.get(flag)) is not None and value is not False and value != ():
            builder = method(builder, value)
    return builder


def _usual_namespace(flags: Flags) -> str:
    with suppress(*(() if flags["kubeconfig"] or flags["context"] else (KubeconfigError,))):
        return find_access(flags["kubeconfig"], flags["context"]).namespace
    return "default"


def _create(builder: Builder, cluster: Cluster, *, dry_run: bool) -> tuple[Manifest, list[Manifest]]:
    for tries in itertools.count(1):
        try:
            created = cluster.submit(*builder.build(), dry_run=dry_run)
        except RemoteError as error:
            if error.status != HTTPStatus.CONFLICT or tries == _MOST_TRIES:
                raise
            time.sleep(random.uniform(0, 0.02 * tries))
        else:
            break
    for warning in cluster.warnings:
        note(warning)
    return created


def _report(objects: list[Manifest], flags: Flags, *, as_sbatch: bool) -> None:
    dry = {"none": "", "client": " (dry run)", "server": " (server dry run)"}[flags["dry_run"]]
    if flags["output"] == "json":
        whole = {"apiVersion": "v1", "kind": "List", "items": objects} if len(objects) > 1 else objects[0]
        click.echo(msgspec.json.format(msgspec.json.encode(whole)))
    elif flags["output"] == "yaml":
        print_manifests(objects)
    elif flags.get("parsable"):
        click.echo(objects[0]["metadata"]["labels"][JOB_ID])
    elif as_sbatch and dry:
        note("the cluster would take this job")
    elif as_sbatch and not flags["quiet"]:
        click.echo(f"Submitted batch job {objects[0]['metadata']['labels'][JOB_ID]}")
    elif not as_sbatch:
        for each in objects:
            group, metadata = each["apiVersion"].rpartition("/")[0], each["metadata"]
            name = f"{each['kind'].lower()}{group and '.'}{group}/{metadata.get('name') or metadata['generateName']}"
            click.echo(name if flags["output"] else f"{name} created{dry}")


_OF_PROFILES = (
    "ApplicationProfile",
    "VolumeBundle",
    "PodTemplate",
    "JobTemplate",
    "RayJobTemplate",
    "RayClusterTemplate",
)


class Both:
    """The profile is in files, and the queues and the other jobs in the cluster."""

    def __init__(self, files: Files, cluster: Cluster) -> None:
        self._files = files
        self._cluster = cluster
        self.namespace = cluster.namespace

    def get(self, api_version: str, kind: str, name: str, namespace: str = "") -> dict[str, Any] | None:
        return self._of(kind).get(api_version, kind, name, namespace)

    def list(self, api_version: str, kind: str, namespace: str = "", labels: str = "") -> Iterable[dict[str, Any]]:
        return self._of(kind).list(api_version, kind, namespace, labels)

    def _of(self, kind: str) -> Files | Cluster:
        return self._files if kind in _OF_PROFILES else self._cluster
