# What `moorage submit`, `sbatch` and the commands that follow jobs need. Bind it in a namespace:
#   kubectl create rolebinding ada --clusterrole moorage-submitter --user ada --namespace ml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorage-submitter
rules:
  - apiGroups: ["", batch, ray.io]
    resources: [pods, jobs, rayjobs, rayclusters]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # exec is for salloc and srun, and for signalling or requeueing a Slurm job that runs.
  - apiGroups: [""]
    resources: [pods/attach, pods/exec]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create, patch, delete]
  # For holding a Job, and for cancelling it or some elements of an array.
  - apiGroups: [batch]
    resources: [jobs, jobs/status]
    verbs: [patch]
  # For a Slurm job of several nodes, or one that copies variables.
  - apiGroups: [""]
    resources: [secrets, services]
    verbs: [create, delete]
  - apiGroups: ["", kueue.x-k8s.io]
    resources: [events, workloads]
    verbs: [list, watch]
  - apiGroups: ["", kjobctl.x-k8s.io, kueue.x-k8s.io]
    resources: [podtemplates, applicationprofiles, volumebundles, jobtemplates, rayjobtemplates, rayclustertemplates, localqueues]
    verbs: [get, list]
  # These have no namespace, so a RoleBinding does not give them. Without them, such a name goes unchecked.
  - apiGroups: [moorage.dev, kueue.x-k8s.io, scheduling.k8s.io]
    resources: [queues, workloadpriorityclasses, priorityclasses]
    verbs: [get, list]
