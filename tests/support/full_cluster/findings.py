"""The checks by name, and what a history has shown."""

import enum
from collections import Counter

from tests.support.full_cluster.clock import now


class Check(enum.StrEnum):
    FAILED_JOB = "a job failed or spent a retry because of Moorage"
    UNTRACKED_POD = "a Job's running pod was left without its finalizer"
    NEEDLESS_EVICTION = "pods were evicted for work that is cancelled or cannot start"
    CANCELLED_BIND = "a pod was bound for a job that is cancelled, missing or suspended"
    OVER_LIMIT = "a queue went over its limit"
    NEEDLESS_RELEASE = "a gang was released that could have gone on"
    STRANDED_JOB = "a job that could run never finished"
    WRONG_CAUSE = "a job waits without being told what is in its way"
    QUOTA_HELD = "pods on a dead node held quota for ever"
    OVERSOLD_NODE = "a node was oversold"
    FORCED_DELETE = "Moorage removed a pod from a dead node"
    LOST_PLACE = "a job lost its place in its queue"
    CONTROLLER_ERROR = "the controller logged an error"


class Findings:
    def __init__(self):
        # By check, its first violation.
        self.violations = {}
        # How often each hard case came up.
        self.reached = Counter()

    def violated(self, check, detail):
        self.violations.setdefault(check, f"at {now():.1f} s, {detail}")
