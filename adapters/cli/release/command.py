"""`moorage release`: makes the whole plan, carries it out, and prints what was done."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click
import msgspec

from moorage.adapters.cli.printing.tables import print_json, print_table
from moorage.adapters.cli.printing.text import complain, note
from moorage.adapters.cli.release.cluster import apply_step, live_controllers, plan_unregistering, survey, systems_of
from moorage.adapters.cli.release.following import FOLLOWER, follow, leave_follower
from moorage.adapters.cli.release.installation import find_moorage
from moorage.adapters.registry import load_policy, without_systems
from moorage.adapters.remote.cluster import Cluster, connection_of
from moorage.adapters.remote.connection import Connection
from moorage.adapters.tls.ca_bundle import OUR_API_SERVICE, plugin_api_services
from moorage.adapters.webhook.ca_bundle import ca_bundle_targets
from moorage.core.errors import MoorageError
from moorage.core.policy import Policy
from moorage.core.release.plan import LeftAlone, ReleaseStep, plan_finalizers, plan_gates, plan_jobs, plan_nodes, title
from moorage.core.release.stranded import Stranded, stranded
from moorage.core.release.template_gates import gated_jobs, plan_template_gates

_MOST_NAMES = 3


@dataclass(frozen=True)
class Options:
    """The command's options."""

    kubeconfig: Path | None
    context: str | None
    config: Path | None
    serve: tuple[str, ...]
    delegate: tuple[str, ...]
    dry_run: bool
    force: bool
    follow: bool
    output: str


class Report(msgspec.Struct, rename="camel"):
    """What was changed, left alone and failed. This is the JSON output."""

    dry_run: bool
    served: list[str] = []
    scheduler_names: list[str] = []
    changes: list[dict[str, str]] = []
    left: list[dict[str, str]] = []
    followed: list[str] = []
    resubmit: list[Stranded] = []
    failed: list[dict[str, str]] = []

    def fail(self, name: str, error: Exception) -> None:
        self.failed.append({"object": name, "error": str(error)})


def release(options: Options) -> None:
    _, given = load_policy(options.config, serve=options.serve, delegate=options.delegate)
    _, whole = load_policy(options.config, serve=None)
    report = Report(options.dry_run)
    with Cluster(options.kubeconfig, options.context) as cluster:
        connection = connection_of(cluster)
        if options.follow:
            follow(connection, whole)
            return
        if not options.force:
            _refuse_if_alive(connection, dry_run=options.dry_run)
        # The webhooks go first, since they would refuse the other writes.
        plan = [*_plan_webhooks(connection, whole, report), *_plan_work(connection, given, whole, options, report)]
        for each in plan:
            if isinstance(each, LeftAlone):
                report.left.append(each._asdict())
            else:
                _apply_and_report(connection, each, report)
        if report.followed:
            _leave_follower(connection, whole, report)
    if options.output == "json":
        print_json(report)
    else:
        _print(report)
    for failure in report.failed:
        complain(f"{failure['object']}: {failure['error']}")
    if report.failed:
        sys.exit(1)


def _refuse_if_alive(connection: Connection, *, dry_run: bool) -> None:
    if alive := next(live_controllers(connection), None):
        if not dry_run:
            raise MoorageError(
                f"a controller is alive, and would undo this: {alive}. Stop it and let the lease lapse, or give --force"
            )
        note(f"a controller is alive, so this plan may change: {alive}")


def _plan_webhooks(connection: Connection, whole: Policy, report: Report) -> Iterator[ReleaseStep]:
    for registration in (*ca_bundle_targets(whole), OUR_API_SERVICE, *plugin_api_services(whole.subresources)):
        try:
            if step := plan_unregistering(connection, registration, whole):
                yield step
        except MoorageError as error:
            report.fail(f"{registration.kind.name} {registration.name}", error)


def _plan_work(
    connection: Connection, given: Policy, whole: Policy, options: Options, report: Report
) -> Iterator[ReleaseStep | LeftAlone]:
    """Plan for jobs, pods and nodes. `given` is the policy that the options ask for; `whole` serves every system."""
    found = survey(connection, whole, report.fail)
    taken = found.served | {system.name for system in systems_of(given)}
    others = {*found.live, *options.delegate}
    report.served = sorted(taken - others - found.unknown)
    policy = without_systems({system.name for system in systems_of(whole)}.difference(report.served), whole)
    for name in sorted(taken & found.live.keys()):
        yield LeftAlone(name, f"its own controller runs, as {found.live[name]}, and its work is left to it")
    labels_of_others = whole.admitting_labels - without_systems(others, whole).admitting_labels
    gated = list(gated_jobs(found.state, policy, found.template_gates))
    report.followed = [title(job.kind.name, job.source) for job in gated if not job.suspended]
    yield from plan_template_gates(gated)
    yield from plan_jobs(found.state, policy, labels_of_others)
    yield from plan_gates(found.state, policy)
    yield from plan_finalizers(found.state, policy)
    yield from plan_nodes(found.state, policy)
    report.scheduler_names = list(policy.record.scheduler_names)
    report.resubmit = stranded(found.state, policy)


def _apply_and_report(connection: Connection, step: ReleaseStep, report: Report) -> None:
    name = title(step.kind.name, step.target)
    try:
        if not report.dry_run:
            apply_step(connection, step)
    except Exception as error:  # noqa: BLE001 - a user can write anything in a job's record of what to restore
        report.fail(name, error)
    else:
        report.changes.append({"object": name, "action": step.action})


def _leave_follower(connection: Connection, whole: Policy, report: Report) -> None:
    why = f"the later pods of {_abbreviated(report.followed)} will be created with a scheduling gate"
    try:
        if (moorage := find_moorage(connection)) is None:
            raise MoorageError("there is no Deployment or StatefulSet of Moorage's to take the image from")
        if not report.dry_run:
            leave_follower(connection, moorage, whole)
    except MoorageError as error:
        problem = f"{why}, and {error}. Run `moorage release --follow` yourself, which lifts it until those jobs end"
        report.fail(f"Deployment {FOLLOWER}", MoorageError(problem))
    else:
        action = f"create, since {why}. It lifts that, and deletes itself once those jobs have ended"
        report.changes.append({"object": f"Deployment {moorage.namespace}/{FOLLOWER}", "action": action})


def _print(report: Report) -> None:
    done = "Would change" if report.dry_run else "Changed"
    if report.changes:
        print_table(done, ["OBJECT", "ACTION"], (list(each.values()) for each in report.changes))
    else:
        click.echo(f"{done} nothing.")
    if report.left:
        print_table("Left as it is", ["OBJECT", "WHY"], (list(each.values()) for each in report.left))
    if report.resubmit:
        rows = (
            [each.owner, ", ".join(each.scheduler_names), _abbreviated(each.pending_pods)] for each in report.resubmit
        )
        print_table("To submit again, for another scheduler", ["OWNER", "NAMES", "PENDING PODS"], rows)
    click.echo(f"Pods count as Moorage's if they name {' or '.join(report.scheduler_names)}; --config gives others.")


def _abbreviated(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more or "none yet"
