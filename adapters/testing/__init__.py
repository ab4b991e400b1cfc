"""Public helpers for tests: chainable builders of manifests, and the simulator as a function."""

from moorage.adapters.testing.builders import (
    NodeBuilder,
    OwnerBuilder,
    PodBuilder,
    PoolBuilder,
    QueueBuilder,
    ResourceListBuilder,
)
from moorage.adapters.testing.devices import (
    DeviceBuilder,
    DeviceClassBuilder,
    DeviceRequestBuilder,
    DeviceTaintRuleBuilder,
    ResourceClaimBuilder,
    ResourceClaimTemplateBuilder,
    ResourceSliceBuilder,
)
from moorage.adapters.testing.jobs import JobBuilder, RayClusterBuilder, RayJobBuilder, RayServiceBuilder, TFJobBuilder
from moorage.adapters.testing.scenario import Result, simulate
from moorage.adapters.testing.storage import ClaimBuilder, StorageCapacityBuilder, StorageClassBuilder, VolumeBuilder
from moorage.core.errors import MoorageError

__all__ = [
    "ClaimBuilder",
    "DeviceBuilder",
    "DeviceClassBuilder",
    "DeviceRequestBuilder",
    "DeviceTaintRuleBuilder",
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
    "ResourceClaimBuilder",
    "ResourceClaimTemplateBuilder",
    "ResourceListBuilder",
    "ResourceSliceBuilder",
    "Result",
    "StorageCapacityBuilder",
    "StorageClassBuilder",
    "TFJobBuilder",
    "VolumeBuilder",
    "simulate",
]
