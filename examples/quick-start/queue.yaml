# Its jobs may hold half a core together, which any cluster has to spare.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata:
  name: tour
spec:
  limit:
    cpu: 500m
