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
    verbs: [get]
  - apiGroups: [""]
    resources: [events, pods/binding]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/status]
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
