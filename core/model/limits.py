"""Limits on the size of what a tenant writes. Each is far above real use, and docs/limits.md has them all."""

# Kubernetes itself is made for no more pods than this.
MOST_MEMBERS = 150_000
# The roles of a job, or the pod sets of a group. Much of the work for one role looks at all the others.
MOST_ROLES = 512

# In one pod or template.
MOST_CONTAINERS = 256
MOST_RESOURCES = 64
# For each of: labels, tolerations, volumes, host ports, and rules of placement. They are tried on every node.
MOST_ENTRIES = 1024
MOST_VALUES = 10_000

# A waiting pod's message can quote what its owner wrote, and goes into the log and back to the API server.
LONGEST_MESSAGE = 8192


def at_most(most: int, count: int, what: str) -> None:
    """Raise ValueError if the count of `what` is over the limit."""
    if count > most:
        raise ValueError(f"it has {count:,} {what}, and the limit is {most:,}")
