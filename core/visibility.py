"""Which namespaces somebody may see the details of."""

import re

import msgspec

# The places where the planner's messages name a workload or a pod other than the one that they are about.
_WORKLOAD = re.compile(
    r"(?:(?<=held for )|(?<=; )|(?<=order, and )|(?<=room for ))\S+ (?P<namespace>[-a-z0-9]+)/.*?"
    r"(?=, expected to start|; | and \d+ more| is ahead| of queue |\. \n|\Z)",
    re.DOTALL,
)
_POD = re.compile(r"\A(?P<namespace>[-a-z0-9]+)/.+(?= was not evicted| is stuck in terminating)")


class Visibility(msgspec.Struct, frozen=True):
    # None is all of them.
    namespaces: frozenset[str] | None

    def sees(self, namespace: str) -> bool:
        return self.namespaces is None or not namespace or namespace in self.namespaces

    def told(self, message: str) -> str:
        """Return the planner's message without the names that are out of sight."""
        if self.namespaces is None:
            return message
        message = _WORKLOAD.sub(
            lambda found: found[0] if self.sees(found["namespace"]) else "another workload", message
        )
        return _POD.sub(lambda found: found[0] if self.sees(found["namespace"]) else "another pod", message)


EVERYTHING = Visibility(None)
