"""`moorage annotate`: prepares manifests for another scheduler, as the webhook of `run --delegate` would."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from moorage.adapters.cli.printing.manifests import print_manifests
from moorage.adapters.cli.printing.text import note
from moorage.adapters.manifests import read_manifests
from moorage.adapters.registry import load_policy
from moorage.core.decode.job import read_job
from moorage.core.errors import MoorageError
from moorage.core.framework import jobs
from moorage.core.framework.webhooks import Submission
from moorage.core.model import meta
from moorage.core.paths import get_path, set_path
from moorage.core.policy import Policy
from moorage.core.simulation.manifest import Manifest
from moorage.core.webhooks.delegation import is_a_job, makes_jobs_later, prepare
from moorage.core.webhooks.submission import submit

_WRITTEN = ("metadata", "annotations", "moorage.dev/written")


def annotate(system: str, paths: Sequence[Path], config: Path | None) -> None:
    _, policy = load_policy(config, delegate=[system])
    manifests = list(read_manifests(paths, note))
    if not manifests:
        raise MoorageError("the input holds no Kubernetes object")
    if not any(manifest.kind_id in policy.job_kinds for manifest in manifests):
        note("the manifests hold no job")
    # All is worked out first, so that an error leaves no half of it to be applied.
    results = [each for manifest in manifests for each in _annotated(manifest, system, policy)]
    print_manifests(_deduplicated(results))


def _annotated(manifest: Manifest, system: str, policy: Policy) -> Iterator[tuple[meta.Manifest, bool]]:
    """Yield the objects that a job needs and then the job itself, each with whether it is new.

    They go first, since a scheduler should know a group before its pods.
    """
    content, kind = manifest.content, policy.job_kinds.get(manifest.kind_id)
    with manifest.blamed():
        if kind and is_a_job(content, kind, policy):
            before = msgspec.json.encode(content)
            for scheduler in policy.delegates:
                Submission(content, kind, read_job(kind, content), {}, scheduler).name_scheduler(scheduler)
            submit(content, {}, policy)
            companions, obstacle = prepare(content, kind, policy)
            if obstacle:
                note(f"{manifest.origin}: as far as can be told without a cluster, {obstacle.message}")
            for companion in map(dict, companions):
                set_path(companion, ("metadata", "namespace"), get_path(content, ("metadata", "namespace")))
                yield companion, True
            if remark := _remark(content, kind, system, policy, changed=before != msgspec.json.encode(content)):
                note(f"{manifest.origin}: {remark}")
    yield content, False


def _remark(content: meta.Manifest, kind: jobs.JobKind, system: str, policy: Policy, *, changed: bool) -> str:
    """Return a note on why the job could not be prepared in full, if there is one."""
    if not policy.delegates:
        return "" if changed else f"unchanged, as it does not ask for {system} or is prepared already"
    named = {get_path(role.template, ("spec", "schedulerName")) for role in read_job(kind, content).roles}
    if not named:
        return f"a {kind.name} has no pod templates to prepare"
    if others := sorted(named - policy.delegates.keys()):
        return f"the templates that name the scheduler {others[0]} are left as they are"
    if makes_jobs_later(content, kind):
        return f"its gangs get their names only in a cluster, so only `run --delegate {system}` can describe them"
    return ""


def _deduplicated(results: Sequence[tuple[meta.Manifest, bool]]) -> list[meta.Manifest]:
    """Keep one object of each name: the user's own, or else a new one, or else one from an earlier run."""
    made = {_identity(each) for each, is_new in results if is_new}
    own = {_identity(each) for each, is_new in results if not (is_new or get_path(each, _WRITTEN))}
    ours = made - own
    return [each for each, is_new in results if (_identity(each) in ours) == is_new]


def _identity(manifest: meta.Manifest) -> str:
    fields = (("apiVersion",), ("kind",), ("metadata", "namespace"), ("metadata", "name"))
    return repr([get_path(manifest, path) for path in fields])
