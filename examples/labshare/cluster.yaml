# Two labs own four GPUs each. Optics may borrow the other's, and genomics may not.
apiVersion: v1
kind: Node
metadata: {name: gpu-1}
status:
  allocatable: {cpu: 64, nvidia.com/gpu: 8, pods: 110}
---
apiVersion: labshare.example.com/v1
kind: Lab
metadata: {name: genomics}
spec: {ownedGpus: 4, maxGpus: 4}
---
apiVersion: labshare.example.com/v1
kind: Lab
metadata: {name: optics}
spec: {ownedGpus: 4}
