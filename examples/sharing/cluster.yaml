# Two teams share eight GPUs. Each is guaranteed half, and may borrow what the other leaves idle.
apiVersion: v1
kind: Node
metadata: {name: gpu-1}
status:
  allocatable: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 8, pods: 110}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: research}
spec:
  guarantee: {nvidia.com/gpu: 4}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: product}
spec:
  guarantee: {nvidia.com/gpu: 4}
