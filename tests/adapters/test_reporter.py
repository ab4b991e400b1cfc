import asyncio
from types import SimpleNamespace

from moorage.adapters.kubernetes import reporter
from moorage.core.model.pod import Binding


async def backlog_under_endless_binds(send):
    """Return the most Events that were unsent."""
    events = reporter.Reporter(SimpleNamespace(send=send))
    sending, most = asyncio.create_task(events.run()), 0
    for number in range(200):
        await events.caught_up()
        with events.giving_way():
            events.scheduled(Binding(f"default/p{number}", "uid", "n"))
        most = max(most, len(events._events))
    sending.cancel()
    return most


async def test_binds_wait_for_events_that_are_far_behind(monkeypatch):
    monkeypatch.setattr(reporter, "_MOST_UNSENT", 20)
    monkeypatch.setattr(reporter, "_STUCK_SECONDS", 30)
    assert await backlog_under_endless_binds(lambda *_, **__: asyncio.sleep(0)) == 21


async def test_but_not_for_events_that_never_go_out(monkeypatch):
    monkeypatch.setattr(reporter, "_MOST_UNSENT", 20)
    monkeypatch.setattr(reporter, "_STUCK_SECONDS", 0.05)
    assert await backlog_under_endless_binds(lambda *_, **__: asyncio.Event().wait()) == 40
