# Research fills the node with an elastic gang. Ten minutes on, product takes back its half, and the gang goes on.
apiVersion: v1
kind: Pod
metadata:
  name: sweep-0
  labels: {moorage.dev/queue: research, moorage.dev/gang: sweep}
  annotations: {moorage.dev/gang-size: "2"}
spec:
  schedulerName: moorage
  containers: [{name: main, image: trainer, resources: {limits: {nvidia.com/gpu: 2}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: sweep-1
  labels: {moorage.dev/queue: research, moorage.dev/gang: sweep}
  annotations: {moorage.dev/gang-size: "2"}
spec:
  schedulerName: moorage
  containers: [{name: main, image: trainer, resources: {limits: {nvidia.com/gpu: 2}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: sweep-2
  labels: {moorage.dev/queue: research, moorage.dev/gang: sweep}
  annotations: {moorage.dev/gang-size: "2"}
spec:
  schedulerName: moorage
  containers: [{name: main, image: trainer, resources: {limits: {nvidia.com/gpu: 2}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: sweep-3
  labels: {moorage.dev/queue: research, moorage.dev/gang: sweep}
  annotations: {moorage.dev/gang-size: "2"}
spec:
  schedulerName: moorage
  containers: [{name: main, image: trainer, resources: {limits: {nvidia.com/gpu: 2}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: release
  labels: {moorage.dev/queue: product}
  annotations: {moorage.dev/simulate-arrival: 10m, moorage.dev/time-limit: 1h}
spec:
  schedulerName: moorage
  containers: [{name: main, image: trainer, resources: {limits: {nvidia.com/gpu: 4}}}]
