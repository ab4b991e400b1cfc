"""Carries out a decision to evict, as far as it still stands."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from moorage.core.control.recorder import Recorder
from moorage.core.events import Evict
from moorage.core.model.pod import Binding
from moorage.core.model.workload import Standing
from moorage.core.ports import Executor

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


async def carry_out(evict: Evict, recorder: Recorder, executor: Executor) -> None:
    def is_victim(victim: Binding) -> bool:
        return victim.pod in recorder.state.evicting and recorder.state.pods[victim.pod].uid == victim.uid

    def still_wanted() -> bool:
        """The hold goes if its pods do, or find room elsewhere. Other plans may count on these victims too."""
        holds = recorder.state.holds
        if evict.hold is None or holds.get(evict.hold.key) is evict.hold:
            return True
        victims = set(evict.victims)
        return any(not victims.isdisjoint(hold.awaits) for hold in holds.values())

    async def send(groups: list[list[Binding]], wanted: Callable[[], bool]) -> None:
        victims = tuple(victim for group in groups for victim in group)
        if victims and (failed := await executor.evict(replace(evict, victims=victims), groups, wanted)):
            log.warning("eviction failed", extra={"workload": evict.workload, "detail": failed.message})
            recorder.record(failed)

    # A victim's bind that has yet to be sent is withdrawn instead, which costs nobody anything.
    while any(victim.pod in recorder.state.assumed and is_victim(victim) for victim in evict.victims):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
    groups: dict[str, list[Binding]] = defaultdict(list)
    begun: set[str] = set()
    for victim in evict.victims:
        if member := recorder.state.members.get(victim.pod):
            if is_victim(victim):
                groups[member.workload_key or ""].append(victim)
            elif member.standing is Standing.PENDING:
                begun.add(member.workload_key or "")
    # A gang that has lost members that way cannot stay, whatever becomes of the plan.
    await asyncio.gather(
        send([group for key, group in groups.items() if key not in begun], still_wanted),
        *(send([group], lambda: True) for key, group in groups.items() if key in begun),
    )
