"""The writer to the cluster. It never gives up a pod's room without knowing that the pod is unbound."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

import aiohttp
from msgspec.structs import replace

from moorage.adapters.api_paths import kind_path
from moorage.adapters.kubernetes.client import FAILURES, ApiError, Backoff, Client, describe, is_transient
from moorage.adapters.kubernetes.evictor import Evictor
from moorage.adapters.kubernetes.objects import Objects
from moorage.adapters.kubernetes.raw_http import UnreachableError
from moorage.adapters.kubernetes.reporter import Reporter, pod_path
from moorage.adapters.kubernetes.suspended import SuspendedJobs
from moorage.core.decode.decoder import Decoder
from moorage.core.events import BindFailed, BindSucceeded, Evict, EvictFailed, Outcome
from moorage.core.framework.plugin import Patch
from moorage.core.model.admission import Ground
from moorage.core.model.meta import Owner
from moorage.core.model.objects import POD, Kind
from moorage.core.model.pod import Binding, Cause, Pod, persisted_part
from moorage.core.ports import Executor, Prepare, Verb

log = logging.getLogger(__name__)

_CONCURRENT_BINDS = 32
# A webhook that is down answers 500 for good. Its pods must not keep their turns, and their room, from the others.
_MOST_TRIES = 4


class KubernetesExecutor(Executor):
    def __init__(self, client: Client, suspended: SuspendedJobs) -> None:
        self._client = client
        self._suspended = suspended
        self._reporter = Reporter(client)
        self._turns = asyncio.Semaphore(_CONCURRENT_BINDS)
        self._objects = Objects(client)
        self._pods = Decoder(POD)
        self._evictor = Evictor(client, self._reporter)

    def report(self, pod: Pod, cause: Cause, *, nominated: str, announce: bool) -> None:
        self._reporter.waiting(pod, cause, nominated=nominated, announce=announce)

    async def evict(
        self,
        evict: Evict,
        groups: Sequence[Sequence[Binding]],
        still_wanted: Callable[[], bool],
        prepare: Prepare | None = None,
    ) -> EvictFailed | None:
        return await self._evictor.evict(evict, groups, still_wanted, prepare)

    async def patch(self, patch: Patch) -> bool:
        path = kind_path(patch.kind, patch.namespace, name=patch.name)
        try:
            if patch.status:
                # Unlike a merge patch, this drops the keys that the new status lacks.
                parts = {f"/{name}": value for name, value in patch.body.items()} if patch.partial else {"": patch.body}
                steps: list[dict[str, Any]] = [{"op": "test", "path": "/metadata/uid", "value": patch.uid}]
                steps += [{"op": "add", "path": f"/status{part}", "value": value} for part, value in parts.items()]
                await self._client.request(
                    "PATCH", f"{path}/status", body=steps, content_type="application/json-patch+json"
                )
            else:
                body = {**patch.body, "metadata": {**patch.body.get("metadata", {}), "uid": patch.uid}}
                await self._client.request("PATCH", path, body=body, content_type="application/merge-patch+json")
        except FAILURES as failure:
            if isinstance(failure, ApiError) and failure.status == HTTPStatus.NOT_FOUND:
                return True
            log.warning("cannot write", extra={"path": path, "error": describe(failure)})
            return False
        return True

    async def read(self, kind: Kind[Any], namespace: str, name: str) -> dict[str, Any] | None:
        return await self._objects.read(kind, namespace, name)

    def recall(self, kind: Kind[Any], namespace: str, name: str) -> dict[str, Any] | None:
        return self._suspended.get(kind, namespace, name)

    async def write(
        self,
        verb: Verb,
        kind: Kind[Any],
        namespace: str,
        name: str,
        body: Mapping[str, Any],
        *,
        status: bool = False,
        dry_run: bool = False,
    ) -> dict[str, Any] | None:
        with self._reporter.giving_way():
            return await self._objects.write(verb, kind, namespace, name, body, status=status, dry_run=dry_run)

    def evicted(self, victim: Binding, ground: Ground, message: str) -> None:
        self._reporter.evicted(victim, ground, message)

    def announce(self, about: Owner, namespace: str, severity: str, reason: str, message: str) -> None:
        self._reporter.announce(about, namespace, severity, reason, message)

    async def run(self) -> None:
        await self._reporter.run()

    async def drained(self) -> None:
        await self._reporter.drained()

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
                async with self._turns:
                    if not still_wanted():
                        # An earlier request may have landed while we waited.
                        return await self._settle(binding) if tries else None
                    tries += 1
                    await self._client.send("POST", f"{pod_path(binding.pod)}/binding", body)
                return BindSucceeded(binding)
            except FAILURES as failure:
                log.debug("bind did not go through", extra={"pod": binding.pod, "error": describe(failure)})
                if outcome := await self._after(failure, binding, tries):
                    return outcome
                await backoff.wait(failure)

    async def _after(self, failure: Exception, binding: Binding, tries: int) -> Outcome | None:
        """Return the outcome of a request that did not succeed, or None to send it again."""
        status = failure.status if isinstance(failure, ApiError) else None
        if status == HTTPStatus.TOO_MANY_REQUESTS or isinstance(
            failure, aiohttp.ClientConnectorError | UnreachableError
        ):
            return None
        if outcome := await self._settle(binding):
            return outcome
        if is_transient(failure) and (status is None or tries < _MOST_TRIES):
            return None
        return BindFailed(binding, f"the API server refused the bind to {binding.node}: {failure}", refused=True)

    async def _settle(self, binding: Binding) -> Outcome | None:
        """Read the pod, for as long as that takes. Return None if it is still there to be bound."""
        backoff = Backoff()
        while True:
            try:
                pod = self._pods.decode_or_salvage(await self._client.request("GET", pod_path(binding.pod))).object
                break
            except FAILURES as failure:
                if isinstance(failure, ApiError) and failure.status == HTTPStatus.NOT_FOUND:
                    return BindFailed(binding, "the pod is gone")
                log.warning(
                    "cannot read a pod to settle its bind", extra={"pod": binding.pod, "error": describe(failure)}
                )
                await backoff.wait(failure)
        assert isinstance(pod, Pod)
        if pod.uid != binding.uid:
            return BindFailed(binding, "the pod was replaced")
        if pod.node:
            return BindSucceeded(replace(binding, node=pod.node))
        return BindFailed(binding, "the pod is being deleted") if pod.terminating else None


def _manifest(binding: Binding, annotations: Mapping[str, str]) -> dict[str, object]:
    namespace, _, name = binding.pod.partition("/")
    written = (
        {"annotations": {**dict(persisted_part(binding.allotment)), **annotations}}
        if binding.allotment or annotations
        else {}
    )
    return {
        "apiVersion": "v1",
        "kind": "Binding",
        # The uid is a precondition, since names get reused.
        "metadata": {"name": name, "namespace": namespace, "uid": binding.uid, **written},
        "target": {"kind": "Node", "name": binding.node},
    }
