"""`moorage replay`: prints the state at a point in a log, or verifies the log's decisions."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import click
import msgspec

from moorage.adapters.cli.printing.state import print_nodes, print_queues, print_waiting, print_why, waits_of
from moorage.adapters.cli.printing.tables import print_json, print_table
from moorage.adapters.cli.printing.text import note, printable
from moorage.adapters.cli.replay.source import LogSource, point_of
from moorage.adapters.registry import logged_policy
from moorage.adapters.simulator.report import QueueResult, queue_results, why_unplaced
from moorage.core.events import Gap, Record
from moorage.core.model.node import NO_USAGE
from moorage.core.model.quantity import quantities, timestamp
from moorage.core.model.workload import Member
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.replay import Mismatch, Replay, Verification
from moorage.core.state.cluster import ClusterState

_MISMATCHES_SHOWN = 5


def replay(source: LogSource, until: int | float | None, *, verify: bool, output: str, why: str | None) -> None:
    with source.open() as store:
        history = Replay(store, partial(logged_policy, note=note, exact=verify), point_of(until))
        verification = history.verify() if verify else None
        state = history.state if verify else history.run()
        gaps = list(_gaps(store.gaps()))
    if why:
        print_why(state, history.policy, why, output)
    elif output == "json":
        verified = {"verification": verification} if verification else {}
        print_json(_as_data(state, history.policy) | {"gaps": gaps} | verified)
    elif verification:
        _print_gaps(gaps)
        _print_verification(verification, state)
    else:
        _print_gaps(gaps)
        _print_state(state, history.policy)
    if verification and (verification.mismatches or verification.unsound_indexes):
        raise click.exceptions.Exit(1)


def _gaps(records: Iterable[Record]) -> Iterator[dict[str, Any]]:
    for record in records:
        if isinstance(gap := record.event, Gap):
            since, until = timestamp(gap.since), timestamp(record.time)
            yield {"seq": record.seq, "since": since, "until": until, "message": gap.message}


def _print_gaps(gaps: list[dict[str, Any]]) -> None:
    rows = ([str(gap["seq"]), gap["since"], gap["until"], gap["message"]] for gap in gaps)
    print_table("Gaps in the history", ["RECORD", "SINCE", "UNTIL", "CAUSE"], rows)


def _print_verification(verification: Verification, state: ClusterState) -> None:
    faults, differences = verification.mismatches, verification.version_differences
    _print_mismatches(faults, "differs")
    _print_mismatches(differences, "was decided otherwise by another version")
    if verification.unsound_indexes:
        click.echo(f"These indexes differ from a rebuild: {', '.join(verification.unsound_indexes)}.")
    agreed = verification.decisions - len(faults) - len(differences)
    click.echo(f"{agreed} of {verification.decisions} decisions agree, up to record {state.seq}.")
    if differences:
        versions = ", ".join(map(str, sorted({each.planner_version for each in differences})))
        click.echo(
            f"Another version of Moorage made {len(differences)} of those that differ (planner version {versions}; "
            f"this is {verification.planner_version}). That is expected, and is no sign of damage to the log."
        )


def _print_mismatches(mismatches: list[Mismatch], verdict: str) -> None:
    for each in mismatches[:_MISMATCHES_SHOWN]:
        logged, replanned = (msgspec.json.encode(event).decode() for event in (each.record.event, each.replanned))
        click.echo(printable(f"Record {each.record.seq} {verdict}.\n  logged:    {logged}\n  replanned: {replanned}"))


def _print_state(state: ClusterState, policy: Policy) -> None:
    rows = (
        [member.pod.namespace, member.pod.name, member.membership.name, member.pod.node, _stage(state, member)]
        for member in _members(state)
        if member.membership and member.pod.node
    )
    print_table("Placed", ["NAMESPACE", "POD", "WORKLOAD", "NODE", "STATE"], rows)
    print_waiting(waits_of(state))
    planner = Planner(policy)
    holds = (
        [each["workload"], each["purpose"], str(len(each["nodes"])), each["expectedStart"] or "-"]
        for each in _holds(state, planner)
    )
    print_table("Holds", ["WORKLOAD", "PURPOSE", "NODES", "EXPECTED START"], holds)
    print_queues(_queues(state, planner))
    print_nodes(state)
    footer = f"As of record {state.seq}, at {timestamp(state.time)}." if state.seq else "The log has nothing by then."
    click.echo(footer)


def _as_data(state: ClusterState, policy: Policy) -> dict[str, Any]:
    """Return the JSON output for a state."""

    def pod(member: Member) -> dict[str, Any]:
        cause = None if member.pod.node else why_unplaced(state, member.pod)
        return {
            "namespace": member.pod.namespace,
            "name": member.pod.name,
            "workload": member.membership.name if member.membership else None,
            "node": member.pod.node or None,
            "state": _stage(state, member),
            "reason": cause.reason if cause else None,
            "message": cause.message if cause else None,
        }

    nodes = [
        {
            "name": name,
            "allocatable": quantities(state.nodes[name].allocatable),
            "requested": quantities(state.loads.get(name, NO_USAGE).requested),
        }
        for name in sorted(state.nodes)
    ]
    planner = Planner(policy)
    return {
        "seq": state.seq,
        "time": timestamp(state.time),
        "pods": list(map(pod, _members(state))),
        "nodes": nodes,
        "queues": _queues(state, planner),
        "holds": list(_holds(state, planner)),
    }


def _queues(state: ClusterState, planner: Planner) -> tuple[QueueResult, ...]:
    used = {member.membership.queue for member in state.members.values() if member.membership}
    return queue_results(planner.view(state), used)


def _holds(state: ClusterState, planner: Planner) -> Iterator[dict[str, Any]]:
    for hold in planner.view(state).holds():
        start = planner.expected_start(state, hold)
        yield {
            "workload": hold.workload,
            "purpose": hold.purpose.value,
            "nodes": sorted(hold.nodes),
            "expectedStart": None if start is None else timestamp(start, "seconds"),
        }


def _members(state: ClusterState) -> list[Member]:
    real = (member for member in state.members.values() if not member.pod.expected)
    return sorted(real, key=lambda member: (member.pod.namespace, member.pod.name))


def _stage(state: ClusterState, member: Member) -> str:
    pod = member.pod
    if pod.finished:
        return "Succeeded" if pod.succeeded else "Failed"
    if pod.terminating:
        return "Terminating"
    if pod.key in state.assumed:
        return "Decided"
    return "Bound" if pod.node else "Waiting"
