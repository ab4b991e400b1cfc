# The same queue, with room for both jobs.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata:
  name: tour
spec:
  limit:
    cpu: "1"
