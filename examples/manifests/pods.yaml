# The gang needs all eight GPUs, so none of it starts until the notebook ends.
apiVersion: v1
kind: Pod
metadata:
  name: notebook
  annotations:
    moorage.dev/simulate-runtime: "600"
spec:
  schedulerName: moorage
  containers:
    - name: main
      image: registry.k8s.io/pause
      resources:
        limits: {cpu: "4", nvidia.com/gpu: "1"}
---
apiVersion: v1
kind: Pod
metadata:
  name: train-launcher
  labels:
    moorage.dev/gang: train
  annotations:
    moorage.dev/gang-size: "3"
    moorage.dev/simulate-arrival: "60"
spec:
  schedulerName: moorage
  containers:
    - name: main
      image: registry.k8s.io/pause
      resources:
        limits: {cpu: "2", memory: 4Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: train-worker-0
  labels:
    moorage.dev/gang: train
  annotations:
    moorage.dev/gang-size: "3"
    moorage.dev/simulate-arrival: "60"
spec:
  schedulerName: moorage
  containers:
    - name: main
      image: registry.k8s.io/pause
      resources:
        limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "4"}
---
apiVersion: v1
kind: Pod
metadata:
  name: train-worker-1
  labels:
    moorage.dev/gang: train
  annotations:
    moorage.dev/gang-size: "3"
    moorage.dev/simulate-arrival: "60"
spec:
  schedulerName: moorage
  containers:
    - name: main
      image: registry.k8s.io/pause
      resources:
        limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "4"}
---
apiVersion: v1
kind: Pod
metadata:
  name: too-big
spec:
  schedulerName: moorage
  containers:
    - name: main
      image: registry.k8s.io/pause
      resources:
        limits: {cpu: "8", nvidia.com/gpu: "8"}
