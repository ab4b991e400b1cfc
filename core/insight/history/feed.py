"""The events after a cursor."""

import re
from http import HTTPStatus
from itertools import islice

from moorage.adapters.query_worker.state_history import Archive
from moorage.core.insight.answers import Happening, Happenings
from moorage.core.insight.context import cursor_of
from moorage.core.insight.history.happenings import happenings
from moorage.core.insight.questions import AskEvents, RefusedError
from moorage.core.model.quantity import timestamp
from moorage.core.visibility import Visibility

_MOST_RECORDS = 5000


def events(archive: Archive, asked: AskEvents, visibility: Visibility) -> Happenings:
    state = archive.present.state
    if not asked.after:
        return Happenings(items=[], cursor=cursor_of(state.seq, state.time), more=False)
    if (found := re.fullmatch("([0-9]{1,18})-([0-9]{1,18})", asked.after)) is None:
        raise RefusedError(HTTPStatus.BAD_REQUEST, "after: it must be a cursor that an answer gave")
    seq, cursor, items = int(found[1]), asked.after, list[Happening]()
    if seq and not archive.has(seq, int(found[2]) / 1e6):
        message = (
            f"that cursor is of another log, or older than this one, which goes back to {timestamp(archive.oldest)}"
        )
        raise RefusedError(HTTPStatus.GONE, message)
    for record in islice(archive.records(after=seq), _MOST_RECORDS):
        items += (each for each in happenings(record, visibility) if _concerns(each, asked.namespace))
        seq, cursor = record.seq, cursor_of(record.seq, record.time)
        if len(items) >= asked.limit:
            break
    return Happenings(items=items, cursor=cursor, more=seq < state.seq)


def _concerns(happening: Happening, namespace: str) -> bool:
    return not (namespace and happening.about) or happening.about.namespace in ("", namespace)
