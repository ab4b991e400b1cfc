"""Writes each running pod's `StartTerms` into its status, so that they bind even after the log is lost."""

import asyncio
import math
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from moorage.core.control.informer import Informer
from moorage.core.control.reporting import warn_on_pod
from moorage.core.control.state_store import StateStore
from moorage.core.fold.devices.claims import named_claims
from moorage.core.fold.devices.needs import claims_to_record
from moorage.core.fold.jobs.members import asked_membership
from moorage.core.fold.start_terms import terms_of
from moorage.core.framework.queues import QueueInfo
from moorage.core.framework.view import View
from moorage.core.model.devices import PodClaim
from moorage.core.model.objects import POD
from moorage.core.model.pod import KUBE_SCHEDULER, Pod, occupies_node
from moorage.core.model.quantity import format_seconds
from moorage.core.model.start_terms import MAX_GRACE_SECONDS, StartTerms
from moorage.core.model.workload import DEFAULT_QUEUE, DEFAULT_QUEUE_LABEL, QUEUE_LABEL, Membership
from moorage.core.policy import Policy
from moorage.core.ports import Executor
from moorage.core.sharding import is_of_another_shard
from moorage.core.state.cluster import ClusterState

_PAUSE_SECONDS = 0.25
# A write that the watch has not shown by then is sent again.
_ECHO_SECONDS = 60.0
_PODS_PER_TURN = 500


class TermsRecorder:
    """Follows the changed pods, records the terms of those that lack them, and warns of edits that have no effect.

    In a cluster with no Queues it writes only to pods with a time limit or with claims.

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
            shown = () if seen.assumed is state.assumed else set(seen.assumed).difference(state.assumed)
            due = {*keys, *shown, *unconfirmed, *(self._warned if changes is None else ())}
            seen, had_queues = state, has_queues
            await self._check_all(due, has_queues)

    async def _check_all(self, keys: Iterable[str], has_queues: bool) -> None:
        for count, key in enumerate(keys, start=1):
            state = self._store.state
            if (pod := state.pods.get(key)) is None or not occupies_node(pod):
                self._sent.pop(key, None)
                self._warned.pop(key, None)
            elif pod.terms and not self._lacks_claims(pod.terms, key):
                self._sent.pop(key, None)
                self._warn_of_edits(pod, pod.terms, state)
            elif self._sent.get(key, 0.0) + _ECHO_SECONDS < self._store.now():
                claims = self._claims_of(key)
                terms = state.start_terms.get(key) or await self._terms_for_unbound(pod) or StartTerms()
                if claims or terms.time_limit or (has_queues and terms.queue):
                    self._sent[key] = self._store.now()
                    self._executor.report_terms(pod, replace(terms, claims=claims))
            if count % _PODS_PER_TURN == 0:
                await asyncio.sleep(0)

    def _claims_of(self, key: str) -> tuple[PodClaim, ...]:
        """Return the pod's claims once they are all seen to be allocated, if it is on one of our nodes."""
        pod = self._store.state.members[key].pod
        if not (pod.devices and all(each.allocation for each in pod.devices.claims) and self._is_here(pod)):
            return ()
        return claims_to_record(pod)

    def _lacks_claims(self, terms: StartTerms, key: str) -> bool:
        return not terms.claims and bool(self._claims_of(key))

    def _is_here(self, pod: Pod) -> bool:
        node = self._store.state.nodes.get(pod.node)
        return bool(node and self._policy.node_selector.matches(node.labels)) and not is_of_another_shard(pod)

    def _terms_of_joined_claim(self, pod: Pod) -> StartTerms | None:
        """Return the terms of a claim that we allocated in one of our queues, and that this pod has come to share."""
        state = self._store.state
        claims = filter(None, map(state.devices.claims.get, sorted(named_claims(pod)))) if self._is_here(pod) else ()
        joined = (each.terms for each in claims if each.terms and each.terms.queue)
        # The strictest, or a claim within a guarantee would protect a borrowed one.
        return min(joined, key=lambda terms: (not terms.preemptible, terms.time_limit or math.inf), default=None)

    def _queue_of_foreign(self, pod: Pod, view: View) -> str:
        """Name the queue that a pod of kube-scheduler's counts in: its label's, or else its namespace's default."""
        if pod.scheduler != KUBE_SCHEDULER or self._policy.record.shard:
            return ""
        default = view.queue(view.namespace_labels(pod.namespace).get(DEFAULT_QUEUE_LABEL, ""))
        return pod.labels.get(QUEUE_LABEL) or (default.spec.name if default and default.declared else "")

    async def _terms_for_unbound(self, pod: Pod) -> StartTerms | None:
        """Give terms to a pod that this log did not bind.

        One that an earlier leader or release may have bound keeps what it asks for now, unless that is a queue of other
        namespaces. One that came with its node, or that kube-scheduler bound, passed none of its queue's rules, and so
        gets no more than those allow. Another scheduler's pod keeps the devices of a claim that it shares, and so gets
        the terms on which those were given out.
        """
        member = self._store.state.members[pod.key]
        while (view := self._view()) is None:  # noqa: ASYNC110 - the planner is catching up
            await asyncio.sleep(_PAUSE_SECONDS)
        if member.membership:
            terms = terms_of(member, self._policy)
        elif joined := self._terms_of_joined_claim(pod):
            return joined
        elif name := self._queue_of_foreign(pod, view):
            terms = StartTerms(queue=name, preemptible=False)
        else:
            return None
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
