apiVersion: v1
kind: Node
metadata:
  name: h100-1
  labels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3, example.com/rack: a}
status:
  allocatable: {cpu: 96, memory: 768Gi, nvidia.com/gpu: 8, pods: 110}
---
apiVersion: v1
kind: Node
metadata:
  name: h100-2
  labels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3, example.com/rack: a}
status:
  allocatable: {cpu: 96, memory: 768Gi, nvidia.com/gpu: 8, pods: 110}
---
apiVersion: v1
kind: Node
metadata:
  name: h100-3
  labels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3, example.com/rack: b}
status:
  allocatable: {cpu: 96, memory: 768Gi, nvidia.com/gpu: 8, pods: 110}
---
apiVersion: v1
kind: Node
metadata:
  name: l4-1
  labels: {nvidia.com/gpu.product: NVIDIA-L4, example.com/rack: c}
status:
  allocatable: {cpu: 96, memory: 768Gi, nvidia.com/gpu: 8, pods: 110}
