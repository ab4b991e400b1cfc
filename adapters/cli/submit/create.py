"""`moorage submit` and `moorage sbatch`: builds a job from the flags, creates it, and waits for it if asked to."""

import itertools
import os
import random
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime
from functools import cache
from http import HTTPStatus
from importlib.metadata import version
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
from moorage.integrations.kjob.options import Script
from moorage.integrations.kjob.profiles import Manifest, Source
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
    "command": Builder.exact_command,
    "name": Builder.name,
    "env": Builder.env,
    "retries": Builder.retries,
    "nodes": Builder.nodes,
    "code": Builder.code,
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
_MAX_TRIES = 50


def submit(mode: str, flags: Flags, *, as_sbatch: bool = False) -> None:
    """Submit a job of this kjob mode. With `as_sbatch`, reply as sbatch does."""
    flags = _with_script(flags, as_sbatch=as_sbatch) if mode == "Slurm" else flags
    _check(mode, flags)
    with ExitStack() as stack:
        offline = flags["dry_run"] == "client" and (flags["files"] or not flags["profile"])
        cluster = None if offline else stack.enter_context(Cluster(flags["kubeconfig"], flags["context"]))
        builder = _builder(mode, flags, cluster)
        if cluster is None or flags["dry_run"] == "client":
            root, children = builder.build()
        else:
            root, children = _create(builder, cluster, flags)
        _report([root, *children], flags, as_sbatch=as_sbatch)
        if cluster and flags["dry_run"] == "none" and (flags.get("wait") or mode == "Interactive"):
            from moorage.adapters.cli.submit.wait import wait_for

            sys.exit(wait_for(cluster, root, flags))


def submit_script(cluster: Cluster, flags: Flags, environment: Mapping[str, str]) -> Manifest:
    """Create a Slurm job whose flags have its script and sbatch's options already, and return its Job."""
    _check("Slurm", flags)
    return _create(_builder("Slurm", flags, cluster, environment), cluster, flags)[0]


def _as_words(options: Iterable[Given]) -> list[str]:
    """Turn parsed sbatch options back into command-line words."""
    return [f"--{each.name}" if each.value is None else f"--{each.name}={each.value}" for each in options]


def _with_script(flags: Flags, *, as_sbatch: bool) -> Flags:
    """Add the script, and what its options ask of the command itself."""
    line = split_command_line(flags["words"], {})
    if line.wrap is None and line.script is None and not as_sbatch:
        raise click.UsageError("give the script after --")
    name = line.script or "-"
    script = Script(_read(name) if line.wrap is None else wrapped(line.wrap), name, line.arguments)
    request = read_request(script.content, name, line.options, os.environ, ignore_unknown=flags["ignore_unknown_flags"])
    return {
        **flags,
        "script": script,
        "sbatch_options": _as_words(line.options),
        "parsable": request.parsable,
        "quiet": request.quiet,
        "dry_run": "server" if request.test_only and flags["dry_run"] == "none" else flags["dry_run"],
        "wait": flags["wait"] or request.wait,
        # sbatch prints only the id, however long it waits.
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
    waits = mode == "Interactive" or flags["wait"]
    for flag in ("wait_timeout", "stream_container", "rm"):
        if not waits and flags[flag]:
            raise click.UsageError(f"--{flag.replace('_', '-')} needs --wait")
    if flags["files"] and not flags["profile"]:
        raise click.UsageError("--from needs --profile")


def _builder(mode: str, flags: Flags, cluster: Cluster | None, environment: Mapping[str, str] = os.environ) -> Builder:
    """Return a builder with the flags applied. Without a cluster, queues and priorities are not validated."""
    source: Source
    if cluster:
        source = FilesAndCluster(Files(*flags["files"]), cluster) if flags["files"] else cluster
    else:
        source = Files(*flags["files"], namespace=_default_namespace(flags))
        flags = {**flags, "skip_localqueue_validation": True, "skip_priority_validation": True}
    once = cache(lambda message: None if flags.get("quiet") else note(message))
    builder = Builder(source, datetime.now().astimezone(), environment=environment, note=once).mode(mode)
    for flag, method in _METHODS.items():
        if (value := flags.get(flag)) is not None and value is not False and value != ():
            builder = method(builder, value)
    return builder


def _default_namespace(flags: Flags) -> str:
    """Return the kubeconfig's namespace, or `default` if there is no kubeconfig and none was asked for."""
    with suppress(*(() if flags["kubeconfig"] or flags["context"] else (KubeconfigError,))):
        return find_access(flags["kubeconfig"], flags["context"]).namespace
    return "default"


def _create(builder: Builder, cluster: Cluster, flags: Flags) -> tuple[Manifest, list[Manifest]]:
    """Submit the job. If a name that was made up is taken, build it again, which picks another."""
    for tries in itertools.count(1):
        try:
            created = cluster.submit(*builder.build(), dry_run=flags["dry_run"] == "server")
        except RemoteError as error:
            if error.status != HTTPStatus.CONFLICT or tries == _MAX_TRIES or flags.get("name"):
                raise
            time.sleep(random.uniform(0, 0.02 * tries))
        else:
            break
    for warning in cluster.warnings:
        note(warning)
    return created


def _report(objects: list[Manifest], flags: Flags, *, as_sbatch: bool) -> None:
    """Print what was created, in the format that the flags ask for."""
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


class FilesAndCluster:
    """A `Source` that reads profiles and their templates from files, and all else from the cluster."""

    def __init__(self, files: Files, cluster: Cluster) -> None:
        self._files = files
        self._cluster = cluster
        self.namespace = cluster.namespace

    def get(self, api_version: str, kind: str, name: str, namespace: str = "") -> dict[str, Any] | None:
        return self._of(kind).get(api_version, kind, name, namespace)

    def list(self, api_version: str, kind: str, namespace: str = "", labels: str = "") -> Iterable[dict[str, Any]]:
        return self._of(kind).list(api_version, kind, namespace, labels)

    def ask(self, resource: str, query: Mapping[str, str]) -> Iterable[dict[str, Any]]:
        return self._cluster.ask(resource, query)

    def _of(self, kind: str) -> Files | Cluster:
        return self._files if kind in _OF_PROFILES else self._cluster


# Slurm has these too, or they would mean something else beside its own.
_NOT_SHARED = ("--time", "--output", "--wait", "--wait-timeout", "--stream-container", "--rm", "--queue", "--dry-run")


def shared_options(slurm: click.Command) -> dict[str, bool]:
    """Name the options of the command `slurm` that sbatch, salloc and srun have, and say whether each takes a value."""
    return {
        flag.removeprefix("--"): not option.is_flag
        for option in slurm.params
        if isinstance(option, click.Option)
        for flag in option.opts
        if flag.startswith("--") and flag not in _NOT_SHARED
    }


def own_words(slurm: click.Command, given: Mapping[str, Sequence[str]]) -> list[str]:
    """Turn the values that were given for those back into words."""
    shared = shared_options(slurm)
    return [f"--{name}={value}" if shared[name] else f"--{name}" for name in shared for value in given.get(name, ())]


def sbatch(words: Sequence[str], slurm: click.Command) -> None:
    """Split the words into Moorage's own flags and sbatch's, and run the command `slurm` with them."""
    line = split_command_line(words, shared_options(slurm) | dict.fromkeys(("dry-run", "help", "version"), False))
    ctx = click.get_current_context()
    if "help" in line.extra or "version" in line.extra:
        click.echo(ctx.get_help() if "help" in line.extra else f"moorage {version('moorage')}")
        return
    own = own_words(slurm, line.extra)
    own += ["--dry-run=client", "--output=json"] if "dry-run" in line.extra else []
    rest = [*_as_words(line.options), *([] if line.script is None else ["--", line.script, *line.arguments])]
    flags = slurm.make_context("sbatch", [*own, "--", *rest], ctx.parent).params
    submit("Slurm", flags, as_sbatch=True)
