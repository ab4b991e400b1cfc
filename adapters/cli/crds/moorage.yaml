apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.moorage.dev
spec:
  group: moorage.dev
  scope: Cluster
  names:
    kind: Queue
    plural: queues
    singular: queue
    shortNames: [mq]
    categories: [moorage]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Parent, type: string, jsonPath: .spec.parent}
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Running, type: integer, jsonPath: .status.running}
        - {name: Waiting, type: integer, jsonPath: .status.waiting}
        - {name: GPUs, type: string, jsonPath: '.status.allocated.nvidia\.com/gpu'}
        - {name: GPU Share, type: string, jsonPath: '.status.fairShare.nvidia\.com/gpu'}
        - {name: CPU, type: string, jsonPath: .status.allocated.cpu}
        - {name: CPU Share, type: string, jsonPath: .status.fairShare.cpu}
        - {name: Warning, type: string, jsonPath: '.status.warnings[0]'}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A share of the cluster. Pods join it with the label moorage.dev/queue.
          type: object
          properties:
            spec:
              type: object
              properties:
                parent:
                  description: The queue whose share this one divides with its siblings. Work goes to leaves only.
                  type: string
                guarantee: &guarantee
                  description: What it gets back at once when it needs it. An unlisted resource has no guarantee.
                  type: object
                  additionalProperties: &quantity
                    # With no type, 0.5 needs no quotes.
                    x-kubernetes-preserve-unknown-fields: true
                    minimum: 0
                    pattern: '^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$'
                limit: &limit
                  description: The most that it and the queues below it may hold. An unlisted resource has no limit.
                  type: object
                  additionalProperties: *quantity
                lendingLimit: &lendingLimit
                  description: How much of its idle guarantee others may use. Of an unlisted resource, all.
                  type: object
                  additionalProperties: *quantity
                pools:
                  description: Guarantees and limits within pools, by the name of the Pool.
                  type: object
                  additionalProperties:
                    type: object
                    properties:
                      guarantee: *guarantee
                      limit: *limit
                      lendingLimit: *lendingLimit
                weight:
                  description: Its part of what is left after guarantees. By default 1.
                  type: number
                  minimum: 0
                  maximum: 1000000
                priority:
                  description: Siblings of higher priority get what is left after guarantees first. By default 0.
                  type: integer
                  format: int32
                order:
                  description: How its workloads of one priority take turns. By default the parent's, or FIFO.
                  type: string
                  enum: [FIFO, StrictFIFO, Fair, FairByUser]
                state:
                  description: Draining starts no new workloads, and Closed no pods at all. Neither evicts.
                  type: string
                  enum: [Open, Draining, Closed]
                maxRunning:
                  description: How many workloads may run at once in and below it.
                  type: integer
                  minimum: 0
                namespaces:
                  description: The namespaces that may submit, beside those that namespaceSelector picks. With neither, all.
                  type: array
                  items: {type: string}
                namespaceSelector:
                  description: Picks, by their labels, namespaces that may submit.
                  type: object
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties: {type: string}
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, items: {type: string}}
                minRuntime:
                  description: How long its pods are safe from preemption, in seconds or as 1h30m. By default the parent's.
                  x-kubernetes-int-or-string: true
                preemption:
                  description: >-
                    Whom its workloads may evict: Always, WithinQueue, AcrossQueues, Never, or a plugin's own policy.
                    By default the parent's, or Always.
                  type: string
                preemptionTiming:
                  description: >-
                    Whether its workloads wait until an eviction is worth the work that it destroys. A guarantee never waits.
                    By default the parent's, or WhenWorthIt.
                  type: string
                  enum: [WhenWorthIt, Immediate]
                sharing:
                  description: "How its children share: Weighted, or a plugin's own policy. By default the parent's."
                  type: string
                timeLimit:
                  description: Time limits for its work, in seconds or as 1h30m. Each is by default the parent's.
                  type: object
                  properties:
                    default:
                      description: For work that has no moorage.dev/time-limit. By default the max.
                      x-kubernetes-int-or-string: true
                    max:
                      description: Work that asks for more does not start.
                      x-kubernetes-int-or-string: true
                maxGracePeriod:
                  description: >-
                    The most grace that its pods get at their time limit, or when another queue preempts them.
                    By default the parent's, or 10m.
                  x-kubernetes-int-or-string: true
                perUser:
                  description: What each user may have in and below it.
                  type: object
                  properties:
                    limit:
                      description: The most that one user may hold.
                      type: object
                      additionalProperties: *quantity
                    maxRunning:
                      description: How many workloads one user may run at once.
                      type: integer
                      minimum: 0
                budget:
                  description: The hours that work in and below it may use. Nothing that runs is stopped for it.
                  type: object
                  required: [period, hours]
                  properties:
                    period:
                      description: Of the UTC calendar. A week begins on Monday.
                      type: string
                      enum: [Day, Week, Month]
                    hours:
                      description: By resource, for each period.
                      type: object
                      additionalProperties: *quantity
                shard:
                  description: The shard that keeps its quota, and runs its work. By default the parent's, or the one with no name.
                  type: string
            status:
              type: object
              properties:
                state:
                  description: Open, Draining, Closed or Invalid, which it also takes from the queues above it.
                  type: string
                message:
                  description: Why it is invalid.
                  type: string
                warnings:
                  description: What looks wrong with it, though it works.
                  type: array
                  items: {type: string}
                budgetUsed:
                  description: The hours of this period that are spent, or promised to running work.
                  type: object
                  additionalProperties: {type: string}
                running:
                  description: The workloads that run in and below it.
                  type: integer
                waiting:
                  description: The workloads that have yet to start.
                  type: integer
                allocated: &allocated
                  description: What its pods hold, or have been promised.
                  type: object
                  additionalProperties: {type: string}
                pending: &pending
                  description: What its pending pods ask for, apart from those that waiting would never start.
                  type: object
                  additionalProperties: {type: string}
                fairShare: &fairShare
                  description: Its share of each resource, given what all queues want now.
                  type: object
                  additionalProperties: {type: string}
                pools:
                  description: The same figures for each pool that it uses or has quota in.
                  type: object
                  additionalProperties:
                    type: object
                    properties:
                      allocated: *allocated
                      pending: *pending
                      fairShare: *fairShare
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pools.moorage.dev
spec:
  group: moorage.dev
  scope: Cluster
  names:
    kind: Pool
    plural: pools
    singular: pool
    categories: [moorage]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Node Labels, type: string, jsonPath: .spec.nodeLabels}
        - {name: Maximum, type: string, jsonPath: .spec.scaling.maximum}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A set of nodes, such as those of one GPU model, in which queues can have quota.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [nodeLabels]
              properties:
                nodeLabels:
                  description: Its nodes are those that have all these labels.
                  type: object
                  additionalProperties: {type: string}
                scaling:
                  description: Says that an autoscaler can grow it, so that work is admitted before there are nodes.
                  type: object
                  required: [maximum]
                  properties:
                    maximum:
                      description: What all its nodes offer at its largest. List each kind of device that they have.
                      type: object
                      minProperties: 1
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                        minimum: 0
                        pattern: '^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$'
                    taints:
                      description: The taints that its new nodes will have.
                      type: array
                      items:
                        type: object
                        required: [key, effect]
                        properties:
                          key: {type: string}
                          value: {type: string}
                          effect: {type: string, enum: [NoSchedule, PreferNoSchedule, NoExecute]}
                    timeout:
                      description: How long admitted work waits for nodes before it is requeued. By default 15m.
                      x-kubernetes-int-or-string: true
            status:
              type: object
              properties:
                state:
                  description: Ready or Invalid.
                  type: string
                message:
                  description: Why it is invalid.
                  type: string
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: reservations.moorage.dev
spec:
  group: moorage.dev
  scope: Cluster
  names:
    kind: Reservation
    plural: reservations
    singular: reservation
    categories: [moorage]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Start, type: string, jsonPath: .spec.start}
        - {name: End, type: string, jsonPath: .spec.end}
        - {name: Queues, type: string, jsonPath: .spec.queues}
        - {name: Nodes, type: integer, jsonPath: .status.nodes}
        - {name: Message, type: string, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          description: Nodes that are kept for some queues, or for maintenance, between two times.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [start, end]
              x-kubernetes-validations:
                - {rule: self.start < self.end, message: its end must be after its start}
              properties:
                start:
                  description: Other work starts on its nodes only if its time limit ends by then.
                  type: string
                  format: date-time
                end:
                  description: From then on it has no effect.
                  type: string
                  format: date-time
                nodeLabels:
                  description: Its nodes are those that have all these labels. With none, all nodes.
                  type: object
                  additionalProperties: {type: string}
                queues:
                  description: The queues that may use its nodes, with those below them. With none it is maintenance.
                  type: array
                  items: {type: string}
            status:
              type: object
              properties:
                state:
                  description: Ready or Invalid.
                  type: string
                nodes:
                  description: How many nodes have its labels.
                  type: integer
                message:
                  description: What is wrong with it.
                  type: string
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: usagerecords.moorage.dev
spec:
  group: moorage.dev
  scope: Cluster
  names:
    kind: UsageRecord
    plural: usagerecords
    singular: usagerecord
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: One shard's usage in one UTC day. Moorage writes it, and `moorage usage --by` reads it.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [since, through]
              properties:
                shard: {type: string}
                since:
                  description: Where it begins, in seconds since the epoch.
                  type: number
                through:
                  description: Where it ends so far.
                  type: number
                gaps:
                  description: Pairs of such times, between which no controller watched.
                  type: array
                  items: {type: array, items: {type: number}}
                parents:
                  description: Each queue's parent on that day.
                  type: object
                  additionalProperties: {type: string}
                totals:
                  description: The resource-seconds, as JSON that is compressed with zlib.
                  type: string
                  format: byte
