"""Sends the notices on work that cannot be read as a job, each as a Warning Event and a line of the log."""

import logging
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

from moorage.core.control.recorder import Recorder
from moorage.core.framework.jobs import Lookup
from moorage.core.model.objects import POD, Kind
from moorage.core.model.pod import Pod
from moorage.core.notices import Notice, notice_on_crd, notice_on_pod
from moorage.core.policy import Policy
from moorage.core.ports import Executor

log = logging.getLogger(__name__)

_MOST_REMEMBERED = 10_000


class Notifier:
    """Each owner gets one Event, and the log gets one line for each kind of owner."""

    def __init__(self, policy: Policy, recorder: Recorder, executor: Executor | None) -> None:
        self._policy = policy
        self._recorder = recorder
        self._executor = executor
        self._sent: OrderedDict[Hashable, None] = OrderedDict()

    def see(self, pod: Pod) -> None:
        if pod.node or not (pod.owners or pod.scheduling_group):
            return
        if notice := notice_on_pod(pod, self._policy, Lookup(self._recorder.state.objects)):
            # Pods with no owner share the Event of the first of their group.
            self._send(notice, pod.namespace, pod.scheduling_group if notice.about.kind == POD.name else notice.about)

    def unreadable(self, kind: Kind[Any], served: Sequence[str]) -> None:
        notice = notice_on_crd(kind, served, self._policy)
        self._send(notice, "", notice.message, topic=kind.id)

    def _send(self, notice: Notice, namespace: str, subject: Hashable, topic: str = "") -> None:
        about, reason, message = notice
        if self._is_new((reason, topic or about.kind_id)):
            key = f"{namespace}/{about.name}".lstrip("/")
            log.warning("a kind or version is not read", extra={"kind": about.kind_id, "key": key, "detail": message})
        if self._executor and self._is_new((reason, namespace, subject)):
            self._executor.announce(about, namespace, "Warning", reason, message)

    def _is_new(self, key: Hashable) -> bool:
        new = key not in self._sent
        self._sent[key] = None
        self._sent.move_to_end(key)
        if len(self._sent) > _MOST_REMEMBERED:
            self._sent.popitem(last=False)
        return new
