# What `moorage run` needs with the built-in plugins. A plugin that watches another kind also needs list and watch on it.
apiVersion: v1
kind: Namespace
metadata:
  name: moorage-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorage
  namespace: moorage-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorage
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, persistentvolumeclaims, persistentvolumes, pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete, get]
  - apiGroups: [""]
    resources: [events, pods/binding, pods/eviction]
    verbs: [create]
  - apiGroups: [""]
    resources: [nodes, pods/status]
    verbs: [patch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [moorage.dev]
    resources: [pools, queues]
    verbs: [list, watch]
  - apiGroups: [moorage.dev]
    resources: [pools/status, queues/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: moorage
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: moorage
subjects:
  - kind: ServiceAccount
    name: moorage
    namespace: moorage-system
