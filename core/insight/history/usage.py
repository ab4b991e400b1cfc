"""GPU-hours and waits over a period of the log."""

from http import HTTPStatus

from msgspec.structs import replace

from moorage.adapters.query_worker.state_history import Archive, Reading, policy_of
from moorage.core.insight.answers import Usage
from moorage.core.insight.history.meter import Meter
from moorage.core.insight.questions import AskUsage, RefusedError
from moorage.core.model.workload import DEFAULT_QUEUE
from moorage.core.planning.queues.tree import translate
from moorage.core.replay import Replay, Until
from moorage.core.visibility import EVERYTHING, Visibility


def usage(archive: Archive, asked: AskUsage, now: float, visibility: Visibility) -> Reading[Usage]:
    since = asked.since.timestamp() if asked.since else archive.oldest
    until = min(asked.until.timestamp(), now) if asked.until else now
    archive.require(since)
    if until < since:
        raise RefusedError(HTTPStatus.BAD_REQUEST, "the period ends before it begins")
    first, oldest = archive.beginning
    replay = Replay(archive, policy_of, Until(time=until))
    replay.state, replay.policy = yield from archive.past(Until(time=since) if since > oldest else Until(seq=first))
    meter = Meter(replay.state, since)
    for step in replay.steps(max(since, oldest)):
        meter.saw(*step)
        yield
    report = meter.usage(replay.state, until, next(archive.records(after=replay.state.seq), None))
    if visibility == EVERYTHING:
        return report
    # The name of a queue that does not exist is its submitter's own text.
    real = translate(replay.state, replay.policy)[0].keys() | {DEFAULT_QUEUE}
    return replace(
        report, items=[each for each in report.items if each.queue in real or each.started or each.cpu_hours]
    )
