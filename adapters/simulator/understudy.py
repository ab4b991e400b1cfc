"""Plays the operator of a job that has no manifest here, from what the state has of the job."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from msgspec.structs import replace

from moorage.adapters.simulator.cluster import Cluster
from moorage.adapters.simulator.intake import Arrival
from moorage.adapters.simulator.operator import MOST_PODS
from moorage.core.events import Observed
from moorage.core.extensions.jobs import JobKind
from moorage.core.jobs.crew import LIVE, Presence
from moorage.core.jobs.dossier import Dossier
from moorage.core.jobs.edits import Edit
from moorage.core.jobs.undo import digest
from moorage.core.model.job import REQUEUED, Outcome, Role
from moorage.core.model.meta import object_key
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.tenure import Ground


class Understudy:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # By job, how long the pods that are made here run. Without an entry, for ever.
        self.runtimes: dict[str, float] = {}
        # The jobs whose pods are still to be made; and those whose pods were, and that end with them.
        self._due: set[str] = set()
        self._made: set[str] = set()

    def start(self, job: str) -> None:
        """Let it have its pods as soon as it is not suspended."""
        self._due.add(job)

    def edit(self, dossier: Dossier, edit: Edit) -> None:
        match edit.reason:
            case "Started":
                assert dossier.tenure is not None
                self.start(dossier.key)
                self._rewrite(dossier, suspended=False, edited=digest(dossier.tenure.grants), ready=True)
            case "Stopped":
                self._rewrite(dossier, suspended=True, edited="", ready=False)
            case "Suspended":
                self._rewrite(dossier, suspended=True)
            case "Requeued":
                self.start(dossier.key)
                self._rewrite(dossier, suspended=False)
            case Ground.TIME_LIMIT:
                self.end(dossier, "Failed")
            case _:
                self._rewrite(dossier, requeued=edit.message, suspended=True)

    def end(self, dossier: Dossier, outcome: Outcome) -> None:
        if has_object(dossier) and not dossier.charter.job.outcome:
            self._made.discard(dossier.key)
            self._rewrite(dossier, outcome=outcome)

    def attend(self, dossier: Dossier) -> None:
        cluster, job, crew = self._cluster, dossier.charter.job, dossier.crew
        if job.suspended or job.outcome == "Failed":
            for key in sorted(key for key, hand in crew.hands.items() if hand.presence in LIVE):
                cluster.delete(cluster.state.pods[key], Cause("Ended", "its job had no more use for it"))
        elif dossier.key in self._due and not job.outcome:
            self._due.remove(dossier.key)
            self._made.add(dossier.key)
            for role in (role for role in job.roles if not role.after):
                for pod in islice(self._missing(dossier, role), MOST_PODS):
                    cluster.create(Arrival(pod, runtime=self.runtimes.get(dossier.key)))
        elif dossier.key in self._made and crew.count(Presence.SUCCEEDED) and not crew.count(*LIVE):
            self.end(dossier, "Succeeded")

    def _missing(self, dossier: Dossier, role: Role) -> Iterator[Pod]:
        charter, grant, cluster = dossier.charter, dossier.treatment.grants.get(role.name), self._cluster
        kind, source = charter.kind, charter.source
        label = {kind.label: source.name} if kind.label and not kind.name_of else {}
        pod = replace(
            charter.terms.as_created(role.name, role.template),
            labels={**role.template.labels, **label, **role.labels},
            owners=source.owners,
            priority=charter.terms.implied_priority,
        )
        pod = cluster.ours(grant.confine(pod)) if grant else pod
        names = (f"{source.name}-{role.name}-{index}" for index in count())
        free = (name for name in names if not cluster.is_taken(object_key(source.namespace, name)))
        for _ in range(min(role.left, grant.count if grant else role.left) - dossier.crew.count(*LIVE, role=role.name)):
            yield replace(pod, name=(name := next(free)), uid=f"Pod/{source.namespace}/{name}")

    def _rewrite(self, dossier: Dossier, requeued: str = "", **fields: Any) -> None:
        source = dossier.charter.source
        stored = self._cluster.state.objects(source.kind)[source.key]
        annotations = {key: value for key, value in stored.annotations.items() if key != REQUEUED}
        changed = replace(
            stored,
            labels={**stored.labels, **dossier.charter.terms.hand_over},
            annotations=annotations | ({REQUEUED: requeued} if requeued else {}),
            job=replace(stored.job, **fields),
        )
        self._cluster.record(Observed(changed))


def has_object(dossier: Dossier) -> bool:
    """Say whether it is a job with an object all of its own, which an operator makes its pods from."""
    return isinstance(dossier.charter.kind, JobKind) and not dossier.charter.id.part and bool(dossier.charter.job.roles)
