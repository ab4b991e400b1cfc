"""Evicts a plan's victims through the Eviction API, so that the API server has the last word on disruption budgets."""

import asyncio
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any

from moorage.adapters.kubernetes.client import FAILURES, ApiError, Backoff, Client, is_transient
from moorage.adapters.kubernetes.objects import status_of
from moorage.adapters.kubernetes.reporter import Reporter, pod_path
from moorage.core.decode.decoder import Decoder
from moorage.core.events import Evict, EvictFailed
from moorage.core.model.admission import Ground
from moorage.core.model.objects import POD
from moorage.core.model.pod import Binding
from moorage.core.ports import BeforeEviction, WriteError
from moorage.core.visibility import as_seen_in

_CONCURRENT_EVICTIONS = 16
_MOST_TRIES = 4


class Evictor:
    """The `evict` of the `Executor` port."""

    def __init__(self, client: Client, reporter: Reporter) -> None:
        self._client = client
        self._reporter = reporter
        self._slots = asyncio.Semaphore(_CONCURRENT_EVICTIONS)
        self._pods = Decoder(POD)

    async def evict(
        self,
        evict: Evict,
        groups: Sequence[Sequence[Binding]],
        still_wanted: Callable[[], bool],
        before: BeforeEviction | None = None,
    ) -> EvictFailed | None:
        """Evict the victims, group by group.

        The API cannot evict several pods at once, so each is first tried as a dry run: one refusal then costs no pod.
        """
        refusals: dict[str, str] = {}
        gone: set[Binding] = set()
        group_slots = asyncio.Semaphore(_CONCURRENT_EVICTIONS)

        async def send(victim: Binding, *, dry_run: bool = False, wanted: Callable[[], bool] = lambda: True) -> None:
            try:
                went = await self._send(victim, evict, wanted, None if dry_run else before, dry_run=dry_run)
                if went and not dry_run:
                    gone.add(victim)
                    shown = as_seen_in(victim.pod.partition("/")[0], evict.cause)
                    self._reporter.report_evicted(victim, evict.ground, shown.message)
            except (ApiError, WriteError) as refusal:
                refusals[victim.pod] = str(refusal)

        async def send_group(group: Sequence[Binding]) -> None:
            """Evict one workload's pods. Once its first has gone, the rest must follow, and its last goes last."""
            async with group_slots:
                await send(group[0], wanted=lambda: not refusals and still_wanted())
                if group[0] in gone:
                    await asyncio.gather(*map(send, group[1:-1]))
                    await asyncio.gather(*map(send, group[1:][-1:]))

        if (len(evict.victims) > 1 or before) and evict.ground is not Ground.TIME_LIMIT:
            await asyncio.gather(*(send(victim, dry_run=True) for victim in evict.victims))
        await asyncio.gather(*map(send_group, groups))
        if len(gone) == len(evict.victims):
            return None
        message = f"{min(refusals)}: {refusals[min(refusals)]}" if refusals else "its room was no longer needed"
        staying = tuple(victim for victim in evict.victims if victim not in gone)
        # Any one member's time limit would end the whole gang again at once.
        refused = [victim.pod for victim in staying] if evict.ground is Ground.TIME_LIMIT else sorted(refusals)
        return EvictFailed(staying, tuple(refused), message)

    async def _send(
        self,
        victim: Binding,
        evict: Evict,
        wanted: Callable[[], bool],
        before: BeforeEviction | None,
        *,
        dry_run: bool,
    ) -> bool:
        """Say whether the pod is gone or going, or raise the refusal."""
        backoff, tries, sent = Backoff(longest=5.0), 0, False
        # No budget lengthens a limit. Nor is that a disruption, which a Job might be told to retry for ever.
        deletes, grace = evict.ground is Ground.TIME_LIMIT, evict.graces.get(victim.pod)
        while wanted():
            sent = True
            try:
                async with self._slots:
                    method, path, body = _request(
                        victim, await before(victim) if before else "", grace, deletes=deletes
                    )
                    await self._client.request(method, path, body=body, params={"dryRun": "All"} if dry_run else None)
                return True
            except ApiError as failure:
                conflict = failure.status == HTTPStatus.CONFLICT
                if failure.status == HTTPStatus.NOT_FOUND or (conflict and await self._has_left(victim)):
                    return True
                if evict.past_budgets and not deletes and _is_about_budgets(failure):
                    deletes = True
                    continue
                if failure.status == HTTPStatus.TOO_MANY_REQUESTS:
                    # A budget refuses with the status that also means "slow down".
                    if _is_about_budgets(failure):
                        raise
                elif not (conflict or is_transient(failure)) or (tries := tries + 1) >= _MOST_TRIES:
                    raise
                await backoff.wait(failure)
            except FAILURES:
                await backoff.wait()
        # A request whose answer was lost may have landed, and then the rest of its gang must follow.
        return sent and await self._has_left(victim)

    async def _has_left(self, victim: Binding) -> bool:
        try:
            pod = self._pods.decode_or_salvage(await self._client.request("GET", pod_path(victim.pod))).object
        except FAILURES as failure:
            return status_of(failure) == HTTPStatus.NOT_FOUND
        return pod.uid != victim.uid or pod.terminating


def _is_about_budgets(failure: ApiError) -> bool:
    """Say whether a budget refused, or the pod has two."""
    return "disruptionbudget" in str(failure).lower().replace(" ", "")


def _request(victim: Binding, version: str, grace: int | None, *, deletes: bool) -> tuple[str, str, dict[str, Any]]:
    """Return the method, path and body that remove a pod, if it still has its uid and this resource version."""
    options: dict[str, Any] = {"preconditions": {"uid": victim.uid} | ({"resourceVersion": version} if version else {})}
    options |= {"gracePeriodSeconds": grace} if grace else {}
    if deletes:
        return "DELETE", pod_path(victim.pod), {"apiVersion": "v1", "kind": "DeleteOptions", **options}
    namespace, _, name = victim.pod.partition("/")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name, "namespace": namespace}}
    return "POST", f"{pod_path(victim.pod)}/eviction", {**eviction, "deleteOptions": options}
