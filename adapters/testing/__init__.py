"""Public helpers for tests: chainable builders of manifests, and the simulator as a function."""

from moorage.adapters.testing.builders import (
    NodeBuilder,
    OwnerBuilder,
    PodBuilder,
    PoolBuilder,
    QueueBuilder,
    ResourceListBuilder,
)
from moorage.adapters.testing.scenario import Result, simulate

__all__ = [
    "NodeBuilder",
    "OwnerBuilder",
    "PodBuilder",
    "PoolBuilder",
    "QueueBuilder",
    "ResourceListBuilder",
    "Result",
    "simulate",
]
