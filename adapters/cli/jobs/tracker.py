"""A client-side cache of one job, its pods, and its Events and Workloads."""

import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Self

from moorage.adapters.cli.jobs.lookup import WORKLOAD_VERSIONS, Found, pods_of, workload_selector
from moorage.adapters.cli.printing.text import note
from moorage.adapters.remote.cluster import Cluster, connection_of
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.paths import Manifest, collection_path, name_selector
from moorage.adapters.remote.watch import Change, watch
from moorage.integrations.kjob.keys import LOCAL_QUEUE
from moorage.integrations.kjob.pods import Selection, labels, selections
from moorage.integrations.kjob.status import Phase, Progress, progress
from moorage.integrations.slurm.elements import ACTIVE, State, elements_of

Step = Callable[[], object]

# Bounded, so that a slow reader of our output holds back the logs.
_MAX_STEPS = 256
_PAUSES_SECONDS = (0, 0.5, 2)


class Tracker:
    """Watches a job. Threads do the reading, and queue steps that the caller's thread runs in `changes`.

    `pods` and `_notices`, its Events and Workloads, are by uid. `_before_deletion` has the pods as they were before
    anyone deleted them, so that being killed does not count as failing. `_unsynced` counts the needed watches that have
    yet to list. With `positions`, it follows only those elements of an array.
    """

    def __init__(self, cluster: Cluster, root: Manifest, positions: Collection[int] | None = None) -> None:
        self.connection = connection_of(cluster)
        self.root = root
        self.deleted = False
        self.stopped = threading.Event()
        self.pods: dict[str, Manifest] = {}
        self._notices: dict[str, Manifest] = {}
        self._before_deletion: dict[str, Manifest] = {}
        self._cluster = cluster
        self._positions = positions
        self._steps: queue.Queue[Step] = queue.Queue(_MAX_STEPS)
        self._watched: set[Selection] = set()
        self._unsynced = 0
        self._caught_up = False
        self._last_error = ""

    def __enter__(self) -> Self:
        selection = Selection(fields=name_selector(self.root["metadata"]["name"]))
        self._watch(self.root["apiVersion"], self.root["kind"], selection, self._on_root)
        about_it = Selection(fields=f"involvedObject.uid={_uid(self.root)}")
        self._watch("v1", "Event", about_it, self._on_notices, needed=False)
        if LOCAL_QUEUE in labels(self.root):
            workloads = Selection(workload_selector(self.root))
            for version in WORKLOAD_VERSIONS:
                self._watch(version, "Workload", workloads, self._on_notices, needed=False)
        return self

    def __exit__(self, *exception: object) -> None:
        self.stopped.set()

    def progress(self) -> Progress:
        past = [pod for uid, pod in self._before_deletion.items() if uid not in self.pods]
        live = [self._before_deletion.get(uid, pod) if _is_terminating(pod) else pod for uid, pod in self.pods.items()]
        staying = [pod for pod in self.pods.values() if not _is_terminating(pod)]
        whole = progress(self.root, staying, list(self._notices.values()), ever=past + live)
        return whole if self._positions is None else part_progress(Found(self.root, self._positions), staying, whole)

    def changes(self, deadline: float | None) -> Iterator[None]:
        """Run the queued steps until the deadline. Yield after each batch, once every needed watch has listed."""
        while True:
            left = None if deadline is None else deadline - time.monotonic()
            try:
                self._steps.get(timeout=None if left is None else min(max(left, 0), threading.TIMEOUT_MAX))()
            except queue.Empty:
                return
            for _ in range(self._steps.qsize()):
                self._steps.get()()
            if not self._unsynced:
                yield
            if left is not None and left <= 0:
                return

    def catch_up(self) -> None:
        """List the pods once more, and ignore their watch from now on. At a job's end it may lag behind the job's."""
        self._caught_up = True
        for pause in _PAUSES_SECONDS:
            time.sleep(pause)
            with suppress(RemoteError):
                listed = {_uid(pod): pod for pod in pods_of(self._cluster, self.root)}
                gone = [pod for uid, pod in self.pods.items() if uid not in listed]
                self._on_pods(Change(list(listed.values()), gone))
                return

    def start(self, work: Step) -> None:
        """Run it in a thread. What it raises is raised from `changes`."""

        def run() -> None:
            try:
                work()
            except Exception as error:  # noqa: BLE001 - handed over
                self.call_in_main_thread(partial(_raise, error))

        threading.Thread(target=run, daemon=True).start()

    def call_in_main_thread(self, step: Step) -> None:
        """Queue a step for the caller's thread."""
        while not self.stopped.is_set():
            with suppress(queue.Full):
                self._steps.put(step, timeout=1)
                return

    def _watch(
        self,
        api_version: str,
        kind: str,
        selection: Selection,
        handle: Callable[[Change], None],
        *,
        needed: bool = True,
    ) -> None:
        """Start a watch. Unless it is `needed`, its errors are ignored and its first list is not waited for."""
        path = collection_path(api_version, kind, self.root["metadata"]["namespace"])
        query = {"labelSelector": selection.labels, "fieldSelector": selection.fields}

        def take(change: Change, *, first: bool) -> None:
            self._last_error = ""
            handle(change)
            self._unsynced -= first and needed

        def run() -> None:
            first = True
            try:
                for update in watch(self.connection, path, query, self.stopped):
                    if isinstance(update, Change):
                        self.call_in_main_thread(partial(take, update, first=first))
                        first = False
                    elif needed:
                        self.call_in_main_thread(partial(self._report, update))
            except RemoteError:
                if needed:
                    raise

        self._unsynced += needed
        self.start(run)

    def _report(self, error: RemoteError) -> None:
        if str(error) != self._last_error:
            self._last_error = str(error)
            note(f"{error}; trying again")

    def _on_root(self, change: Change) -> None:
        uid = self.root["metadata"]["uid"]
        self.root = next((each for each in (*change.gone, *change.present) if _uid(each) == uid), self.root)
        self.deleted |= not any(_uid(each) == uid for each in change.present)
        # A RayJob names its cluster only once it has started.
        for selection in set(selections(self.root)) - self._watched:
            self._watched.add(selection)
            self._watch("v1", "Pod", selection, self._on_watched_pods)

    def _on_watched_pods(self, change: Change) -> None:
        if not self._caught_up:
            self._on_pods(change)

    def _on_pods(self, change: Change) -> None:
        present = list(filter(Found(self.root, self._positions).has, change.present))
        self.pods |= {_uid(pod): pod for pod in present}
        self._before_deletion |= {_uid(pod): pod for pod in present if not _is_terminating(pod)}
        for pod in change.gone:
            self.pods.pop(_uid(pod), None)

    def _on_notices(self, change: Change) -> None:
        self._notices |= {_uid(notice): notice for notice in change.present}


def part_progress(found: Found, pods: list[Manifest], whole: Progress) -> Progress:
    """Return how far some elements of an array have come, given the array's progress by their pods alone."""
    elements = [each for each in elements_of(found.root, pods) if each.position in (found.positions or ())]
    if any(each.state in ACTIVE for each in elements):
        # The array may fail a moment before an element's pod is seen to have ended.
        return Progress(Phase.RUNNING) if whole.phase in (Phase.SUCCEEDED, Phase.FAILED) else whole._replace(tally="")
    if all(each.state is State.COMPLETED for each in elements):
        return Progress(Phase.SUCCEEDED)
    return Progress(Phase.FAILED, result=max(each.exit_code for each in elements) or 1)


def _uid(manifest: Manifest) -> str:
    return str(manifest["metadata"]["uid"])


def _is_terminating(pod: Manifest) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def _raise(error: Exception) -> None:
    raise error
