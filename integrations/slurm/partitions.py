"""Partitions, which are queues."""


def queue_name(partition: str) -> str:
    """Return the name of a partition's queue. An object's name can have no capital and no underscore."""
    return partition.lower().replace("_", "-")
