# A gang of three pods.
apiVersion: batch/v1
kind: Job
metadata:
  name: first
  labels:
    moorage.dev/queue: tour
    moorage.dev/gang: first
  annotations:
    moorage.dev/time-limit: 30m
spec:
  parallelism: 3
  template:
    spec:
      schedulerName: moorage
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, "1500"]
          resources:
            requests:
              cpu: 100m
