apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: solvers.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Solver, plural: solvers}
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {status: {}}
    schema:
      openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
