"""Chooses which replica answers a question."""

import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from moorage.adapters.http.api import Ask
from moorage.core.insight.questions import AskTotals, AskUsage, Query, RefusedError
from moorage.core.visibility import Visibility

# Returns None if there is no leader to reach.
AskLeader = Callable[[Query, Visibility], Awaitable[bytes | None]]


class ReplicaRouter:
    """Sends a question to the leader, if `ask_leader` is set and reaches one, and otherwise to our own log.

    `has_log` is false for a standby that has copied nothing yet.
    """

    def __init__(self, ask_log: Ask, log_is_failing: Callable[[], bool]) -> None:
        self.ask_leader: AskLeader | None = None
        self.has_log: Callable[[], bool] = lambda: True
        self._ask_log = ask_log
        self._log_is_failing = log_is_failing

    async def ask(self, question: Query, visibility: Visibility) -> bytes:
        relayed = await self.ask_leader(question, visibility) if self.ask_leader else None
        return await self.ask_here(question, visibility) if relayed is None else relayed

    async def ask_here(self, question: Query, visibility: Visibility) -> bytes:
        """Answer from our own log. While that cannot be written it is stale, so it serves only the past."""
        if self._log_is_failing() and not _is_about_the_past(question):
            raise RefusedError(
                HTTPStatus.SERVICE_UNAVAILABLE,
                "Moorage's log cannot be written, so it does not have the present; scheduling goes on",
            )
        if not self.has_log():
            raise RefusedError(
                HTTPStatus.SERVICE_UNAVAILABLE, "this replica reaches no leader, and has no copy of the log; try again"
            )
        return await self._ask_log(question, visibility)


def _is_about_the_past(question: Query) -> bool:
    moment = question.until if isinstance(question, AskUsage | AskTotals) else getattr(question, "at", None)
    # The later pages of a list are of the first one's moment.
    return bool(getattr(question, "continue_", "")) or (moment is not None and moment.timestamp() < time.time())
