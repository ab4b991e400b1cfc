"""Finds out whether the cluster has an autoscaler of nodes.

An autoscaler adds nodes only for pods that exist, and a suspended job has none. So where there is one, a job must be
admitted on quota alone, or the cluster would never grow for it.
"""

from moorage.core.api import Kind, Lookup

_NAMESPACE, _NAME = "kube-system", "cluster-autoscaler-status"

# Cluster Autoscaler writes it for as long as it runs.
_STATUS: Kind[None] = Kind("v1", "ConfigMap", "configmaps", only=f"{_NAMESPACE}/{_NAME}", optional=True, bare=True)
_NODE_POOL: Kind[None] = Kind("karpenter.sh/v1", "NodePool", "nodepools", namespaced=False, optional=True, bare=True)

AUTOSCALER_KINDS = (_STATUS, _NODE_POOL)


def has_autoscaler(lookup: Lookup) -> bool:
    return bool(lookup.get(_STATUS, _NAME, _NAMESPACE) or lookup.all(_NODE_POOL))
