"""The `Executor` port on a real API server. Binds are here, and the rest is in the modules that it puts together."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from http import HTTPStatus
from typing import Any

import aiohttp
from msgspec.structs import replace

from moorage.adapters.kubernetes.client import FAILURES, Backoff, Client, describe, is_transient
from moorage.adapters.kubernetes.evictor import Evictor
from moorage.adapters.kubernetes.objects import ObjectClient, status_of
from moorage.adapters.kubernetes.raw_http import UnreachableError
from moorage.adapters.kubernetes.reporter import Reporter, pod_path
from moorage.adapters.kubernetes.suspended import SuspendedJobs
from moorage.core.decode.decoder import Decoder
from moorage.core.events import BindFailed, BindSucceeded, Outcome
from moorage.core.model.objects import POD
from moorage.core.model.pod import Binding, Pod, persisted_part
from moorage.core.ports import ObjectWrite

log = logging.getLogger(__name__)

_CONCURRENT_BINDS = 32
# A webhook that is down answers 500 for good. Its pods must not keep their slots, or their capacity, from others.
_MOST_TRIES = 4


class KubernetesExecutor:
    """The `Executor`. A bind is reported as failed only once the pod is known to be unbound.

    A failure frees the pod's capacity for others, and a request whose answer was lost may still have landed.
    """

    def __init__(self, client: Client, suspended: SuspendedJobs) -> None:
        self._client = client
        self._slots = asyncio.Semaphore(_CONCURRENT_BINDS)
        self._pods = Decoder(POD)
        self._objects = ObjectClient(client)
        self._reporter = reporter = Reporter(client)
        # The methods of the port that its parts implement.
        self.read, self.cached = self._objects.read, suspended.get
        self.evict = Evictor(client, reporter).evict
        self.report_waiting, self.report_evicted = reporter.report_waiting, reporter.report_evicted
        self.report_terms = reporter.report_terms
        self.post_event, self.run, self.drained = reporter.post_event, reporter.run, reporter.drained

    async def write(self, write: ObjectWrite) -> dict[str, Any] | None:
        with nullcontext() if write.background else self._reporter.giving_way():
            return await self._objects.write(write)

    async def bind(
        self, binding: Binding, still_wanted: Callable[[], bool], annotations: Mapping[str, str]
    ) -> Outcome | None:
        await self._reporter.caught_up()
        with self._reporter.giving_way():
            await self._reporter.retract(binding.uid)
            outcome = await self._bind(binding, still_wanted, annotations)
        if outcome == BindSucceeded(binding):
            self._reporter.scheduled(binding)
        return outcome

    async def _bind(
        self, binding: Binding, still_wanted: Callable[[], bool], annotations: Mapping[str, str]
    ) -> Outcome | None:
        backoff, tries, body = Backoff(), 0, _manifest(binding, annotations)
        while True:
            try:
                async with self._slots:
                    if not still_wanted():
                        # An earlier request may have landed while we waited.
                        return await self._read_outcome(binding) if tries else None
                    tries += 1
                    await self._client.send("POST", f"{pod_path(binding.pod)}/binding", body)
                return BindSucceeded(binding)
            except FAILURES as failure:
                log.debug("bind did not go through", extra={"pod": binding.pod, "error": describe(failure)})
                if outcome := await self._outcome_of_failure(failure, binding, tries):
                    return outcome
                await backoff.wait(failure)

    async def _outcome_of_failure(self, failure: Exception, binding: Binding, tries: int) -> Outcome | None:
        """Return the outcome of a request that did not succeed, or None to send it again."""
        status = status_of(failure)
        never_sent = isinstance(failure, aiohttp.ClientConnectorError | UnreachableError)
        if never_sent or status == HTTPStatus.TOO_MANY_REQUESTS:
            return None
        if outcome := await self._read_outcome(binding):
            return outcome
        if is_transient(failure) and (status is None or tries < _MOST_TRIES):
            return None
        return BindFailed(binding, f"the API server refused the bind to {binding.node}: {failure}", refused=True)

    async def _read_outcome(self, binding: Binding) -> Outcome | None:
        """Read the pod, however long that takes, to learn what became of a bind. None means it is still unbound."""
        backoff = Backoff()
        while True:
            try:
                pod = self._pods.decode_or_salvage(await self._client.request("GET", pod_path(binding.pod))).object
                break
            except FAILURES as failure:
                if status_of(failure) == HTTPStatus.NOT_FOUND:
                    return BindFailed(binding, "the pod is gone")
                facts = {"pod": binding.pod, "error": describe(failure)}
                log.warning("cannot read a pod to settle its bind", extra=facts)
                await backoff.wait(failure)
        assert isinstance(pod, Pod)
        if pod.uid != binding.uid:
            return BindFailed(binding, "the pod was replaced")
        if pod.node:
            return BindSucceeded(replace(binding, node=pod.node))
        return BindFailed(binding, "the pod is being deleted") if pod.terminating else None


def _manifest(binding: Binding, annotations: Mapping[str, str]) -> dict[str, object]:
    """Return the Binding to post. Its uid is a precondition, since names get reused."""
    namespace, _, name = binding.pod.partition("/")
    metadata: dict[str, object] = {"name": name, "namespace": namespace, "uid": binding.uid}
    if binding.allotment or annotations:
        metadata["annotations"] = {**dict(persisted_part(binding.allotment)), **annotations}
    target = {"kind": "Node", "name": binding.node}
    return {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": target}
