"""The public builder of jobs."""

import copy
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from moorage.core.errors import MoorageError, did_you_mean
from moorage.integrations.kjob.assembly import JobAssembler
from moorage.integrations.kjob.code_archive import pack
from moorage.integrations.kjob.keys import MODES
from moorage.integrations.kjob.options import JobOptions, Script
from moorage.integrations.kjob.profiles import Manifest, Source
from moorage.integrations.slurm.sbatch.reading import given, split_command_line


class Builder:
    """Builds a job's objects from a profile or an image. Each method returns a new builder.

    `time` is that of the submission. `environment` gives the user's name, the SBATCH_* variables, and what --export
    copies. `note` is told whatever the user should know that is no error. Errors are MoorageErrors.
    """

    def __init__(
        self,
        source: Source,
        time: datetime,
        *,
        environment: Mapping[str, str] = os.environ,
        note: Callable[[str], None] = warnings.warn,
    ) -> None:
        self._assembler = JobAssembler(source, time if time.tzinfo else time.astimezone(), environment, note)
        self._options = JobOptions()

    def build(self) -> tuple[Manifest, list[Manifest]]:
        """Return the root object, and the children that it is to own."""
        return self._assembler.build(self._options)

    def namespace(self, name: str) -> Self:
        """By default, the source's."""
        return self._with(namespace=name)

    def profile(self, name: str) -> Self:
        return self._with(profile=name)

    def image(self, image: str) -> Self:
        """Do without a profile, or replace its template's image."""
        return self._with(image=image)

    def mode(self, name: str) -> Self:
        """Job, PyTorch, Interactive, RayJob, RayCluster or Slurm."""
        if name.lower() not in MODES:
            raise MoorageError(f"there is no mode {name}{did_you_mean(name.lower(), MODES)}")
        return self._with(mode=MODES[name.lower()])

    def local_queue(self, name: str) -> Self:
        """Submit it to a LocalQueue of Kueue."""
        return self._with(localqueue=name)

    def queue(self, name: str) -> Self:
        """Submit it to a Queue of Moorage."""
        return self._with(queue=name)

    def skip_local_queue_validation(self, skip: bool = True) -> Self:
        """It holds for a Queue and a partition too."""
        return self._with(skip_localqueue_validation=skip)

    def priority(self, name: str) -> Self:
        """Name a WorkloadPriorityClass or a PriorityClass."""
        return self._with(priority=name)

    def skip_priority_validation(self, skip: bool = True) -> Self:
        return self._with(skip_priority_validation=skip)

    def time_limit(self, limit: str) -> Self:
        """In one of Slurm's formats, such as 90 for minutes or 1-12:00:00."""
        return self._with(time=str(limit))

    def pod_template_labels(self, labels: Mapping[str, str]) -> Self:
        """Add to the template's own."""
        return self._with(pod_template_label=dict(labels))

    def pod_template_annotations(self, annotations: Mapping[str, str]) -> Self:
        return self._with(pod_template_annotation=dict(annotations))

    def command(self, command: str | Sequence[str]) -> Self:
        """One string is split into words as a shell would."""
        return self._with(cmd=command if isinstance(command, str) else tuple(command))

    def exact_command(self, words: Sequence[str]) -> Self:
        """Run just these words. Unlike with `command`, the template's args are dropped, and $(NAME) is not expanded."""
        if isinstance(words, str) or not words:
            raise MoorageError("a command is a list of one or more words")
        return self._with(command=tuple(words))

    def name(self, name: str) -> Self:
        """By default, one is made up. A Slurm job's is an option of sbatch."""
        return self._with(name=name)

    def env(self, variables: Mapping[str, str | None]) -> Self:
        """Set variables, over the profile's. One that is None is copied from `environment`, by way of a Secret."""
        return self._with(env={name: None if value is None else str(value) for name, value in variables.items()})

    def retries(self, count: int) -> Self:
        """By default the template's, or else none."""
        return self._with(retries=count)

    def nodes(self, count: int) -> Self:
        """The number of a PyTorch job's pods."""
        return self._with(nodes=count)

    def code(self, folder: Path | str) -> Self:
        """Send a small folder, in which the job then starts. It is read now."""
        return self._with(code=pack(Path(folder)))

    def requests(self, resources: Mapping[str, str | float]) -> Self:
        """Replace those of the first container."""
        return self._with(request={name: str(quantity) for name, quantity in resources.items()})

    def parallelism(self, pods: int) -> Self:
        return self._with(parallelism=pods)

    def completions(self, pods: int) -> Self:
        return self._with(completions=pods)

    def replicas(self, by_group: Mapping[str, int]) -> Self:
        return self._with(replicas=dict(by_group))

    def min_replicas(self, by_group: Mapping[str, int]) -> Self:
        return self._with(min_replicas=dict(by_group))

    def max_replicas(self, by_group: Mapping[str, int]) -> Self:
        return self._with(max_replicas=dict(by_group))

    def ray_cluster(self, name: str) -> Self:
        """Run a RayJob on a cluster that is there already."""
        return self._with(raycluster=name)

    def script(self, content: bytes | str, arguments: Sequence[str] = (), *, name: str = "-") -> Self:
        """Give the script itself. `name` is its path, for messages and as the job's name by default."""
        data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
        return self._with(script=Script(data, name, tuple(arguments)))

    def sbatch_options(self, *words: str, **options: str | float | bool | None) -> Self:
        """Add options as they are typed, or by their long names: `"-N2", mem="4G"`. They beat the script's."""
        typed = split_command_line(words, {})
        if typed.script is not None:
            raise MoorageError(f"{typed.script!r} is no option of sbatch")
        added = [
            given(name.replace("_", "-"), None if value is True else str(value))
            for name, value in options.items()
            if value is not None and value is not False
        ]
        return self._with(sbatch_options=(*(self._options.sbatch_options or ()), *typed.options, *added))

    def job_id(self, number: int) -> Self:
        """By default, the next that the time and the namespace's other jobs leave free."""
        return self._with(job_id=number)

    def ignore_unknown(self, ignore: bool = True) -> Self:
        """Let an unknown directive, or a line of the script that would fail, give a note, and not an error."""
        return self._with(ignore_unknown_flags=ignore)

    def init_image(self, image: str) -> Self:
        """Add an init container that leaves the SLURM_* variables in /slurm/env/slurm.env, for all the others."""
        return self._with(init_image=image)

    def first_node_ip(self, wanted: bool = True) -> Self:
        """kjob needs this for SLURM_JOB_FIRST_NODE_IP. Here that is always set."""
        return self._with(first_node_ip=wanted)

    def first_node_ip_timeout(self, seconds: float) -> Self:
        """How long the other nodes wait to be able to look up the first, before they go on without."""
        return self._with(first_node_ip_timeout=seconds)

    def worker_containers(self, names: Sequence[str]) -> Self:
        """Name the container that runs the script. By default, the first."""
        unique = {names} if isinstance(names, str) else set(names)
        if len(unique) > 1:
            raise MoorageError("--worker-container: the script runs once, so name one container")
        return self._with(worker_container=min(unique, default=None))

    def _with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        changed._options = replace(self._options, **changes)
        return changed
