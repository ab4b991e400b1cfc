"""The Spark properties that a SparkApplication is submitted with, and the executors and pod sizes that they give."""

import re
from collections.abc import Iterator
from typing import Any

from moorage.core.api import Manifest, Path, format_path, get_path, parse_amount
from moorage.integrations.jobs.reading import field, text

_CONF = ("spec", "sparkConf")
_MIB = 2**20
_UNITS = {"b": 1} | {letter + b: 1024**power for power, letter in enumerate("kmgtp", start=1) for b in ("", "b")}
_DEFAULT_MEMORY_MIB, _LEAST_OVERHEAD_MIB = 1024, 384
_JVM_OVERHEAD_FACTOR, _OTHER_OVERHEAD_FACTOR = 0.1, 0.4
_LANGUAGES = {"py": "Python", "R": "R", "r": "R", "jar": "Java"}


class SparkConf:
    """Properties by Spark's names. The operator passes an application's fields after `sparkConf`, so a field wins.

    A value that Spark would refuse raises ValueError, with the place where it was written.
    """

    def __init__(self, job: Manifest) -> None:
        self._job = job
        listed = field(job, _CONF, dict[str, Any], dict[str, Any]())
        self._places: dict[str, Path] = {key: (*_CONF, key) for key, value in listed.items() if value is not None}
        self._places |= {key: path for key, path in _fields(job) if get_path(job, path) not in (None, "")}

    @property
    def is_dynamic(self) -> bool:
        return self._flag("spark.dynamicAllocation.enabled")

    def executors(self) -> tuple[int, int]:
        """Return how many executors the driver asks for at first, and how many it must have."""
        instances = self._count("spark.executor.instances", 1)
        if not self.is_dynamic:
            return instances, instances
        least = self._count("spark.dynamicAllocation.minExecutors", 0)
        return max(instances, least, self._count("spark.dynamicAllocation.initialExecutors", 0)), least

    def requests(self, role: str) -> dict[str, str]:
        """Return what the Spark container of a `driver` or an `executor` asks for."""
        requests = {"cpu": self._cpu(role), "memory": f"{self._memory(role)}Mi"}
        prefix = f"spark.{role}.resource."
        for name in (key.removesuffix(".amount") for key in self.under(prefix) if key.endswith(".amount")):
            if amount := self._count(f"{prefix}{name}.amount", 0):
                if not (vendor := self.text(f"{prefix}{name}.vendor")):
                    raise self._error(f"{prefix}{name}.amount", f"needs {prefix}{name}.vendor, such as nvidia.com")
                requests[f"{vendor}/{name}"] = str(amount)
        return requests

    def text(self, key: str) -> str:
        """Return an empty string if it is not set."""
        if key not in self._places:
            return ""
        value: str | float = field(self._job, self._places[key], str | bool | int | float, "")
        return str(value).lower() if isinstance(value, bool) else str(value).strip()

    def under(self, prefix: str) -> dict[str, str]:
        """Return the properties whose names start so, by the rest of their names."""
        return {key.removeprefix(prefix): self.text(key) for key in self._places if key.startswith(prefix)}

    def _cpu(self, role: str) -> str:
        if not (request := self.text(key := f"spark.kubernetes.{role}.request.cores")):
            return str(self._count(f"spark.{role}.cores", 1))
        try:
            parse_amount("cpu", request)
        except ValueError:
            raise self._error(key, "is not an amount of CPU, such as 2 or 500m") from None
        return request

    def _memory(self, role: str) -> int:
        language = self._language()
        heap = self._mebibytes(f"spark.{role}.memory", _DEFAULT_MEMORY_MIB)
        factor = _OTHER_OVERHEAD_FACTOR if language in ("Python", "R") else _JVM_OVERHEAD_FACTOR
        for key in ("spark.kubernetes.memoryOverheadFactor", f"spark.{role}.memoryOverheadFactor"):
            factor = self._factor(key, factor)
        least = self._mebibytes(f"spark.{role}.minMemoryOverhead", _LEAST_OVERHEAD_MIB)
        total = heap + self._mebibytes(f"spark.{role}.memoryOverhead", max(int(heap * factor), least))
        if role == "executor" and self._flag("spark.memory.offHeap.enabled"):
            total += self._mebibytes("spark.memory.offHeap.size", 0, unit="b")
        if role == "executor" and language == "Python":
            total += self._mebibytes("spark.executor.pyspark.memory", 0)
        return total

    def _language(self) -> str:
        """Spark is not told the application's `type`, and goes by the name of its main file."""
        suffix = text(self._job, ("spec", "mainApplicationFile")).rpartition(".")[2]
        return _LANGUAGES.get(suffix) or text(self._job, ("spec", "type"))

    def _flag(self, key: str) -> bool:
        if (value := self.text(key).lower()) not in ("", "true", "false"):
            raise self._error(key, "is neither true nor false")
        return value == "true"

    def _count(self, key: str, default: int) -> int:
        if (value := self.text(key)) and not (re.fullmatch(r"\+?[0-9]{1,10}", value) and int(value) < 2**31):
            raise self._error(key, f"is not a whole number from 0 to {2**31 - 1}")
        return int(value) if value else default

    def _factor(self, key: str, default: float) -> float:
        number = r"\+?([0-9]{1,9}\.?[0-9]{0,20}|\.[0-9]{1,20})([eE][-+]?[0-9]{1,2})?"
        if (value := self.text(key)) and not re.fullmatch(number, value):
            raise self._error(key, "is not a factor, such as 0.2")
        return float(value) if value else default

    def _mebibytes(self, key: str, default: int, unit: str = "m") -> int:
        """Read a size, rounded down as Spark rounds it. `unit` is that of a bare number."""
        if not (size := self.text(key)):
            return default
        match = re.fullmatch(r"([0-9]{1,18})([a-z]*)", size.lower())
        if match is None or (match[2] or unit) not in _UNITS:
            raise self._error(key, "is not a size as Spark takes it, such as 512m or 4g")
        return int(match[1]) * _UNITS[match[2] or unit] // _MIB

    def _error(self, key: str, problem: str) -> ValueError:
        return ValueError(f"{format_path(self._places[key])}: {self.text(key)[:64]!r} {problem}")


def _fields(job: Manifest) -> Iterator[tuple[str, Path]]:
    """Yield each property that the operator sets from a field, with that field."""
    yield "spark.kubernetes.memoryOverheadFactor", ("spec", "memoryOverheadFactor")
    yield "spark.executor.instances", ("spec", "executor", "instances")
    for role in ("driver", "executor"):
        yield from ((f"spark.{role}.{name}", ("spec", role, name)) for name in ("cores", "memory", "memoryOverhead"))
        yield f"spark.kubernetes.{role}.request.cores", ("spec", role, "coreRequest")
    # `enabled: false` passes nothing, so it does not switch off what `sparkConf` switches on.
    if field(job, ("spec", "dynamicAllocation", "enabled"), bool, False):
        for name in ("enabled", "minExecutors", "initialExecutors"):
            yield f"spark.dynamicAllocation.{name}", ("spec", "dynamicAllocation", name)
    for key in field(job, ("spec", "nodeSelector"), dict[str, str], dict[str, str]()):
        yield f"spark.kubernetes.node.selector.{key}", ("spec", "nodeSelector", key)
