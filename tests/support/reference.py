"""Kubernetes' filters, written plainly and with no cache, to hold the planner against.

The differential test holds these, in turn, against kube-scheduler.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from moorage.core.api import Taint


@dataclass
class World:
    nodes: dict
    # Pods that hold room.
    placed: list
    namespace_labels: dict

    @classmethod
    def of(cls, state):
        """Read the facts of a state, and none of its indexes."""
        pods = (replace(pod, node=pod.node or state.assumed.get(key, "")) for key, pod in state.pods.items())
        labels = {name: namespace.labels for name, namespace in state.objects("Namespace").items()}
        return cls(dict(state.nodes.items()), [pod for pod in pods if pod.node and not pod.finished], labels)

    def with_pod(self, pod, node):
        return World(self.nodes, [*self.placed, replace(pod, node=node)], self.namespace_labels)

    def admits(self, pod, name):
        node = self.nodes[name]
        return (
            tolerates(pod, node)
            and (not node.unschedulable or Taint("node.kubernetes.io/unschedulable", "NoSchedule").tolerated_by(pod))
            and wants(pod, node)
            and self.has_room(pod, node)
            and self._has_ports(pod, node)
            and self._has_company(pod, node)
            and not self._is_shunned(pod, node)
            and all(self._is_even(pod, node, constraint) for constraint in pod.spread if constraint.required)
        )

    def can_start(self, pods, count):
        """Try every choice of so many of the pods, in every order, on all nodes."""
        seen = set()

        def search(world, placed):
            if len(placed) >= count:
                return True
            moves = ((pod, node) for pod in pods if pod.name not in dict(placed) for node in self.nodes)
            for pod, node in moves:
                after = placed | {(pod.name, node)}
                if after not in seen and world.admits(pod, node):
                    seen.add(after)
                    if search(world.with_pod(pod, node), after):
                        return True
            return False

        return len(pods) >= count and search(self, frozenset())

    def has_room(self, pod, node):
        here = [other for other in self.placed if other.node == node.name]
        return all(
            sum(other.requests.get(name, 0) for other in here) + amount <= node.allocatable.get(name, 0)
            for name, amount in pod.requests.items()
        )

    def _has_ports(self, pod, node):
        taken = [port for other in self.placed if other.node == node.name for port in other.host_ports]
        return not any(
            (a.port, a.protocol) == (b.port, b.protocol) and len({a.address, b.address} - {"0.0.0.0"}) < 2
            for a in pod.host_ports
            for b in taken
        )

    def _domain(self, pod, key):
        return self.nodes[pod.node].labels.get(key) if pod.node in self.nodes else None

    def _beside(self, other, node, key):
        return key in node.labels and self._domain(other, key) == node.labels[key]

    def _selects(self, term, pod):
        return term.selects(pod, self.namespace_labels.get(pod.namespace, {}))

    def _has_company(self, pod, node):
        terms = [term for term in pod.affinity if term.weight is None and not term.anti]
        keys = [term.topology_key for term in terms]
        if not all(key in node.labels for key in keys):
            return False
        company = [other for other in self.placed if terms and all(self._selects(term, other) for term in terms)]
        if all(any(self._beside(other, node, key) for other in company) for key in keys):
            return True
        nobody_yet = all(self._domain(other, key) is None for other in company for key in keys)
        return nobody_yet and all(self._selects(term, pod) for term in terms)

    def _is_shunned(self, pod, node):
        return any(
            term.anti
            and term.weight is None
            and self._selects(term, target)
            and self._beside(other, node, term.topology_key)
            for other in self.placed
            for owner, target in ((pod, other), (other, pod))
            for term in owner.affinity
        )

    def _is_even(self, pod, node, constraint):
        keys = [each.topology_key for each in pod.spread if each.required]
        if not all(key in node.labels for key in keys):
            return False
        selector, counts = constraint.selector, {}
        for candidate in self.nodes.values():
            if not all(key in candidate.labels for key in keys):
                continue
            if (constraint.honor_node_affinity and not wants(pod, candidate)) or (
                constraint.honor_taints and not tolerates(pod, candidate)
            ):
                continue
            peers = (
                other for other in self.placed if other.node == candidate.name and other.namespace == pod.namespace
            )
            count = sum(
                bool(selector and selector.requirements and selector.matches(other.labels))
                for other in peers
                if not other.terminating
            )
            domain = candidate.labels[constraint.topology_key]
            counts[domain] = counts.get(domain, 0) + count
        lowest = min(counts.values()) if len(counts) >= constraint.min_domains else 0
        itself = bool(selector and selector.matches(pod.labels))
        return counts.get(node.labels[constraint.topology_key], 0) + itself - lowest <= constraint.max_skew


def tolerates(pod, node):
    return all(taint.effect == "PreferNoSchedule" or taint.tolerated_by(pod) for taint in node.taints)


def wants(pod, node):
    return pod.node_terms is None or any(
        all(each.accepts(node.labels.get(each.key)) for each in term.match_expressions)
        and all(each.accepts(node.name) for each in term.match_fields)
        for term in pod.node_terms
    )
