"""The options that a builder has been given, and which of them each mode takes."""

import re
from collections.abc import Mapping

import msgspec

from moorage.core.errors import MoorageError
from moorage.integrations.kjob.code_archive import Archive
from moorage.integrations.kjob.keys import INTERACTIVE, JOB, MODES, PYTORCH, RAY_CLUSTER, RAY_JOB, SLURM, Mode
from moorage.integrations.slurm.sbatch.words import Given, shown


class Script(msgspec.Struct, frozen=True):
    """A batch script, with its name and its arguments."""

    content: bytes
    name: str
    arguments: tuple[str, ...]


class JobOptions(msgspec.Struct, frozen=True, kw_only=True, rename="kebab"):
    """The options of one submission. Each field is named after its flag, and None means that it was not given."""

    namespace: str | None = None
    profile: str | None = None
    image: str | None = None
    mode: Mode | None = None
    localqueue: str | None = None
    queue: str | None = None
    priority: str | None = None
    skip_localqueue_validation: bool | None = None
    skip_priority_validation: bool | None = None
    time: str | None = None
    pod_template_label: Mapping[str, str] | None = None
    pod_template_annotation: Mapping[str, str] | None = None
    cmd: str | tuple[str, ...] | None = None
    # What follows `--`.
    command: tuple[str, ...] | None = None
    name: str | None = None
    env: Mapping[str, str | None] | None = None
    retries: int | None = None
    nodes: int | None = None
    code: Archive | None = None
    request: Mapping[str, str] | None = None
    parallelism: int | None = None
    completions: int | None = None
    replicas: Mapping[str, int] | None = None
    min_replicas: Mapping[str, int] | None = None
    max_replicas: Mapping[str, int] | None = None
    raycluster: str | None = None
    script: Script | None = None
    sbatch_options: tuple[Given, ...] | None = None
    job_id: int | None = None
    ignore_unknown_flags: bool | None = None
    init_image: str | None = None
    first_node_ip: bool | None = None
    first_node_ip_timeout: float | None = None
    worker_container: str | None = None

    @property
    def given(self) -> set[str]:
        found = {field.encode_name for field in msgspec.structs.fields(self) if getattr(self, field.name) is not None}
        return found | ({"cmd"} if self.command else set())


# It must do for a Service, and KubeRay takes none that is longer. A Slurm job's name must stay free for its id.
_NAME = re.compile("(?!slurm-[0-9]+$)[a-z]([-a-z0-9]{0,45}[a-z0-9])?")
_OF_GROUPS = {"replicas", "min-replicas", "max-replicas"}
_OF_SLURM = (
    "script sbatch-options job-id ignore-unknown-flags init-image first-node-ip first-node-ip-timeout worker-container"
)
_OF_A_PROGRAM = {"name", "env", "cmd", "command", "request", "code"}
_OWN_FLAGS = {
    JOB: {*_OF_A_PROGRAM, "retries", "parallelism", "completions"},
    PYTORCH: {*_OF_A_PROGRAM, "retries", "nodes"},
    INTERACTIVE: _OF_A_PROGRAM,
    RAY_JOB: {"name", "env", "cmd", "command", "raycluster", *_OF_GROUPS},
    RAY_CLUSTER: {"name", "env", *_OF_GROUPS},
    SLURM: {*_OF_SLURM.split(), "code"},
}


def checked_mode(options: JobOptions) -> Mode:
    """Return the mode, having refused any option that it would ignore."""
    if options.mode is None:
        raise MoorageError(f"no mode specified; there are {', '.join(mode.name for mode in MODES.values())}")
    # A Slurm script may name its own image.
    if not (options.profile or options.image or options.mode is SLURM):
        raise MoorageError("no profile specified; give --profile, or --image to do without one")
    if foreign := sorted(options.given & set[str]().union(*_OWN_FLAGS.values()) - _OWN_FLAGS[options.mode]):
        raise MoorageError(f"the mode {options.mode.name} takes no --{foreign[0]}")
    if options.cmd is not None and options.command is not None:
        raise MoorageError("give --cmd or a command after --, not both")
    if options.name is not None and not _NAME.fullmatch(options.name):
        rule = "up to 47 small letters, digits and -, from a letter to a letter or digit, and not slurm-NUMBER"
        raise MoorageError(f"--name: '{shown(options.name)}' will not do; a name has {rule}")
    if options.localqueue and options.queue:
        raise MoorageError("give --localqueue or --queue, not both")
    if options.raycluster and (clash := sorted(options.given & {"localqueue", "queue", "env", *_OF_GROUPS})):
        raise MoorageError(f"--raycluster uses a cluster that is there already, so it cannot go with --{clash[0]}")
    return options.mode
