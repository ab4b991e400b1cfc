"""Reads what older releases stored. The stores migrate their own tables; this is for the records' contents."""

import re

from moorage.core.model.pod import Mention

# Where the planner of version 0 named another workload or pod. Its wording is fixed, since it is no longer run.
_WORKLOAD = re.compile(
    r"(?:(?<=held for )|(?<=; )|(?<=order, and )|(?<=room for ))\S+ (?P<namespace>[-a-z0-9]+)/.*?"
    r"(?=, expected to start|; | and \d+ more| is ahead| of queue |\. \n|\Z)",
    re.DOTALL,
)
_POD = re.compile(r"\A(?P<namespace>[-a-z0-9]+)/.+(?= was not evicted| is stuck in terminating)")


def mentions_in_old(message: str) -> tuple[Mention, ...]:
    """Find the names in a message that was logged before decisions listed their mentions."""
    workloads = (Mention(found["namespace"], found[0], "workload") for found in _WORKLOAD.finditer(message))
    return *workloads, *(Mention(found["namespace"], found[0], "pod") for found in _POD.finditer(message))
