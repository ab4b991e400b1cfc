"""Writes pod conditions and Events in the background, at a lower priority than binds."""

import asyncio
import logging
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any, NamedTuple

from moorage.adapters.kubernetes.client import FAILURES, Backoff, Client, describe, is_transient
from moorage.adapters.kubernetes.objects import status_of
from moorage.core.model.admission import Ground
from moorage.core.model.meta import Owner
from moorage.core.model.pod import Binding, Cause, Pod
from moorage.core.model.start_terms import CONDITION, StartTerms

log = logging.getLogger(__name__)

_WORKERS = 16
# While binds are under way one worker trickles on, unless this much is unsent. Then all do, and binds wait for them.
_MOST_UNSENT = 20_000
# But not once no Event has gone out for so long. At twice that backlog, the oldest are then dropped.
_STUCK_SECONDS = 5.0
_POLL_SECONDS = 0.05
# With the server answering, so many failures mean that this write will never go through.
_MOST_TRIES = 8
_GONE_OR_DONE = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


class _StatusPatch(NamedTuple):
    """A patch of a pod's status, and the message of the FailedScheduling Event that is to follow it, if any."""

    pod: str
    uid: str
    status: dict[str, Any]
    warning: str | None = None


class _Event(NamedTuple):
    """A Kubernetes Event that is yet to be sent. `key` is the namespace/name of the object that it is about."""

    key: str
    uid: str
    type: str
    reason: str
    message: str
    time_ns: int
    api_version: str = "v1"
    kind: str = "Pod"


def pod_path(key: str) -> str:
    namespace, _, name = key.partition("/")
    return f"/api/v1/namespaces/{namespace}/pods/{name}"


class Reporter:
    """A queue of conditions, by pod uid, and a queue of Events, with the workers that send them.

    A pod's newer condition replaces one that is still unsent.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._reports: OrderedDict[str, _StatusPatch] = OrderedDict()
        self._being_sent: dict[str, asyncio.Event] = {}
        self._retracted: set[str] = set()
        self._events: deque[_Event] = deque(maxlen=2 * _MOST_UNSENT)
        self._last_sent = time.monotonic()
        self._urgent_writes = 0
        self._workers = 0
        self._changed = asyncio.Event()
        self._idle = asyncio.Event()
        self._idle.set()

    def report_waiting(self, pod: Pod, cause: Cause, *, nominated: str, with_event: bool) -> None:
        condition = {"type": "PodScheduled", "status": "False", "reason": cause.reason, "message": cause.message}
        if pod.reported is None:
            condition["lastTransitionTime"] = _timestamp(time.time_ns())
        with_event |= pod.uid in self._reports and self._reports[pod.uid].warning is not None
        status = {"conditions": [condition], "nominatedNodeName": nominated or None}
        self._reports[pod.uid] = _StatusPatch(pod.key, pod.uid, status, cause.message if with_event else None)
        self._more_to_send()

    def report_evicted(self, victim: Binding, ground: Ground, message: str) -> None:
        if ground is not Ground.TIME_LIMIT:
            # The eviction has set this condition already, but says nothing of who wanted it or why.
            reason = "PreemptionByScheduler" if ground is Ground.PREEMPTED else ground.value
            text = f"moorage: {message}"
            condition = {"type": "DisruptionTarget", "status": "True", "reason": reason, "message": text}
            self._reports[victim.uid] = _StatusPatch(victim.pod, victim.uid, {"conditions": [condition]})
        kind = "Warning" if ground is Ground.TIME_LIMIT else "Normal"
        self._events.append(_Event(victim.pod, victim.uid, kind, ground.value, message, time.time_ns()))
        self._more_to_send()

    def report_terms(self, pod: Pod, terms: StartTerms) -> None:
        # One that is being evicted needs none.
        condition = {"type": CONDITION, "status": "True", "reason": "Started", "message": terms.message}
        self._reports.setdefault(pod.uid, _StatusPatch(pod.key, pod.uid, {"conditions": [condition]}))
        self._more_to_send()

    def scheduled(self, binding: Binding) -> None:
        message = f"Successfully assigned {binding.pod} to {binding.node}"
        self._events.append(_Event(binding.pod, binding.uid, "Normal", "Scheduled", message, time.time_ns()))
        self._more_to_send()

    def post_event(self, about: Owner, namespace: str, severity: str, reason: str, message: str) -> None:
        key, now = f"{namespace}/{about.name}", time.time_ns()
        self._events.append(_Event(key, about.uid, severity, reason, message, now, about.api_version, about.kind))
        self._more_to_send()

    async def caught_up(self) -> None:
        """Wait while the Events are far behind. Binds that never pause would otherwise outrun them without end."""
        while len(self._events) > _MOST_UNSENT and time.monotonic() < self._last_sent + _STUCK_SECONDS:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    async def retract(self, uid: str) -> None:
        """Make sure that no `PodScheduled=False` lands on the pod from now on: it would overwrite the bind's True."""
        self._reports.pop(uid, None)
        if patched := self._being_sent.get(uid):
            self._retracted.add(uid)
            await patched.wait()

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """Slow down to one worker meanwhile, to leave the API server to a bind or another urgent write."""
        self._urgent_writes += 1
        try:
            yield
        finally:
            self._urgent_writes -= 1
            if not self._urgent_writes:
                self._changed.set()

    async def drained(self) -> None:
        await self._idle.wait()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as workers:
            while True:
                await self._changed.wait()
                self._changed.clear()
                for _ in range(min(self._unsent, self._max_workers - self._workers)):
                    self._workers += 1
                    workers.create_task(self._work())
                if not (self._unsent or self._workers):
                    self._idle.set()

    @property
    def _unsent(self) -> int:
        return len(self._reports) + len(self._events)

    @property
    def _max_workers(self) -> int:
        return 1 if self._urgent_writes and self._unsent < _MOST_UNSENT else _WORKERS

    def _more_to_send(self) -> None:
        self._idle.clear()
        if self._workers < self._max_workers:
            self._changed.set()

    async def _work(self) -> None:
        while self._workers <= self._max_workers:
            # Conditions go first: autoscalers act on them. Two for one pod must not overtake each other.
            if uid := next((uid for uid in self._reports if uid not in self._being_sent), None):
                await self._send_condition(self._reports.pop(uid))
            elif self._events:
                await self._send_event(self._events.popleft())
            else:
                break
        self._workers -= 1
        if not self._workers:
            self._changed.set()

    async def _send_condition(self, report: _StatusPatch) -> None:
        pod, uid, status, warning = report
        # The uid cannot change, which makes it a precondition. A plain merge patch would replace all conditions.
        patch = {"metadata": {"uid": uid}, "status": status}
        self._being_sent[uid] = asyncio.Event()
        try:
            path = f"{pod_path(pod)}/status"
            written = await self._send("PATCH", path, patch, "application/strategic-merge-patch+json", unless=uid)
        finally:
            self._retracted.discard(uid)
            self._being_sent.pop(uid).set()
        if written and warning is not None:
            self._events.append(_Event(pod, uid, "Warning", "FailedScheduling", warning, time.time_ns()))

    async def _send_event(self, event: _Event) -> None:
        about, _, name = event.key.partition("/")
        # The Events of a cluster-scoped object must be in "default".
        namespace = about or "default"
        manifest = {
            # The name is fixed before the first try, so a retry cannot make a second Event.
            "metadata": {"name": f"{name[:200].rstrip('.-')}.{event.time_ns:x}", "namespace": namespace},
            "involvedObject": {
                "apiVersion": event.api_version,
                "kind": event.kind,
                "namespace": about,
                "name": name,
                "uid": event.uid,
            },
            "type": event.type,
            "reason": event.reason,
            "message": event.message,
            "source": {"component": "moorage"},
            "reportingComponent": "moorage",
            "firstTimestamp": _timestamp(event.time_ns),
            "lastTimestamp": _timestamp(event.time_ns),
            "count": 1,
        }
        if await self._send("POST", f"/api/v1/namespaces/{namespace}/events", manifest, "application/json"):
            self._last_sent = time.monotonic()

    async def _send(self, method: str, path: str, body: Any, content_type: str, unless: str | None = None) -> bool:
        """Retry until it is written or hopeless, or the pod with the uid `unless` is to be bound."""
        backoff, refusals = Backoff(longest=5.0), 0
        while unless not in self._retracted:
            try:
                await self._client.send(method, path, body, content_type)
            except FAILURES as failure:
                status = status_of(failure)
                refusals += status not in (None, HTTPStatus.TOO_MANY_REQUESTS)
                if not is_transient(failure) or refusals >= _MOST_TRIES:
                    level = logging.DEBUG if status in _GONE_OR_DONE else logging.WARNING
                    log.log(level, "cannot write", extra={"path": path, "error": describe(failure)})
                    break
                await backoff.wait(failure)
            else:
                return True
        return False


def _timestamp(time_ns: int) -> str:
    return datetime.fromtimestamp(time_ns // 10**9, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
