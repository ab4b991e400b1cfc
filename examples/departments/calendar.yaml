# A simulation starts at midnight on 1 January 1970. On a cluster, write real dates.
apiVersion: moorage.dev/v1alpha1
kind: Reservation
metadata: {name: firmware}
spec:
  start: "1970-01-02T00:00:00Z"
  end: "1970-01-02T02:00:00Z"
  nodeLabels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
---
apiVersion: moorage.dev/v1alpha1
kind: Reservation
metadata: {name: paper-deadline}
spec:
  start: "1970-01-02T02:00:00Z"
  end: "1970-01-03T00:00:00Z"
  nodeLabels: {example.com/rack: a}
  queues: [vision]
