"""The hooks and the view, as a third party meets them."""

from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from moorage.adapters.stores.sqlite import SqliteStore
from moorage.adapters.testing import NodeBuilder, PodBuilder, simulate
from moorage.adapters.testing.scenario import policy_with
from moorage.core import api
from moorage.core.config import LogConfig
from moorage.core.errors import MoorageError
from moorage.core.fold.snapshot import Snapshot
from moorage.core.replay import Replay
from tests.support.scene import Scene

NODES = [NodeBuilder(name).allocatable(cpu=4) for name in ("x", "y")]


def plugin(**contributions):
    hooks = {f"moorage_{hook}": api.hookimpl(lambda items=items: items) for hook, items in contributions.items()}
    return {"mine": SimpleNamespace(**hooks)}


def test_the_view_shows_placed_pods_and_a_gangs_tentative_ones():
    seen = {}

    def look(pod, nodes, view):
        def names(*arguments, **options):
            return [each.name for each in view.pods(*arguments, **options)]

        seen[pod.name] = {
            "all": names(),
            "by selector": names(api.Selector.parse("app=train")),
            "by predicate": names(where=lambda each: each.scheduler == "other"),
            "with affinity": names(with_affinity=True),
            "on x": [each.name for each in view.node("x").pods],
            "absent node": view.node("nowhere"),
            "counted": nodes.count_pods(api.PodQuery(selector=api.Selector.of({"app": "train"}))).tolist(),
            "free": dict(zip((info.node.name for info in nodes), nodes.free("cpu").tolist(), strict=True)),
            "allocation": view.allocation(pod),
            "workload": view.workload(pod).name,
        }

    member = (
        PodBuilder("a").gang("g", 3).label("app", "train").requests(cpu=1).node_selector("kubernetes.io/hostname", "x")
    )
    members = [member.on("x"), member.named("b").anti_affinity({"app": "web"}), member.named("c")]
    others = [PodBuilder("foreign").scheduler("other").on("y"), PodBuilder("done").on("y").phase("Succeeded")]
    simulate(NODES, members, others, plugins=plugin(scorers=[api.ArrayScorer(look)]))

    assert seen["c"] == {
        "all": ["a", "b", "foreign"],
        "by selector": ["a", "b"],
        "by predicate": ["foreign"],
        "with affinity": ["b"],
        "on x": ["a", "b"],
        "absent node": None,
        "counted": [2, 0],
        "free": {"x": 2000, "y": 4000},
        "allocation": api.Allocation(2, {"cpu": 2000, "pods": 2}),
        "workload": "g",
    }


def test_a_plugin_cannot_spoil_the_planners_arrays():
    def scribble(pod, nodes, view):
        nodes.allocatable("cpu")[:] = 10**6
        nodes.requested("cpu")[:] = 0

    result = simulate(
        NODES, PodBuilder("p").requests(cpu=3).replicas(3), plugins=plugin(scorers=[api.ArrayScorer(scribble)])
    )
    assert list(result.nodes.values()) == ["x", "y", None]


def test_a_plain_scorer_sees_only_nodes_that_passed_and_is_normalised_over_them():
    def per_gpu(pod, info, view):
        return info.node.allocatable["cpu"] // info.node.allocatable["nvidia.com/gpu"]

    scorer = api.Scorer(per_gpu, reads=(), depends=api.Depends.NODE, normalize=api.normalize, weight=9)
    cluster = [
        NodeBuilder("cpu"),
        NodeBuilder("lean").allocatable(cpu=1, gpus=1),
        NodeBuilder("rich").allocatable(cpu=8, gpus=2),
    ]
    assert simulate(cluster, PodBuilder("p").requests(gpus=1), plugins=plugin(scorers=[scorer]))["p"].node == "rich"


def test_the_config_file_weighs_scorers():
    likes_y = plugin(scorers=[api.Scorer(lambda pod, info, view: api.MAX_SCORE * (info.node.name == "y"))])
    pod = PodBuilder("p").node_affinity("kubernetes.io/hostname", "In", ["x"], weight=1)
    assert simulate(NODES, pod, plugins=likes_y)["p"].node == "x"
    assert simulate(NODES, pod, plugins=likes_y, config={"plugins": {"mine": {"weight": 3}}})["p"].node == "y"


def test_the_config_file_orders_plugins():
    by_name_backwards = plugin(orders=[api.Order(lambda workload: -ord(workload.name))])
    objects = [NodeBuilder("n").allocatable(pods=1), PodBuilder("a").priority(1), PodBuilder("b")]
    assert simulate(objects, plugins=by_name_backwards)["a"].node == "n"
    config = {"order": ["mine"], "plugins": {"preemption": {"enabled": False}}}
    assert simulate(objects, plugins=by_name_backwards, config=config)["b"].node == "n"


def test_a_plugin_may_be_off_until_the_config_file_enables_it():
    optional = plugin(
        about=api.About(enabled=False), prechecks=[api.Precheck(lambda pod, view: api.Cause("Closed", "today"))]
    )
    assert simulate(NODES, PodBuilder("p"), plugins=optional)["p"].node == "x"
    assert (
        simulate(NODES, PodBuilder("p"), plugins=optional, config={"plugins": {"mine": {"enabled": True}}})["p"].reason
        == "Closed"
    )


def failing(answer):
    """Give a rule that behaves, unless it is asked about the pod or workload named `bad`."""

    def rule(subject, *rest):
        if subject.name == "bad":
            raise KeyError("oops")
        return answer

    return rule


def wrong(answer, otherwise=None):
    return lambda subject, *rest: answer if subject.name == "bad" else otherwise


def built(struct, **fields):
    return lambda subject, *rest: struct(**fields) if subject.name == "bad" else None


FAULTS = {
    "grouper": plugin(groupers=[api.Grouper(failing(None))]),
    "order": plugin(orders=[api.Order(failing(0))]),
    "precheck": plugin(prechecks=[api.Precheck(failing(None))]),
    "when": plugin(filters=[api.Filter(lambda *_: None, when=failing(True))]),
    "filter": plugin(filters=[api.Filter(failing(None))]),
    "array filter": plugin(filters=[api.ArrayFilter(failing([]))]),
    "scorer": plugin(scorers=[api.Scorer(failing(0))]),
    "array scorer": plugin(scorers=[api.ArrayScorer(failing(None))]),
    "a grouper's text": plugin(groupers=[api.Grouper(wrong("g"))]),
    "an order's text": plugin(orders=[api.Order(wrong("first", 0))]),
    "a precheck's boolean": plugin(prechecks=[api.Precheck(wrong(False))]),
    "a filter's boolean": plugin(filters=[api.Filter(wrong(False))]),
    "a list of pod sets": plugin(groupers=[api.Grouper(built(api.Membership, kind="k", name="n", pod_sets=[]))]),
    "a minimum as text": plugin(groupers=[api.Grouper(built(api.Membership, kind="k", name="n", minimum="2"))]),
    "a number as a message": plugin(prechecks=[api.Precheck(built(api.Cause, reason="Held", message=42))]),
    "a number as a reason": plugin(filters=[api.Filter(built(api.Refusal, reason=42))]),
    "changing a pod": plugin(
        prechecks=[api.Precheck(lambda pod, view: pod.requests.clear() if pod.name == "bad" else None)]
    ),
    "changing a node": plugin(
        filters=[api.Filter(lambda pod, info, view: info.node.labels.clear() if pod.name == "bad" else None)]
    ),
    "changing a load": plugin(
        filters=[api.Filter(lambda pod, info, view: info.requested.update(cpu=1) if pod.name == "bad" else None)]
    ),
    "a short mask": plugin(filters=[api.ArrayFilter(wrong([(api.Refusal("no"), np.array([True]))], []))]),
    "an array filter's text": plugin(filters=[api.ArrayFilter(wrong([("no", np.array([True, True]))], []))]),
    "a fractional score": plugin(scorers=[api.Scorer(wrong(0.5, 0))]),
    "fractional scores": plugin(scorers=[api.ArrayScorer(wrong(np.array([0.5, 0.5])))]),
}


@pytest.mark.parametrize("faulty", FAULTS.values(), ids=FAULTS)
def test_a_faulty_plugin_fails_closed_for_one_workload_by_name(faulty):
    result = simulate(NODES, PodBuilder("bad"), PodBuilder("good"), plugins=faulty)
    assert result.nodes == {"bad": None, "good": "x"}
    assert result["bad"].reason == "SchedulerError"
    assert result["bad"].message.startswith("plugin mine failed: ")


def test_a_plugin_that_fails_halfway_through_a_gang_leaves_no_trace():
    members = [PodBuilder(name).gang("g", 2).requests(cpu=4) for name in ("a", "bad")]
    later = PodBuilder("later").requests(cpu=4).arrives(1).replicas(2)
    result = simulate(NODES, members, later, plugins=plugin(scorers=[api.Scorer(failing(0), reads=("name",))]))
    assert result.nodes == {"a": None, "bad": None, "later-0": "x", "later-1": "y"}


def test_a_plugin_gets_the_fields_that_it_asks_for():
    fields = [api.Field(api.POD, "spec.containers.image"), api.Field(api.NODE, "status.images.names")]

    def has_image(pod, info, view):
        return api.MAX_SCORE * (pod.extra["spec.containers.image"] in info.node.extra.get("status.images.names", []))

    warm = NODES[1].merge({"status": {"images": [{"names": ["registry.k8s.io/pause"]}]}})
    assert (
        simulate(NODES[0], warm, PodBuilder("p"), plugins=plugin(fields=fields, scorers=[api.Scorer(has_image)]))[
            "p"
        ].node
        == "y"
    )


class Closure(msgspec.Struct, frozen=True):
    nodes: tuple[str, ...]


CLOSURE = api.Kind("example.com/v1", "Closure", "closures", schema=Closure, namespaced=False)


def test_a_change_to_a_kind_that_a_rule_uses_voids_its_answers_and_wakes_waiting_pods():
    def check(pod, info, view):
        return (
            api.Refusal("node(s) were closed")
            if any(info.node.name in each.body.nodes for each in view.objects(CLOSURE))
            else None
        )

    rule = api.Filter(check, reads=(), depends=api.Depends.NODE, uses=(CLOSURE,))
    closure = {"apiVersion": "example.com/v1", "kind": "Closure", "metadata": {"name": "c"}}
    scene = Scene(
        NODES,
        closure | {"nodes": ["x", "y"]},
        PodBuilder("p"),
        policy=policy_with(plugins=plugin(kinds=[CLOSURE], filters=[rule])),
    )
    assert scene.plan() == {}
    scene.add(closure | {"nodes": ["x"]})
    assert scene.plan() == {"p": "y"}


class History(msgspec.Struct, frozen=True):
    used: frozenset[str] = frozenset()


def test_a_slice_is_folded_consulted_and_saved_in_snapshots(tmp_path):
    def remember(history, record):
        if isinstance(record.event, api.Bind):
            return History(history.used | {binding.node for binding in record.event.bindings})
        return history

    def once_only(pod, info, view):
        return api.Refusal("node(s) had been used") if info.node.name in view.slice(owned).used else None

    owned = api.StateSlice("history", type=History, initial=History(), reduce=remember)
    rule = api.Filter(once_only, reads=(), depends=api.Depends.NODE, uses=(owned,))
    scene = Scene(
        NODES, PodBuilder("p").replicas(3), policy=policy_with(plugins=plugin(slices=[owned], filters=[rule]))
    )
    assert scene.plan() == {"p-0": "x", "p-1": "y"}

    with SqliteStore.for_writing(tmp_path, LogConfig()) as store:
        store.save(Snapshot.of(scene.state))
        assert Replay(store, lambda _: scene.policy).run().slices["history"] == History(frozenset("xy"))


def test_a_slice_is_replayed_from_what_the_controller_resumed_with():
    owned = api.StateSlice("seen", type=History, initial=History(), reduce=lambda value, record: value)
    scene = Scene(policy=policy_with(plugins=plugin(slices=[owned])))
    scene.record(api.Started(scene.policy.record, slices={"seen": {"used": ["x"]}}))
    assert scene.state.slices["seen"] == History(frozenset("x"))


def test_a_slice_that_cannot_be_encoded_costs_only_itself(caplog):
    odd = api.StateSlice("odd", type=int, initial=0, reduce=lambda value, record: np.int64(1))
    sound = api.StateSlice("sound", type=int, initial=0, reduce=lambda value, record: 7)
    assert Snapshot.of(Scene(policy=policy_with(plugins=plugin(slices=[odd, sound]))).state).slices == {"sound": 7}
    assert caplog.messages == ["a slice cannot be saved"]


def test_a_rule_that_reads_the_workload_is_asked_again_when_only_that_changes():
    def urgent_only(pod, info, view):
        return None if view.workload(pod).priority else api.Refusal("node(s) were for urgent work")

    member = PodBuilder("a").gang("g", 1)
    scene = Scene(NODES, member, policy=policy_with(plugins=plugin(filters=[api.Filter(urgent_only)])))
    assert scene.plan() == {}
    scene.add(member.named("b").priority(1).gate("later"))
    assert scene.plan() == {"a": "x"}


def test_a_hook_without_its_decorator_is_not_passed_over_in_silence():
    with pytest.raises(MoorageError, match="moorage_filters lacks the decorator @hookimpl"):
        policy_with(plugins={"mine": SimpleNamespace(moorage_filters=list)})


def test_a_reducer_that_raises_stops_nothing(caplog):
    owned = api.StateSlice("broken", type=int, initial=0, reduce=lambda value, record: 1 // 0)
    assert simulate(NODES, PodBuilder("p"), plugins=plugin(slices=[owned]))["p"].node == "x"
    assert {record.plugin for record in caplog.records} == {"mine"}


@pytest.mark.parametrize(
    ("contributions", "message"),
    [
        ({"filtres": []}, "unknown hook 'moorage_filtres'"),
        ({"filters": [print]}, "moorage_filters must give Filter or ArrayFilter"),
        ({"filters": [api.Filter(print, reads=("toleration",))]}, "did you mean tolerations"),
        ({"filters": [api.Filter(print, reads="labels")]}, "is a comma missing"),
        ({"kinds": [api.Kind("v1", "Secret", "secrets")]}, "Secrets may not be watched"),
        (
            {"kinds": [api.Kind("v1", "PersistentVolume", "persistentvolumes", schema=api.Cause)]},
            "already watched with another schema",
        ),
        ({"fields": [api.Field(api.POD, "spec.containers.env.value")]}, "env values or commands"),
        ({"fields": [api.Field(api.POD, "spec.containers")]}, "env values or commands"),
        ({"fields": [api.Field(CLOSURE, "nodes")]}, "Closure.example.com is not watched"),
    ],
)
def test_a_mistaken_plugin_is_refused_at_start_up_by_name(contributions, message):
    with pytest.raises(MoorageError, match=f"plugin mine cannot start: .*{message}"):
        policy_with(plugins=plugin(**contributions))
