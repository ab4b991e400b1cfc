"""What users take for one workload, as the state shows it: a job, or else a gang or a lone pod."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from moorage.core.extensions.jobs import Phase
from moorage.core.jobs.crew import Presence
from moorage.core.jobs.dossier import Dossier
from moorage.core.model.meta import Meta
from moorage.core.model.objects import POD
from moorage.core.model.roster import Roster
from moorage.core.model.workload import Member, Standing
from moorage.core.state import ClusterState

DELETED, FAILED, SUCCEEDED = "Deleted", "Failed", "Succeeded"


def subject_key(member: Member | None) -> str | None:
    return member.job or member.workload_key if member and member.membership else None


class Subject(NamedTuple):
    key: str
    dossier: Dossier | None
    roster: Roster | None
    state: ClusterState

    @classmethod
    def of(cls, key: str, state: ClusterState) -> "Subject":
        return cls(key, state.jobs.get(key), state.workloads.get(key), state)

    @property
    def exists(self) -> bool:
        return self.dossier is not None or self.roster is not None

    @property
    def created(self) -> float:
        if self.dossier:
            return self.dossier.charter.source.created
        assert self.roster is not None
        return self.roster.eldest[0]

    @property
    def uid(self) -> str:
        """A gang of bare pods has none, and goes by its name and the creation of its eldest."""
        if self.dossier:
            return self.dossier.charter.source.uid
        first = next(self._members())
        return first.pod.uid if first.membership and first.membership.kind == "pod" else ""

    @property
    def queue(self) -> str:
        if self.dossier and self.dossier.charter.terms.queue:
            return self.dossier.charter.terms.queue
        return min(traits.membership.queue for traits in self.roster.groups) if self.roster else ""

    @property
    def annotations(self) -> Mapping[str, str]:
        """Those with its `traceparent`: the job's own, a template's or the eldest pod's."""
        objects: list[Meta] = []
        if self.dossier:
            objects = [self.dossier.charter.source, *(role.template for role in self.dossier.charter.job.roles)]
        # An admitted job is traced from before it has pods.
        if not (self.dossier and self.dossier.charter.terms.queue):
            pods = (member.pod for member in self._members() if "traceparent" in member.pod.annotations)
            objects += sorted(pods, key=lambda pod: (pod.created, pod.name))
        return next((each.annotations for each in objects if "traceparent" in each.annotations), {})

    @property
    def has_nodes(self) -> bool:
        if self.dossier:
            return self.dossier.crew.count(Presence.PLACED, Presence.LEAVING) > 0
        return bool(self.roster and self.roster.allocated)

    @property
    def under_way(self) -> bool:
        return self.has_nodes or bool(self.dossier and self.dossier.phase is Phase.ADMITTED)

    @property
    def untouched(self) -> bool:
        """Whether it shows no sign that any leader has dealt with it."""
        if self.under_way or (self.dossier and self.dossier.tenure):
            return False
        pods = filter(None, (self.state.pods.get(member.pod.key) for member in self._members()))
        return not any(pod.node or (pod.reported and not pod.gates) for pod in pods)

    @property
    def running_since(self) -> float | None:
        pods = (self.state.pods.get(member.pod.key) for member in self._members()) if self.has_nodes else ()
        return min((pod.started for pod in pods if pod and pod.started), default=None)

    @property
    def queued_since(self) -> float | None:
        if self.under_way:
            return None
        tenure = self.dossier and self.dossier.tenure
        return tenure.stop.time if tenure and tenure.stop else self.created

    @property
    def outcome(self) -> str:
        """It is empty until the end."""
        if not self.exists:
            return DELETED
        if self.dossier:
            charter = self.dossier.charter
            if charter.job.outcome or charter.source.owners[0].kind != POD.name or self.roster is None:
                return charter.job.outcome
        assert self.roster is not None
        if self.roster.allocated or not all(member.pod.finished for member in self._members()):
            return ""
        return FAILED if any(self.roster.having(Standing.OUT)) else SUCCEEDED

    def _members(self) -> Iterator[Member]:
        """Those that have succeeded come last, so that a search for an unfinished one is short."""
        groups = self.roster.groups.items() if self.roster else ()
        for _, group in sorted(groups, key=lambda item: item[0].standing is Standing.STARTED):
            yield from group.values()
