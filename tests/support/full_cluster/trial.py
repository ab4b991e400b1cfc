"""A cluster, Moorage and all the checks, wired together. A test that tells its own story needs no more."""

import asyncio
import logging
from contextlib import contextmanager
from functools import cache

from moorage.adapters.testing.scenario import policy_with
from tests.support.full_cluster.clock import now
from tests.support.full_cluster.cluster import Cluster
from tests.support.full_cluster.decision_checks import DecisionChecks
from tests.support.full_cluster.final_checks import check_jobs_at_rest
from tests.support.full_cluster.findings import Check, Findings
from tests.support.full_cluster.objects import node_of
from tests.support.full_cluster.observations import Observations
from tests.support.full_cluster.scheduler import MemoryStore, Scheduler
from tests.support.full_cluster.write_checks import WriteChecks
from tests.support.kueue import kueue_settings

# Longer than any pod runs, any backoff lasts, or Moorage waits for a pod that does not go.
_QUIET_SECONDS = 900
_LONGEST_SECONDS = 10_000


@cache
def policy():
    # The default of 30 minutes would only make histories longer.
    return policy_with(kueue_settings(waitForPodsReady={"timeout": "5m"}))


class Trial:
    def __init__(self, dice, nodes, queues):
        self.dice = dice
        self.cluster = Cluster(dice, nodes, queues)
        self.findings = Findings()
        self.decision_checks = DecisionChecks(self.cluster, self.findings)
        self.write_checks = WriteChecks(self.cluster, self.findings, lambda job: job.name in self.seen.jobs)
        self.record_listeners = []
        self.scheduler = None
        self._store = MemoryStore()
        self._last_bind = 0.0
        self.cluster.api.listen("Pod", self._note_bind)

    @property
    def seen(self):
        return self.decision_checks.seen

    def saw(self, record, before, after):
        self.decision_checks.saw(record)
        for listener in self.record_listeners:
            listener(record)

    def start(self, *, keep_log=True):
        self._store = self._store if keep_log else MemoryStore()
        # A process that is killed loses its last records.
        self.decision_checks.seen = Observations(self._store.records(after=0))
        self.scheduler = Scheduler(self.cluster, policy(), self._store, self, self.dice)

    async def restart(self, seconds, *, killed=True, keep_log=True):
        scheduler, self.scheduler = self.scheduler, None
        self.disturb(seconds + 20)
        await (scheduler.kill() if killed else scheduler.stop())
        await asyncio.sleep(seconds)
        self.start(keep_log=keep_log)

    def disturb(self, seconds):
        self.write_checks.disturbed_until = max(self.write_checks.disturbed_until, now() + seconds)

    async def settle(self):
        """Wait until every job is over or nothing starts any more, and check what is left."""
        began = now()
        while now() < min(max(began, self._last_bind) + _QUIET_SECONDS, _LONGEST_SECONDS):
            await asyncio.sleep(20)
            if all(job.is_over for job in self.cluster.jobs.values()):
                break
        check_jobs_at_rest(self.cluster, self.findings)
        await self.scheduler.stop()

    def _note_bind(self, change):
        if change.old and node_of(change.new) and not node_of(change.old):
            self._last_bind = now()


@contextmanager
def errors_reported(findings):
    """The controller survives its own exceptions, and only logs them."""

    class Handler(logging.Handler):
        def emit(self, record):
            if record.levelno >= logging.ERROR or record.exc_info:
                findings.violated(Check.CONTROLLER_ERROR, self.format(record))

    logger, handler = logging.getLogger("moorage"), Handler()
    propagated, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated
