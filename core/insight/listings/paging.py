"""Pages of a list. The token names the moment and the offset, so that the list stands still while it is read."""

import re
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import NamedTuple, TypeVar

from moorage.core.insight.answers import Page
from moorage.core.insight.context import QueryContext, cursor_of
from moorage.core.insight.questions import Paged, RefusedError

T = TypeVar("T")
Row = TypeVar("Row")

_NUMBER = "([0-9]{1,18})"


class Bookmark(NamedTuple):
    seq: int
    # Of that record, and of the question.
    time: float
    now: float
    offset: int

    @classmethod
    def of(cls, token: str) -> "Bookmark":
        if (found := re.fullmatch("-".join([_NUMBER] * 4), token)) is None:
            raise RefusedError(HTTPStatus.BAD_REQUEST, "continue: it must be as the page before gave it")
        return cls(int(found[1]), int(found[2]) / 1e6, int(found[3]) / 1e6, int(found[4]))


def page_of(
    items: Sequence[T], row: Callable[[T], Row], asked: Paged, context: QueryContext, hidden: int = 0
) -> Page[Row]:
    first = Bookmark.of(asked.continue_).offset if asked.continue_ else 0
    end, state = first + asked.limit, context.state
    token = f"{cursor_of(state.seq, state.time)}-{round(context.now * 1e6)}-{end}" if end < len(items) else ""
    rows = list(map(row, items[first:end]))
    return Page(as_of=context.moment, items=rows, total=len(items), hidden=hidden, continue_=token)
