"""Kueue's topology-aware scheduling: domains, groups, slices, ranks and the gate."""

from moorage.adapters.testing import simulate
from tests.support.kueue import K, job, queue, roomy

GATE = f"{K}topology"


def test_a_gate_that_kueue_left_in_a_template_is_lifted_and_no_other():
    def gated(name, *gates):
        return job(name).template({"spec": {"schedulingGates": [{"name": each} for each in gates]}})

    result = simulate(roomy(), queue("q", 9), gated("j", GATE), gated("k", GATE, "example.com/own"))
    assert result.nodes == {"j-0": "big", "k-0": None}
