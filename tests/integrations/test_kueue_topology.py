"""Kueue's topology-aware scheduling: domains, groups, slices, ranks and the gate."""

from moorage.adapters.testing import NodeBuilder, TFJobBuilder, simulate
from tests.support.kueue import VERSION, K, flavor, job, priorities, queue, roomy, thing

GATE, HOSTNAME = f"{K}topology", "kubernetes.io/hostname"


def test_a_gate_that_kueue_left_in_a_template_is_lifted_and_no_other():
    def gated(name, *gates):
        return job(name).template({"spec": {"schedulingGates": [{"name": each} for each in gates]}})

    result = simulate(roomy(), queue("q", 9), gated("j", GATE), gated("k", GATE, "example.com/own"))
    assert result.nodes == {"j-0": "big", "k-0": None}


def racks(**sizes):
    """A queue whose flavor has racks of so many nodes, each of one CPU. Those of the rack `a` are a0, a1 and so on."""
    nodes = [node(f"{rack}{at}") for rack, size in sizes.items() for at in range(size)]
    levels = [{"nodeLabel": "rack"}, {"nodeLabel": HOSTNAME}]
    policy = {"withinClusterQueue": "LowerPriority"}
    topology = thing(VERSION, "Topology", "t", spec={"levels": levels})
    return [nodes, topology, flavor(topologyName="t"), queue("q", 99, preemption=policy), priorities(9)]


def node(name):
    return NodeBuilder(name).allocatable(cpu=1).label("rack", name[0]).label(HOSTNAME, name)


def two_roles(**more):
    asked = {f"{K}podset-required-topology": "rack", **more}
    tf = TFJobBuilder("t").replicas("PS", 2, annotations=asked).replicas("Worker", 3, annotations=asked)
    return tf.requests(cpu=1).queue("q")


def racks_of(result, prefix):
    return "".join(node[0] if node else "-" for name, node in sorted(result.nodes.items()) if name.startswith(prefix))


def test_each_role_has_a_rack_of_its_own_unless_they_are_a_group():
    grouped = two_roles(**{f"{K}podset-group-name": "g"})
    assert racks_of(simulate(racks(a=2, b=3, c=5), two_roles()), "t-") == "aabbb"
    assert racks_of(simulate(racks(a=2, b=3, c=5), grouped), "t-") == "ccccc"
    assert racks_of(simulate(racks(a=2, b=3), grouped), "t-") == "-----"


def test_a_job_preempts_for_a_rack_for_each_role():
    low = [job(f"low{at}", at=at) for at in range(6)]
    result = simulate(racks(a=2, b=3, c=1), low, two_roles().workload_priority_class("p9").arrives(10))
    assert racks_of(result, "t-") == "aabbb"
    assert len(result.evictions) == 5
