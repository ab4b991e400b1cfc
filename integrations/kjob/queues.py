"""Puts a job in its queue and gives it its priority, having checked that they exist."""

import re
from collections.abc import Callable

from moorage.core.errors import MoorageError
from moorage.integrations.kjob import keys
from moorage.integrations.kjob.options import JobOptions
from moorage.integrations.kjob.profiles import Manifest, Source, hint
from moorage.integrations.slurm.partitions import queue_name

_KUEUE = ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")
_VERSIONS = {
    "LocalQueue": _KUEUE,
    "WorkloadPriorityClass": _KUEUE,
    "Queue": ("moorage.dev/v1alpha1",),
    "PriorityClass": ("scheduling.k8s.io/v1",),
}
_LABEL_VALUE = re.compile("[a-z0-9]([-a-z0-9.]{0,61}[a-z0-9])?")
_FORBIDDEN = 403


class QueueResolver:
    """Finds out which kind of queue or priority class a name means, and labels the job with it."""

    def __init__(self, source: Source, namespace: str, note: Callable[[str], None]) -> None:
        self._source = source
        self._namespace = namespace
        self._note = note

    def enqueue(self, labels: dict[str, str], options: JobOptions, partition: str) -> str:
        """Label the job with its queue, and return the partition that it took of those listed.

        If a partition could be of either kind, the template's labels decide.
        """
        flags = (("localqueue", options.localqueue), ("queue", options.queue))
        flag, name = next((each for each in flags if each[1]), ("partition", ""))
        if not name:
            partition = self._one_of([each for each in partition.split(",") if each], options)
            name = queue_name(partition)
        if not name:
            return ""
        if partition and queue_name(partition) != name:
            self._note(f"--{flag} {name} takes the place of the partition {partition}")
        either = ["LocalQueue", "Queue"] if keys.LOCAL_QUEUE in labels else ["Queue", "LocalQueue"]
        kinds = {"localqueue": ["LocalQueue"], "queue": ["Queue"]}.get(flag, either)
        kind = self._kind_of(flag, name, kinds, skip=options.skip_localqueue_validation)
        labels.pop(keys.LOCAL_QUEUE, None)
        labels.pop(keys.QUEUE, None)
        labels[keys.LOCAL_QUEUE if kind == "LocalQueue" else keys.QUEUE] = name
        return partition

    def _one_of(self, partitions: list[str], options: JobOptions) -> str:
        """Slurm takes whichever can start the job first. A job here waits in one queue."""
        if len(partitions) < 2:
            return "".join(partitions)

        def may_exist(partition: str) -> bool:
            name = queue_name(partition)
            return name == "default" or any(self._has(kind, name) is not False for kind in ("Queue", "LocalQueue"))

        taken = next(filter(None if options.skip_localqueue_validation else may_exist, partitions), partitions[0])
        self._note(f"a job waits in one queue, so of the partitions {','.join(partitions)} it takes {taken}")
        return taken

    def prioritise(self, labels: dict[str, str], pods: list[Manifest], options: JobOptions) -> None:
        """Give the job its priority class. Kueue's classes count only in its queues, so elsewhere they come second."""
        if not options.priority:
            return
        kinds = ["WorkloadPriorityClass", "PriorityClass"]
        skip = options.skip_priority_validation
        in_kueue = keys.LOCAL_QUEUE in labels or skip
        kind = self._kind_of("priority", options.priority, kinds if in_kueue else kinds[::-1], skip=skip)
        if kind == "PriorityClass":
            for pod in pods:
                pod["spec"]["priorityClassName"] = options.priority
            return
        labels[keys.PRIORITY_CLASS] = options.priority
        if keys.LOCAL_QUEUE not in labels:
            self._note(f"the WorkloadPriorityClass {options.priority} counts only in a LocalQueue")

    def _kind_of(self, flag: str, name: str, kinds: list[str], *, skip: bool | None) -> str:
        """Return the first kind that has the name, or else the first that may not be read."""
        if not _LABEL_VALUE.fullmatch(name):
            raise MoorageError(f"--{flag}: {name[:80]!r} is no name, which has up to 63 small letters, digits, - and .")
        if skip:
            return kinds[0]
        found = {kind: self._has(kind, name) for kind in kinds}
        if kind := next((kind for kind in kinds if found[kind]), None):
            return kind
        if "Queue" in kinds and name == "default":
            return "Queue"
        if kind := next((kind for kind in kinds if found[kind] is None), None):
            self._note(f"you may not read the {kind} {name}, so it is not known to exist")
            return kind
        hints = (hint(self._source, _VERSIONS[kind][0], kind, name, self._scope(kind)) for kind in kinds)
        raise MoorageError(f"--{flag}: there is no {' or '.join(kinds)} {name}{next(filter(None, hints), '')}")

    def _has(self, kind: str, name: str) -> bool | None:
        try:
            return any(self._source.get(version, kind, name, self._scope(kind)) for version in _VERSIONS[kind])
        except MoorageError as error:
            if getattr(error, "status", 0) == _FORBIDDEN:
                return None
            raise

    def _scope(self, kind: str) -> str:
        return self._namespace if kind == "LocalQueue" else ""
