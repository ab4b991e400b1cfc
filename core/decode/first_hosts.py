"""`moorage.dev/first-hosts`: machines for an Indexed Job's first pods, which its one template cannot tell apart."""

from msgspec.structs import replace

from moorage.core.model.pod import Pod
from moorage.core.model.selectors import NodeTerm, Requirement

FIRST_HOSTS = "moorage.dev/first-hosts"

_INDEX = "batch.kubernetes.io/job-completion-index"
_ELEMENT_SIZE = "moorage.dev/element-size"


def on_first_host(pod: Pod) -> Pod:
    """Narrow the pod's node affinity to the hostname that the list has at its index, or its index in an element."""
    if not (listed := pod.annotations.get(FIRST_HOSTS)) or not (index := pod.labels.get(_INDEX, "")).isdecimal():
        return pod
    size = pod.annotations.get(_ELEMENT_SIZE, "")[:9]
    place = int(index[:9]) % (int(size) if size.isdecimal() and int(size) else 10**9)
    if not (host := listed.split(",")[place : place + 1]):
        return pod
    wanted = Requirement("kubernetes.io/hostname", "In", (host[0].strip(),))
    terms = (NodeTerm(),) if pod.node_terms is None else pod.node_terms
    narrowed = (NodeTerm((*each.match_expressions, wanted), each.match_fields) for each in terms)
    return replace(pod, node_terms=tuple(narrowed))
