# A job whose two pods each claim a large GPU, a plain request that gets the small one, and a claim that must wait.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: large-gpu}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            selectors:
              - cel: {expression: "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('40Gi')) >= 0"}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  parallelism: 2
  completions: 2
  template:
    metadata:
      labels: {moorage.dev/gang: train}
      annotations: {moorage.dev/gang-size: "2"}
    spec:
      schedulerName: moorage
      restartPolicy: Never
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: large-gpu}
      containers:
        - name: main
          image: pytorch/pytorch
          resources:
            claims: [{name: gpu}]
---
apiVersion: v1
kind: Pod
metadata:
  name: notebook
  annotations: {moorage.dev/simulate-arrival: "10"}
spec:
  schedulerName: moorage
  containers:
    - name: main
      image: pytorch/pytorch
      resources:
        limits: {nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: evaluate
  annotations: {moorage.dev/simulate-arrival: "5"}
spec:
  schedulerName: moorage
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: large-gpu}
  containers:
    - name: main
      image: pytorch/pytorch
      resources:
        claims: [{name: gpu}]
