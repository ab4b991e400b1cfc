# On a cluster the webhook sets moorage.dev/user. Here it stands for whoever ran kubectl.
apiVersion: v1
kind: Pod
metadata:
  name: model-server
  namespace: serving
  annotations:
    moorage.dev/user: deployer
    moorage.dev/gpu-model: L4
    moorage.dev/preemptible: "false"
spec:
  schedulerName: moorage
  containers: [{name: main, image: example, resources: {limits: {nvidia.com/gpu: 4}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: sweep-1
  namespace: language
  annotations:
    moorage.dev/user: user-1
    moorage.dev/gpu-model: H100
    moorage.dev/simulate-runtime: 10h
spec:
  schedulerName: moorage
  containers: [{name: main, image: example, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: sweep-2
  namespace: language
  annotations:
    moorage.dev/user: user-1
    moorage.dev/gpu-model: H100
    moorage.dev/simulate-runtime: 10h
spec:
  schedulerName: moorage
  containers: [{name: main, image: example, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: sweep-3
  namespace: language
  annotations:
    moorage.dev/user: user-1
    moorage.dev/gpu-model: H100
    moorage.dev/simulate-runtime: 10h
spec:
  schedulerName: moorage
  containers: [{name: main, image: example, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: long-run
  namespace: language
  annotations:
    moorage.dev/user: user-2
    moorage.dev/gpu-model: H100
    moorage.dev/time-limit: 2d
    moorage.dev/simulate-arrival: 1h
    moorage.dev/simulate-runtime: 30h
spec:
  schedulerName: moorage
  containers: [{name: main, image: example, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: too-long
  namespace: language
  annotations:
    moorage.dev/user: user-2
    moorage.dev/gpu-model: H100
    moorage.dev/time-limit: 7d
    moorage.dev/simulate-arrival: 1h
spec:
  schedulerName: moorage
  containers: [{name: main, image: example, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: paper
  namespace: vision
  annotations:
    moorage.dev/user: user-3
    moorage.dev/gpu-model: H100
    moorage.dev/simulate-arrival: 27h
    moorage.dev/simulate-runtime: 10h
spec:
  schedulerName: moorage
  containers: [{name: main, image: example, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: homework-1
  namespace: course
  annotations:
    moorage.dev/user: student-1
    moorage.dev/gpu-model: L4
    moorage.dev/simulate-runtime: 2h
spec:
  schedulerName: moorage
  containers: [{name: main, image: example, resources: {limits: {nvidia.com/gpu: 3}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: homework-2
  namespace: course
  annotations:
    moorage.dev/user: student-2
    moorage.dev/gpu-model: L4
    moorage.dev/simulate-runtime: 2h
spec:
  schedulerName: moorage
  containers: [{name: main, image: example, resources: {limits: {nvidia.com/gpu: 3}}}]
