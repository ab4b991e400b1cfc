"""GPU-hours and waits over a period of the log."""

from http import HTTPStatus

from moorage.adapters.insight.answers import Usage
from moorage.adapters.insight.archive import Archive, Reading, policy_of
from moorage.adapters.insight.meter import Meter
from moorage.adapters.insight.questions import AskUsage, RefusedError
from moorage.core.replay import Replay, Until


def usage(archive: Archive, asked: AskUsage, now: float) -> Reading[Usage]:
    since = asked.since.timestamp() if asked.since else archive.oldest
    until = min(asked.until.timestamp(), now) if asked.until else now
    archive.require(since)
    if until < since:
        raise RefusedError(HTTPStatus.BAD_REQUEST, "the period ends before it begins")
    replay = Replay(archive, policy_of, Until(time=until))
    replay.state, replay.policy = yield from archive.past(Until(time=since))
    meter, last = Meter(replay.state, since), None
    for record, before in replay.steps(since):
        if last:
            meter.saw(*last, before)
        last = record, before
        yield
    if last:
        meter.saw(*last, replay.state)
    return meter.usage(replay.state, until)
