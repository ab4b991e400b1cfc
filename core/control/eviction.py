"""Carries out a decision to evict, as far as it still stands."""

import asyncio
import logging
from collections import defaultdict

from msgspec.structs import replace

from moorage.core.control.recorder import Recorder
from moorage.core.events import Evict
from moorage.core.model.pod import Binding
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

    # A victim's bind that has yet to be sent is withdrawn instead, which costs nobody anything.
    while any(victim.pod in recorder.state.assumed and is_victim(victim) for victim in evict.victims):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
    victims = tuple(filter(is_victim, evict.victims))
    groups: dict[str | None, list[Binding]] = defaultdict(list)
    for victim in victims:
        groups[recorder.state.members[victim.pod].workload_key].append(victim)
    if failed := await executor.evict(replace(evict, victims=victims), list(groups.values()), still_wanted):
        log.warning("eviction failed", extra={"workload": evict.workload, "detail": failed.message})
        recorder.record(failed)
