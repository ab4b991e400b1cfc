"""NVIDIA's resource names. This imports nothing, so that `moorage submit` can use them and still start quickly."""

GPU = "nvidia.com/gpu"
MODEL_LABEL = "nvidia.com/gpu.product"
MIG_PREFIX = "nvidia.com/mig-"
