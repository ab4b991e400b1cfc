"""On a full cluster few waiting units are tried again, and skipping the rest changes no decision."""

from dataclasses import replace

import pytest

from benchmarks.busy.load import DIALECTS, Load
from moorage.adapters.simulator.arrivals import to_arrivals
from moorage.adapters.testing import NodeBuilder, PodBuilder, QueueBuilder
from moorage.adapters.testing.scenario import manifests, policy_with, refuse
from moorage.core.planning import planner
from moorage.core.planning.planner import Planner
from moorage.core.planning.queue.retry_filter import RetryFilter
from moorage.core.planning.queue.supply import Supply
from moorage.core.simulation.manifest import manifests_of
from moorage.core.simulation.simulation import Simulation
from tests.support.scene import default_policy
from tests.support.seeds import seeds
from tests.support.shorthand import gpu_nodes, gpu_pod

SMALL = Load(nodes=12, queues=8, backlog=25, hours=1.5)


def history(load):
    """Return every decision, with its time."""
    decisions, policy = [], policy_with(load.config)

    class Listed(Simulation):
        def carry_out(self, decision):
            decisions.append((self.now, decision))
            super().carry_out(decision)

    arrivals = to_arrivals(manifests_of(manifests(load.everything()), "load"), policy, refuse)
    Listed(arrivals, policy, planner=Planner(policy)).run(until=load.hours * 3600)
    return decisions


def unfiltered(load, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RetryFilter, "add", lambda *arguments: False)
        return history(load)


@pytest.mark.parametrize("seed", [each + 1 for each in seeds(2, in_ci=1)])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_it_changes_no_decision(dialect, seed, monkeypatch):
    load = replace(SMALL, dialect=dialect, seed=seed, hours={"native": 1.5, "kueue-fair": 0.1}.get(dialect, 0.5))
    assert history(load) == unfiltered(load, monkeypatch)


def test_a_bound_that_is_too_tight_would_be_noticed(monkeypatch):
    expected = unfiltered(SMALL, monkeypatch)
    monkeypatch.setattr(Supply, "could_reclaim", lambda *arguments, **options: False)
    assert history(SMALL) != expected


@pytest.mark.parametrize("dialect", ["native", "kueue"])
def test_ten_times_the_backlog_is_not_tried_ten_times_as_often(dialect, monkeypatch):
    def retries_for_each_decision(backlog):
        times = []

        def run_cycle(ctx, real=planner.run_cycle):
            times.append(ctx.now)
            return real(ctx)

        with monkeypatch.context() as patch:
            patch.setattr(planner, "run_cycle", run_cycle)
            decisions = history(Load(nodes=16, backlog=backlog, hours=1.5, dialect=dialect))
        # By then each has been tried on arrival and once more for being starved.
        return sum(time > 900 for time in times) / sum(time > 900 for time, _ in decisions)

    assert retries_for_each_decision(300) < 3 * retries_for_each_decision(30)


class ComparedWithCold(Planner):
    """Asserts that a planner with no cache decides the same: at each step, and just before each next moment."""

    at_rest = None

    def decide(self, state, now):
        if self.at_rest and now > self.at_rest[1] + 0.01:
            assert Planner(self._policy).decide(self.at_rest[0], now - 0.005) is None
        decision = super().decide(state, now)
        assert Planner(self._policy).decide(state, now) == decision
        self.at_rest = (state, now) if decision is None else None
        return decision


OF_POOL = NodeBuilder("small").allocatable(cpu=64, gpus=4).label("pool", "x")
EDGE_CASES = {
    "the last cheaper victim begins to terminate": [
        *gpu_nodes(1),
        gpu_pod("low", 2).grace(300),
        gpu_pod("mid", 8).priority(5).arrives(3000),
        gpu_pod("high", 8).priority(9).arrives(4720),
        PodBuilder("blip").requests(cpu=1).priority(9).arrives(4890).runs_for(10),
    ],
    "a reservation holds quota and no node": [
        *gpu_nodes(2),
        OF_POOL,
        QueueBuilder("a").limit(gpus=8),
        gpu_pod("running", 4, "a").priority(9).on("n0"),
        gpu_pod("other", 4).on("small").runs_for(1100),
        gpu_pod("low", 8, "a").arrives(1),
        gpu_pod("high", 4, "a").priority(5).node_selector("pool", "x").arrives(1000),
    ],
    "a pod is slow to terminate": [
        *gpu_nodes(2),
        gpu_pod("low", 8),
        gpu_pod("slow", 8).priority(9).grace(7200).time_limit(36_000),
        gpu_pod("high", 8).priority(5).arrives(39_500),
    ],
}


@pytest.mark.parametrize("case", EDGE_CASES)
def test_a_cold_planner_agrees(case):
    policy = default_policy()
    arrivals = to_arrivals(manifests_of(manifests(EDGE_CASES[case]), "case"), policy, refuse)
    simulation = Simulation(arrivals, policy, planner=ComparedWithCold(policy)).run(until=50_000)
    assert simulation.member("default/high").pod.node
