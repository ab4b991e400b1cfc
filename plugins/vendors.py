"""The device types that every policy knows. This is no plugin: quota must count alike whichever plugins are on."""

from moorage.core.api import GPU, DeviceType

NVIDIA = DeviceType(
    GPU,
    memory_label="nvidia.com/gpu.memory",
    model_label="nvidia.com/gpu.product",
    # A MIG profile of g compute slices counts as g GPUs.
    partitions=r"nvidia\.com/mig-(?:[0-9]+c\.)?([0-9]{1,2})g\.[0-9]+gb.*",
    classes=("gpu.nvidia.com", "mig.nvidia.com"),
)

# The first is the one that pods can share.
BUILT_IN_DEVICES = (NVIDIA, DeviceType("amd.com/gpu", classes=("gpu.amd.com",)))
