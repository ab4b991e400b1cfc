"""Public helpers for tests: chainable builders of manifests, and the simulator as a function."""

from moorage.adapters.testing.builders import (
    NodeBuilder,
    OwnerBuilder,
    PodBuilder,
    PoolBuilder,
    QueueBuilder,
    ResourceListBuilder,
)
from moorage.adapters.testing.jobs import JobBuilder, RayClusterBuilder, RayJobBuilder, RayServiceBuilder, TFJobBuilder
from moorage.adapters.testing.scenario import Result, simulate
from moorage.adapters.testing.storage import ClaimBuilder, StorageCapacityBuilder, StorageClassBuilder, VolumeBuilder
from moorage.core.errors import MoorageError

__all__ = [
    "ClaimBuilder",
    "JobBuilder",
    "MoorageError",
    "NodeBuilder",
    "OwnerBuilder",
    "PodBuilder",
    "PoolBuilder",
    "QueueBuilder",
    "RayClusterBuilder",
    "RayJobBuilder",
    "RayServiceBuilder",
    "ResourceListBuilder",
    "Result",
    "StorageCapacityBuilder",
    "StorageClassBuilder",
    "TFJobBuilder",
    "VolumeBuilder",
    "simulate",
]
