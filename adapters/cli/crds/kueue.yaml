# Unknown fields are kept, so that a setting that Moorage does not support is reported and not pruned.
# A version that is not stored is printed only together with a conversion webhook.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterqueues.kueue.x-k8s.io
spec:
  group: kueue.x-k8s.io
  scope: Cluster
  names: {kind: ClusterQueue, plural: clusterqueues, singular: clusterqueue, shortNames: [cq]}
  versions:
    - &stored
      name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Cohort, type: string, jsonPath: .spec.cohortName}
        - &strategy {name: Strategy, type: string, jsonPath: .spec.queueingStrategy, priority: 1}
        - &pending {name: Pending Workloads, type: integer, jsonPath: .status.pendingWorkloads}
        - &admitted {name: Admitted Workloads, type: integer, jsonPath: .status.admittedWorkloads, priority: 1}
      schema:
        openAPIV3Schema:
          description: Quota by flavor and resource, on which jobs are admitted.
          type: object
          properties:
            status: &open {type: object, x-kubernetes-preserve-unknown-fields: true}
            spec:
              <<: *open
              properties:
                resourceGroups: {type: array, items: *open}
                namespaceSelector:
                  <<: *open
                  description: The namespaces whose jobs it admits. Without it, none; with {}, all.
                queueingStrategy: {type: string, enum: [BestEffortFIFO, StrictFIFO], default: BestEffortFIFO}
                stopPolicy: {type: string, enum: [None, Hold, HoldAndDrain], default: None}
                preemption: *open
                flavorFungibility: *open
                fairSharing: *open
    - <<: *stored
      name: v1beta1
      storage: false
      deprecated: true
      additionalPrinterColumns: [{name: Cohort, type: string, jsonPath: .spec.cohort}, *strategy, *pending, *admitted]
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: localqueues.kueue.x-k8s.io
spec:
  group: kueue.x-k8s.io
  scope: Namespaced
  names: {kind: LocalQueue, plural: localqueues, singular: localqueue, shortNames: [queue, queues, lq]}
  versions:
    - &stored
      name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: ClusterQueue, type: string, jsonPath: .spec.clusterQueue}
        - {name: Pending Workloads, type: integer, jsonPath: .status.pendingWorkloads}
        - {name: Admitted Workloads, type: integer, jsonPath: .status.admittedWorkloads}
      schema:
        openAPIV3Schema:
          description: A namespace's way into a ClusterQueue. Jobs name it with the label kueue.x-k8s.io/queue-name.
          type: object
          properties:
            status: &open {type: object, x-kubernetes-preserve-unknown-fields: true}
            spec:
              <<: *open
              properties:
                clusterQueue:
                  type: string
                  maxLength: 253
                  x-kubernetes-validations: [{rule: self == oldSelf, message: it cannot be changed}]
                stopPolicy: {type: string, enum: [None, Hold, HoldAndDrain], default: None}
    - {<<: *stored, name: v1beta1, storage: false, deprecated: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: resourceflavors.kueue.x-k8s.io
spec:
  group: kueue.x-k8s.io
  scope: Cluster
  names: {kind: ResourceFlavor, plural: resourceflavors, singular: resourceflavor, shortNames: [flavor, flavors, rf]}
  versions:
    - &stored
      name: v1beta2
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: A set of nodes that quota is counted on.
          type: object
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                nodeLabels: {type: object, additionalProperties: {type: string}}
                nodeTaints: &list {type: array, items: {type: object, x-kubernetes-preserve-unknown-fields: true}}
                tolerations: *list
                topologyName: {type: string}
    - {<<: *stored, name: v1beta1, storage: false, deprecated: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cohorts.kueue.x-k8s.io
spec:
  group: kueue.x-k8s.io
  scope: Cluster
  names: {kind: Cohort, plural: cohorts, singular: cohort, shortNames: [co]}
  versions:
    - &stored
      name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          description: ClusterQueues and cohorts that lend each other quota.
          type: object
          properties:
            status: &open {type: object, x-kubernetes-preserve-unknown-fields: true}
            spec:
              <<: *open
              properties:
                parentName: {type: string}
                resourceGroups: {type: array, items: *open}
                fairSharing: *open
    - {<<: *stored, name: v1beta1, storage: false, deprecated: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: workloadpriorityclasses.kueue.x-k8s.io
spec:
  group: kueue.x-k8s.io
  scope: Cluster
  names:
    {kind: WorkloadPriorityClass, plural: workloadpriorityclasses, singular: workloadpriorityclass, shortNames: [wpc]}
  versions:
    - &stored
      name: v1beta2
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Value, type: integer, jsonPath: .value}
      schema:
        openAPIV3Schema:
          description: A priority for admission. Jobs name it with the label kueue.x-k8s.io/priority-class.
          type: object
          required: [value]
          properties:
            value: {type: integer, format: int32}
            description: {type: string}
    - {<<: *stored, name: v1beta1, storage: false, deprecated: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: topologies.kueue.x-k8s.io
spec:
  group: kueue.x-k8s.io
  scope: Cluster
  names: {kind: Topology, plural: topologies, singular: topology, shortNames: [topo]}
  versions:
    - &stored
      name: v1beta2
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: The node labels that divide a flavor's nodes, widest first.
          type: object
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              required: [levels]
              properties:
                levels:
                  type: array
                  minItems: 1
                  maxItems: 16
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
    - {<<: *stored, name: v1beta1, storage: false, deprecated: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: workloads.kueue.x-k8s.io
spec:
  group: kueue.x-k8s.io
  scope: Namespaced
  names: {kind: Workload, plural: workloads, singular: workload, shortNames: [kwl, kueueworkload, kueueworkloads]}
  versions:
    - &stored
      name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      selectableFields:
        - jsonPath: .status.admission.clusterQueue
      additionalPrinterColumns:
        - {name: Queue, type: string, jsonPath: .spec.queueName}
        - {name: Reserved in, type: string, jsonPath: .status.admission.clusterQueue}
        - {name: Admitted, type: string, jsonPath: ".status.conditions[?(@.type=='Admitted')].status"}
        - {name: Finished, type: string, jsonPath: ".status.conditions[?(@.type=='Finished')].status"}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: What a job asks for, and how its admission stands.
          type: object
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                queueName: {type: string}
                priority: {type: integer, format: int32}
                active:
                  description: Set it to false to stop the job and keep it from being admitted.
                  type: boolean
                  default: true
                maximumExecutionTimeSeconds: {type: integer, format: int32, minimum: 1}
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                admission:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    clusterQueue: {type: string}
                admissionChecks:
                  description: It is keyed, so that each check's controller can apply just its own entry.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    required: [name]
                    properties:
                      name: {type: string}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    required: [type]
                    properties:
                      type: {type: string}
    - {<<: *stored, name: v1beta1, storage: false, deprecated: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: admissionchecks.kueue.x-k8s.io
spec:
  group: kueue.x-k8s.io
  scope: Cluster
  names: {kind: AdmissionCheck, plural: admissionchecks, singular: admissioncheck}
  versions:
    - &stored
      name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Controller, type: string, jsonPath: .spec.controllerName}
        - {name: Active, type: string, jsonPath: ".status.conditions[?(@.type=='Active')].status"}
      schema:
        openAPIV3Schema:
          description: A controller that must agree before a job that has its quota may start.
          type: object
          properties:
            status: &open {type: object, x-kubernetes-preserve-unknown-fields: true}
            spec:
              <<: *open
              required: [controllerName]
              properties:
                controllerName: {type: string}
                parameters: *open
    - {<<: *stored, name: v1beta1, storage: false, deprecated: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: provisioningrequestconfigs.kueue.x-k8s.io
spec:
  group: kueue.x-k8s.io
  scope: Cluster
  names: {kind: ProvisioningRequestConfig, plural: provisioningrequestconfigs, singular: provisioningrequestconfig}
  versions:
    - &stored
      name: v1beta2
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: How an AdmissionCheck asks an autoscaler for a job's nodes.
          type: object
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              required: [provisioningClassName]
              properties:
                provisioningClassName: {type: string}
                parameters: {type: object, additionalProperties: {type: string}}
                managedResources: {type: array, items: {type: string}}
    - {<<: *stored, name: v1beta1, storage: false, deprecated: true}
