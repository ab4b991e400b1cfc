apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: labs.labshare.example.com}
spec:
  group: labshare.example.com
  scope: Cluster
  names: {kind: Lab, plural: labs}
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {status: {}}
    additionalPrinterColumns:
    - {name: Owned, type: integer, jsonPath: .spec.ownedGpus}
    - {name: Used, type: string, jsonPath: .status.usedGpus}
    - {name: Waiting, type: integer, jsonPath: .status.waiting}
    schema:
      openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: experiments.labshare.example.com}
spec:
  group: labshare.example.com
  scope: Namespaced
  names: {kind: Experiment, plural: experiments}
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {status: {}}
    additionalPrinterColumns:
    - {name: Lab, type: string, jsonPath: .spec.lab}
    - {name: Phase, type: string, jsonPath: .status.phase}
    - {name: Message, type: string, jsonPath: .status.message}
    schema:
      openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
