# Three departments share 24 H100s and 8 L4s. Each team has a namespace, and only that may use its queue.
apiVersion: moorage.dev/v1alpha1
kind: Pool
metadata: {name: h100}
spec:
  nodeLabels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
---
apiVersion: moorage.dev/v1alpha1
kind: Pool
metadata: {name: l4}
spec:
  nodeLabels: {nvidia.com/gpu.product: NVIDIA-L4}
---
# Research trains for days. Its users take turns, and none holds more than 16 GPUs.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: research}
spec:
  order: FairByUser
  perUser:
    limit: {nvidia.com/gpu: 16}
  timeLimit: {default: 12h, max: 3d}
  maxGracePeriod: 5m
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: vision}
spec:
  parent: research
  namespaces: [vision]
  pools:
    h100:
      guarantee: {nvidia.com/gpu: 8}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: language}
spec:
  parent: research
  namespaces: [language]
  pools:
    h100:
      guarantee: {nvidia.com/gpu: 16}
---
# Product serves models on the L4s, with no time limit.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: product}
spec:
  limit: {nvidia.com/gpu: 8}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: serving}
spec:
  parent: product
  namespaces: [serving]
  pools:
    l4:
      guarantee: {nvidia.com/gpu: 4}
---
# Teaching has no guarantee. It borrows 8 GPU-hours a day, in short jobs, one at a time for each student.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: teaching}
spec:
  budget:
    period: Day
    hours: {nvidia.com/gpu: 8}
  timeLimit: {default: 2h, max: 2h}
  perUser: {maxRunning: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: course}
spec:
  parent: teaching
  namespaces: [course]
---
apiVersion: v1
kind: Namespace
metadata:
  name: vision
  labels: {moorage.dev/default-queue: vision, moorage.dev/require-queue: "true"}
---
apiVersion: v1
kind: Namespace
metadata:
  name: language
  labels: {moorage.dev/default-queue: language, moorage.dev/require-queue: "true"}
---
apiVersion: v1
kind: Namespace
metadata:
  name: serving
  labels: {moorage.dev/default-queue: serving, moorage.dev/require-queue: "true"}
---
apiVersion: v1
kind: Namespace
metadata:
  name: course
  labels: {moorage.dev/default-queue: course, moorage.dev/require-queue: "true"}
