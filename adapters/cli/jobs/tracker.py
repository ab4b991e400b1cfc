"""Keeps up with a job, its pods and its Events. Threads do the reading, and the caller's thread all the rest."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Self

from moorage.adapters.cli.jobs.lookup import WORKLOAD_VERSIONS, pods_of, workload_selector
from moorage.adapters.cli.printing.text import note
from moorage.adapters.remote.cluster import Cluster, connection_of
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.paths import Manifest, collection_path, name_selector
from moorage.adapters.remote.watch import Change, watch
from moorage.integrations.kjob.keys import LOCAL_QUEUE
from moorage.integrations.kjob.pods import Selection, labels, selections
from moorage.integrations.kjob.status import Progress, progress

Step = Callable[[], object]

# Bounded, so that a slow reader of our output holds back the logs.
_MOST_STEPS = 256
_PAUSES_SECONDS = (0, 0.5, 2)


class Tracker:
    def __init__(self, cluster: Cluster, root: Manifest) -> None:
        self.connection = connection_of(cluster)
        self.root = root
        self.deleted = False
        self.stopped = threading.Event()
        # By uid.
        self.pods: dict[str, Manifest] = {}
        self._notices: dict[str, Manifest] = {}
        # Pods as they were before anyone deleted them: how those ended is their own doing.
        self._undisturbed: dict[str, Manifest] = {}
        self._cluster = cluster
        self._steps: queue.Queue[Step] = queue.Queue(_MOST_STEPS)
        self._watched: set[Selection] = set()
        self._unlisted = 0
        self._caught_up = False
        self._trouble = ""

    def __enter__(self) -> Self:
        selection = Selection(fields=name_selector(self.root["metadata"]["name"]))
        self._watch(self.root["apiVersion"], self.root["kind"], selection, self._see_root)
        about_it = Selection(fields=f"involvedObject.uid={_uid(self.root)}")
        self._watch("v1", "Event", about_it, self._see_notices, needed=False)
        for version in WORKLOAD_VERSIONS if LOCAL_QUEUE in labels(self.root) else ():
            self._watch(version, "Workload", Selection(workload_selector(self.root)), self._see_notices, needed=False)
        return self

    def __exit__(self, *exception: object) -> None:
        self.stopped.set()

    def progress(self) -> Progress:
        past = [pod for uid, pod in self._undisturbed.items() if uid not in self.pods]
        live = [self._undisturbed.get(uid, pod) if _leaving(pod) else pod for uid, pod in self.pods.items()]
        staying = [pod for pod in self.pods.values() if not _leaving(pod)]
        return progress(self.root, staying, list(self._notices.values()), ever=past + live)

    def changes(self, deadline: float | None) -> Iterator[None]:
        """Yield whenever something has happened, from the first full picture on, until the deadline."""
        while True:
            left = None if deadline is None else deadline - time.monotonic()
            try:
                self._steps.get(timeout=None if left is None else min(max(left, 0), threading.TIMEOUT_MAX))()
            except queue.Empty:
                return
            for _ in range(self._steps.qsize()):
                self._steps.get()()
            if not self._unlisted:
                yield
            if left is not None and left <= 0:
                return

    def catch_up(self) -> None:
        """Watches are in no order among themselves, so at a job's end its pods' may lag. Later news is dropped."""
        self._caught_up = True
        for pause in _PAUSES_SECONDS:
            time.sleep(pause)
            with suppress(RemoteError):
                listed = {_uid(pod): pod for pod in pods_of(self._cluster, self.root)}
                gone = [pod for uid, pod in self.pods.items() if uid not in listed]
                self._see_pods(Change(list(listed.values()), gone))
                return

    def start(self, work: Step) -> None:
        """Run it in a thread. What it raises is raised from `changes`."""

        def run() -> None:
            try:
                work()
            except Exception as error:  # noqa: BLE001 - handed over
                self.hand_over(partial(_raise, error))

        threading.Thread(target=run, daemon=True).start()

    def hand_over(self, step: Step) -> None:
        """Have the caller's thread take the step."""
        while not self.stopped.is_set():
            with suppress(queue.Full):
                self._steps.put(step, timeout=1)
                return

    def _watch(
        self, api_version: str, kind: str, selection: Selection, see: Callable[[Change], None], *, needed: bool = True
    ) -> None:
        path = collection_path(api_version, kind, self.root["metadata"]["namespace"])
        query = {"labelSelector": selection.labels, "fieldSelector": selection.fields}

        def take(change: Change, *, first: bool) -> None:
            self._trouble = ""
            see(change)
            self._unlisted -= first and needed

        def run() -> None:
            first = True
            try:
                for news in watch(self.connection, path, query, self.stopped):
                    if isinstance(news, Change):
                        self.hand_over(partial(take, news, first=first))
                        first = False
                    elif needed:
                        self.hand_over(partial(self._report, news))
            except RemoteError:
                if needed:
                    raise

        self._unlisted += needed
        self.start(run)

    def _report(self, error: RemoteError) -> None:
        if str(error) != self._trouble:
            self._trouble = str(error)
            note(f"{error}; trying again")

    def _see_root(self, change: Change) -> None:
        uid = self.root["metadata"]["uid"]
        self.root = next((each for each in (*change.gone, *change.present) if _uid(each) == uid), self.root)
        self.deleted |= not any(_uid(each) == uid for each in change.present)
        # A RayJob names its cluster only once it has started.
        for selection in set(selections(self.root)) - self._watched:
            self._watched.add(selection)
            self._watch("v1", "Pod", selection, self._see_watched_pods)

    def _see_watched_pods(self, change: Change) -> None:
        if not self._caught_up:
            self._see_pods(change)

    def _see_pods(self, change: Change) -> None:
        self.pods |= {_uid(pod): pod for pod in change.present}
        self._undisturbed |= {_uid(pod): pod for pod in change.present if not _leaving(pod)}
        for pod in change.gone:
            self.pods.pop(_uid(pod), None)

    def _see_notices(self, change: Change) -> None:
        self._notices |= {_uid(notice): notice for notice in change.present}


def _uid(manifest: Manifest) -> str:
    return str(manifest["metadata"]["uid"])


def _leaving(pod: Manifest) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def _raise(error: Exception) -> None:
    raise error
