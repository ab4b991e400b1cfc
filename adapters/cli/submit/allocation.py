"""Makes the job of a `salloc` or an `srun`, keeps it for as long as this process needs it, and ends it."""

import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Self

from moorage.adapters.cli.jobs.cancel import scancel
from moorage.adapters.cli.jobs.follow import ProgressReporter
from moorage.adapters.cli.jobs.lookup import pods_of
from moorage.adapters.cli.jobs.running import control
from moorage.adapters.cli.jobs.slurm import Criteria
from moorage.adapters.cli.jobs.tracker import Tracker
from moorage.adapters.cli.printing.text import note
from moorage.adapters.cli.submit.create import Flags, submit_script
from moorage.adapters.remote.cluster import Cluster, connection_of
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.paths import path_of
from moorage.core.errors import MoorageError
from moorage.integrations.kjob.status import Phase
from moorage.integrations.slurm.allocating import RENEWAL_SECONDS, RENEWAL_SIGNAL
from moorage.integrations.slurm.elements import ACTIVE, Element, JobId, State, elements_of, id_of


class Allocation:
    """A job that runs from the start of a `with` block to its end.

    Attributes:
        status: What the job is to exit with. If it is not set, the job is cancelled.
        on_loss: Called, in another thread, if the job ends by other means.
    """

    def __init__(self, cluster: Cluster, flags: Flags, environment: Mapping[str, str]) -> None:
        self.status: int | None = None
        self.on_loss: Callable[[], None] = lambda: None
        self._cluster = cluster
        self._quiet = flags["quiet"]
        self._released = threading.Event()
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.default_int_handler)
        self._job = submit_script(cluster, flags, environment)
        self.id = id_of(self._job)

    def __enter__(self) -> Self:
        try:
            self._await_script()
        except BaseException:
            self._release()
            raise
        threading.Thread(target=self._renew, daemon=True).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._released.set()
        self._release()

    def element(self) -> Element:
        """Return the job as it is now."""
        job = connection_of(self._cluster).find(path_of(self._job))
        if job is None or job["metadata"]["uid"] != self._job["metadata"]["uid"]:
            raise MoorageError(f"job {self.id} was deleted")
        return elements_of(job, pods_of(self._cluster, job))[0]

    def _await_script(self) -> None:
        with Tracker(self._cluster, self._job) as tracker:
            ProgressReporter(tracker, quiet=self._quiet).until(None, None, Phase.RUNNING)
        pause = 0.1
        # The script starts once all nodes have their image. A job that is preempted meanwhile fails.
        while (element := self.element()).state in ACTIVE:
            try:
                return control(self._cluster, element, "started")
            except MoorageError as error:
                if isinstance(error, RemoteError) and error.status in (401, 403):
                    raise
            time.sleep(pause := min(pause * 1.5, 5))
        raise MoorageError(f"job {self.id} is {element.state.name}; `moorage describe {self.id}` says why")

    def _renew(self) -> None:
        while not self._released.is_set():
            try:
                if (element := self.element()).state is not State.RUNNING:
                    raise MoorageError(f"job {self.id} is {element.state.name}")
                with suppress(MoorageError):
                    control(self._cluster, element, "script", str(RENEWAL_SIGNAL))
            except RemoteError:
                pass  # The script outlasts several renewals that fail.
            except MoorageError as error:
                if not self._released.is_set():
                    note(f"the allocation has been revoked: {error}")
                    self.on_loss()
                return
            self._released.wait(RENEWAL_SECONDS)

    def _release(self) -> None:
        with suppress(MoorageError):
            if (element := self.element()).state not in (State.PENDING, State.RUNNING):
                return
            if self.status is not None:
                control(self._cluster, element, "finish", str(self.status))
                return
        criteria = Criteria([JobId.parse(str(self.id))], None, None, None, ACTIVE)
        scancel(self._cluster, self._job["metadata"]["namespace"], criteria)
