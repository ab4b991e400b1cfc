# Two nodes whose GPUs a DRA driver publishes. The second has two of different models.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpu.nvidia.com}
spec:
  extendedResourceName: nvidia.com/gpu
  selectors:
    - cel: {expression: "device.driver == 'gpu.nvidia.com'"}
---
apiVersion: v1
kind: Node
metadata: {name: gpu-1}
status:
  allocatable: {cpu: "32", memory: 256Gi, pods: "110"}
---
apiVersion: v1
kind: Node
metadata: {name: gpu-2}
status:
  allocatable: {cpu: "32", memory: 256Gi, pods: "110"}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: gpu-1}
spec:
  driver: gpu.nvidia.com
  nodeName: gpu-1
  pool: {name: gpu-1, generation: 1, resourceSliceCount: 1}
  devices:
    - {name: gpu-0, capacity: {memory: {value: 80Gi}}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: gpu-2}
spec:
  driver: gpu.nvidia.com
  nodeName: gpu-2
  pool: {name: gpu-2, generation: 1, resourceSliceCount: 1}
  devices:
    - {name: gpu-0, capacity: {memory: {value: 24Gi}}}
    - {name: gpu-1, capacity: {memory: {value: 80Gi}}}
