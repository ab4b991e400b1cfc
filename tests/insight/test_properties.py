"""What the answers promise, held against a simulation that goes on from the same moment with real manifests."""

import math
import random
from collections import Counter
from dataclasses import replace
from datetime import datetime
from functools import partial, reduce
from itertools import islice

from msgspec.structs import replace as changed

from moorage.adapters.testing.scenario import manifests
from moorage.core.api import parse_seconds
from moorage.core.events import Admit, Bind, Evict, Observed
from moorage.core.insight.context import DeadlinePlanner
from moorage.core.insight.forecast import explain as explain_module
from moorage.core.insight.questions import AskExplanation, AskWhatIf, AskWorkloads
from moorage.core.model.pod import Cause
from moorage.core.planning.planner import Planner
from tests.support.insight import arrivals_of, logged
from tests.support.scene import default_policy
from tests.support.seeds import seeds
from tests.support.worlds import ASKED_AT, World, background, random_work

# Victims leave within it.
SOON = 90.0


class Sequel:
    """Goes on with a simulation, and notes by name when each work starts, and which is evicted."""

    def __init__(self, log):
        self.simulation = log.simulation
        self.simulation.listener, self.simulation.now = self, ASKED_AT
        self._starts, self.evicted = {}, set()

    def saw(self, record, before, after):
        match event := record.event:
            case Bind(bindings=places) | Admit(places=places):
                for place in places:
                    self._starts.setdefault((work_of(place.pod), place.pod), record.time)
            case Evict() if event.hold:
                for key in ((work_of(each.pod), each.pod) for each in event.victims):
                    if self._starts.get(key) == record.time:
                        del self._starts[key]
                    else:
                        self.evicted.add(key[0])

    def add(self, *objects):
        """Only they arrive, and not what decoding them needs."""
        needed = {each.object.key for each in arrivals_of(background(), self.simulation.policy)} | {"default"}
        arrivals = arrivals_of([background(), *objects], self.simulation.policy)
        self.simulation.expect(each for each in arrivals if each.object.key not in needed)

    def starts(self, until=math.inf):
        self.simulation.settle()
        for _ in self.simulation.running(until):
            pass
        return {work: time for (work, _), time in sorted(self._starts.items(), key=lambda item: -item[1])}


def work_of(pod):
    return pod.partition("/")[2].replace(":", "-").partition("-")[0]


def at_the_time(objects):
    return [each.arrives(ASKED_AT) for each in objects]


def explanations(log, world):
    for row in log.ask(AskWorkloads(state="Waiting"))["items"]:
        work = world.works[row["workload"]["name"]]
        yield work, log.ask(AskExplanation(namespace="default", kind=work.kind, name=work.name))


def seconds(time):
    return time and datetime.fromisoformat(time).timestamp()


def make(work, change, world, sequel):
    """As its user or an administrator would, from the words of the API's manual."""
    action, target, value = change["action"], change.get("target"), change.get("value")
    quota_fields = {"RaiseLimit": "limit", "RaiseQuota": "guarantee", "RaiseMaxRunning": "most_running"}
    if action in quota_fields:
        sequel.add(at_the_time(replace(world.quotas[target], **{quota_fields[action]: int(value)}).manifests()))
    elif action == "AddNodes":
        names = (f"{target}-new-{at + 1}" for at in range(int(value)))
        sequel.add(at_the_time(replace(world.machines[target], name=name).manifest() for name in names))
    elif action == "Uncordon":
        sequel.add(at_the_time([replace(world.machines[target], cordoned=False).manifest()]))
    elif action in ("SetQueue", "SetTimeLimit", "SetGangSize"):
        edit(work, sequel, action, value)
    else:
        fields = {
            "LowerRequest": {"cpu": value} if change.get("resource") == "cpu" else {"gpus": value},
            "Shrink": {"pods": int(value) if action == "Shrink" else 0},
            "DropNodeSelector": {"zone": ""},
            "Tolerate": {"tolerates": True},
            "SetPriorityClass": {"priority_class": value},
            "SetSchedulerName": {"scheduler": value},
        }
        for each in arrivals_of([background(), work.manifests()], sequel.simulation.policy):
            if each.object.namespace:
                sequel.simulation.purge(each.object.kind, each.object.key)
        sequel.add((work := replace(work, at=ASKED_AT, **fields[action])).manifests())
        sequel.simulation.arrive()
    return replace(work, queue=value) if action == "SetQueue" else work


def edit(work, sequel, action, value):
    field, key = {
        "SetQueue": ("labels", "queue"),
        "SetTimeLimit": ("annotations", "time-limit"),
        "SetGangSize": ("annotations", "gang-size"),
    }[action]
    if work.kind in ("job", "tfjob"):
        sequel.add(replace(work, at=ASKED_AT, limit=parse_seconds(value)).manifests())
        return
    for pod in [pod for key, pod in sequel.simulation.state.pods.items() if work_of(key) == work.name]:
        keys = {**getattr(pod, field), f"moorage.dev/{key}": value}
        sequel.simulation.record(Observed(changed(pod, **{field: keys})))


def test_each_suggested_change_starts_the_workload(tmp_path):
    played = seeds(14, in_ci=5)
    made = Counter()
    for seed in played:
        world = World.random(seed, endless=0.2, slips=0.5)
        with logged(tmp_path / str(seed), world.manifests(), policy=default_policy()) as log:
            told = list(explanations(log.run(ASKED_AT), world))
            anyway = Sequel(log).starts(ASKED_AT + SOON)
        for work, suggestion in ((work, each) for work, explanation in told for each in explanation["suggestions"]):
            assert work.name not in anyway
            with logged(tmp_path / f"{seed}-{made.total()}", world.manifests(), policy=default_policy()) as log:
                sequel = Sequel(log.run(ASKED_AT))
                reduce(partial(make, world=world, sequel=sequel), suggestion["changes"], work)
                assert work.name in sequel.starts(ASKED_AT + SOON), (seed, work, suggestion)
                assert bool(sequel.evicted) == bool(suggestion["evicts"]), (seed, work, suggestion)
            made.update(change["action"] for change in suggestion["changes"])
    assert len(made) >= len(played) * 5 // 7, made


def test_estimated_starts_are_the_simulated_ones(tmp_path, monkeypatch):
    played = seeds(20, in_ci=10)
    monkeypatch.setattr(explain_module, "_SUGGESTING_SECONDS", -1)
    estimated = 0
    for seed in played:
        world = World.random(seed)
        with logged(tmp_path / str(seed), world.manifests(), policy=default_policy()) as log:
            told = list(explanations(log.run(ASKED_AT), world))
            starts = Sequel(log).starts()
        for work, explanation in told:
            assert seconds(explanation["expectedStart"]) == starts.get(work.name), (seed, work, explanation)
            estimated += work.name in starts
    assert estimated > 2 * len(played)


def test_what_if_predicts_what_then_happens(tmp_path):
    played = seeds(40, in_ci=20)
    seen = Counter()
    for seed in played:
        world, rng = World.random(seed, endless=0.2), random.Random(seed)
        style, quota = rng.choice(list(world.works.values())).style, rng.choice(list(world.quotas.values()))
        work = replace(random_work(rng, "new", style, 0), priority_class=rng.choice(["", "top"]))
        machine = replace(world.machines["n0"], name="more")
        edited = replace(quota, guarantee=quota.guarantee + 3, limit=quota.limit + 4)
        objects = rng.choice([work.manifests(), work.manifests(), edited.manifests(), [machine.manifest()], []])
        drain = [] if objects else ["n0"]
        with logged(tmp_path / f"{seed}-anyway", world.manifests(), policy=default_policy()) as log:
            anyway = Sequel(log.run(ASKED_AT)).starts(ASKED_AT + SOON)
        with logged(tmp_path / str(seed), world.manifests(), policy=default_policy()) as log:
            before = log.run(ASKED_AT).simulation.state
            predicted = log.ask(AskWhatIf(manifests=list(manifests(objects)), drain=drain))
            assert log.ask(AskWorkloads())["asOf"]["seq"] == before.seq
            (sequel := Sequel(log)).add(at_the_time(objects))
            for name in drain:
                sequel.simulation.record(Observed(changed(before.nodes[name], unschedulable=True)))
                for pod in (before.pods[each.key] for each in before.loads[name].pods) if name in before.loads else ():
                    sequel.evicted.add(work_of(pod.key))
                    sequel.simulation.delete(pod, Cause("Drained", ""))
            starts = {name: time for name, time in sequel.starts(ASKED_AT + SOON).items() if name not in anyway}
            evicted, later = set(sequel.evicted), sequel.starts()

        def times(outcomes):
            return {each["workload"]["name"]: seconds(each["time"]) for each in outcomes}

        assert times(predicted["starts"]) == starts, (seed, predicted)
        assert times(predicted["evictions"]).keys() == evicted, (seed, predicted)
        if objects and "new" in str(objects[0].build()["metadata"]) and "new" not in starts:
            assert times(predicted["waits"])["new"] == later.get("new"), (seed, predicted)
        seen.update(name for name in ("starts", "evictions", "waits") if predicted[name])
    assert min(seen[name] for name in ("starts", "evictions", "waits")) > len(played) / 8, seen


def test_a_cache_that_goes_from_fork_to_fork_decides_as_a_new_one(tmp_path, monkeypatch):
    decide, decisions = DeadlinePlanner.decide, Counter()

    def checked(planner, state, now):
        decision = decide(planner, state, now)
        assert decision == Planner(planner.policy).decide(state, now)
        decisions[type(decision).__name__] += 1
        return decision

    monkeypatch.setattr(DeadlinePlanner, "decide", checked)
    for seed in (0, 2):
        world = World.random(seed)
        with logged(tmp_path / str(seed), world.manifests(), policy=default_policy()) as log:
            list(islice(explanations(log.run(ASKED_AT), world), 2))
    assert len(decisions) > 4, decisions
