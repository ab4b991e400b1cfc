"""Writes each running pod's `StartTerms` into its status, so that they bind even after the log is lost."""

import asyncio
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from moorage.core.control.informer import Informer
from moorage.core.control.reporting import warn_on_pod
from moorage.core.control.state_store import StateStore
from moorage.core.fold.jobs.members import asked_membership
from moorage.core.fold.start_terms import terms_of
from moorage.core.framework.queues import QueueInfo
from moorage.core.framework.view import View
from moorage.core.model.objects import POD
from moorage.core.model.pod import KUBE_SCHEDULER, Pod, occupies_node
from moorage.core.model.quantity import format_seconds
from moorage.core.model.start_terms import MAX_GRACE_SECONDS, StartTerms
from moorage.core.model.workload import DEFAULT_QUEUE, QUEUE_LABEL, Membership
from moorage.core.policy import Policy
from moorage.core.ports import Executor
from moorage.core.state.cluster import ClusterState

_PAUSE_SECONDS = 0.25
# A write that the watch has not shown by then is sent again.
_ECHO_SECONDS = 60.0
_PODS_PER_TURN = 500


class TermsRecorder:
    """Follows the changed pods, records the terms of those that lack them, and warns of edits that have no effect.

    A cluster with no Queues has nothing to escape from but a time limit, so there it writes to no other pod.

    Attributes:
        _sent: By pod, when its terms were last sent.
        _warned: By pod, its uid and what it was last warned of.
    """

    def __init__(
        self, policy: Policy, view: Callable[[], View | None], store: StateStore, informer: Informer, executor: Executor
    ) -> None:
        self._policy = policy
        self._view = view
        self._store = store
        self._informer = informer
        self._executor = executor
        self._leading_since = store.now()
        self._sent: dict[str, float] = {}
        self._warned: dict[str, tuple[str, str]] = {}

    async def run(self) -> None:
        seen, had_queues = ClusterState(), False
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            state, now = self._store.state, self._store.now()
            unconfirmed = [key for key, sent in self._sent.items() if sent + _ECHO_SECONDS < now]
            if self._informer.unsynced or (state is seen and not unconfirmed) or (view := self._view()) is None:
                continue
            has_queues = (default := view.queue(DEFAULT_QUEUE)) is not None and default.among_declared
            changes = state.change_log.since(seen.change_log) if seen.seq and has_queues == had_queues else None
            keys = state.pods.keys() if changes is None else (key for kind, key in changes if kind == POD.id)
            # The change log has a job's pod when its bind is decided, and not again when the watch shows that bind.
            due = {*keys, *seen.assumed, *unconfirmed, *(self._warned if changes is None else ())}
            seen, had_queues = state, has_queues
            await self._check_all(due, has_queues)

    async def _check_all(self, keys: Iterable[str], has_queues: bool) -> None:
        for count, key in enumerate(keys, start=1):
            state = self._store.state
            if (pod := state.pods.get(key)) is None or not occupies_node(pod):
                self._sent.pop(key, None)
                self._warned.pop(key, None)
            elif pod.terms:
                self._sent.pop(key, None)
                self._warn_of_edits(pod, pod.terms, state)
            elif self._sent.get(key, 0.0) + _ECHO_SECONDS < self._store.now():
                terms = state.start_terms.get(key) or await self._terms_for_unbound(pod)
                if terms and (terms.time_limit or (has_queues and terms.queue)):
                    self._sent[key] = self._store.now()
                    self._executor.report_terms(pod, terms)
            if count % _PODS_PER_TURN == 0:
                await asyncio.sleep(0)

    async def _terms_for_unbound(self, pod: Pod) -> StartTerms | None:
        """Give terms to a pod that this log did not bind.

        One that an earlier leader or release may have bound keeps what it asks for now, unless that is a queue of other
        namespaces. One that came with its node, or that kube-scheduler bound, passed none of its queue's rules, and so
        gets no more than those allow.
        """
        member = self._store.state.members[pod.key]
        if member.membership:
            terms = terms_of(member, self._policy)
        elif pod.scheduler == KUBE_SCHEDULER and pod.labels.get(QUEUE_LABEL) and not self._policy.record.shard:
            terms = StartTerms(queue=pod.labels[QUEUE_LABEL], preemptible=False)
        else:
            return None
        while (view := self._view()) is None:  # noqa: ASYNC110 - the planner is catching up
            await asyncio.sleep(_PAUSE_SECONDS)
        queue = view.queue(terms.queue)
        terms = replace(terms, max_grace=(queue and queue.spec.max_grace) or MAX_GRACE_SECONDS)
        intrudes = queue is not None and queue.declared and not _is_open_to(queue, pod.namespace, view)
        if not terms.queue or (member.membership and pod.created < int(self._leading_since) and not intrudes):
            return terms
        if intrudes or not (queue and queue.declared):
            terms, queue = replace(terms, queue=DEFAULT_QUEUE), view.queue(DEFAULT_QUEUE)
        if member.membership is None or queue is None:
            return terms
        limits = (terms.time_limit or queue.spec.default_time_limit, queue.spec.max_time_limit)
        preemptible = terms.preemptible or queue.among_declared
        return replace(terms, preemptible=preemptible, time_limit=min(filter(None, limits), default=None))

    def _warn_of_edits(self, pod: Pod, terms: StartTerms, state: ClusterState) -> None:
        asked = asked_membership(pod, state, self._policy)
        warning = _refused_edit(asked, terms) if asked and pod.key not in state.orphans and not pod.terminating else ""
        if warning and self._warned.get(pod.key) != (pod.uid, warning):
            self._warned[pod.key] = pod.uid, warning
            warn_on_pod(
                self._executor, pod, "TermsUnchanged", f"{warning}, since what it started with binds until it ends"
            )


def _is_open_to(queue: QueueInfo, namespace: str, view: View) -> bool:
    labels = view.namespace_labels(namespace)
    return all(each.spec.takes_work_from(namespace, labels) for each in queue.path)


def _refused_edit(asked: Membership, terms: StartTerms) -> str:
    if terms.queue and not asked.admission and asked.queue != terms.queue:
        return f"it stays in queue {terms.queue}"
    if terms.queue and not asked.admission and asked.preemptible != terms.preemptible:
        return f"it stays {'preemptible' if terms.preemptible else 'non-preemptible'}"
    if terms.time_limit and (asked.time_limit or 0) > terms.time_limit:
        return f"its time limit stays {format_seconds(terms.time_limit)}"
    return ""
