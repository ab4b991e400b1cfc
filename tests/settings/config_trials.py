"""For each key of the config file, a scenario, and how it ends under two or more values of that key."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder, simulate
from moorage.adapters.testing.scenario import policy_with
from moorage.adapters.webhook.identities import stamp
from moorage.adapters.webhook.reviews import User
from moorage.core.api import MetricSource
from moorage.core.control.informer import SchedulerConflictDetector
from moorage.core.framework.systems import System
from moorage.core.webhooks.submission import submit
from tests.settings.paths import UNSET
from tests.support import dialects as d
from tests.support import kueue as k
from tests.support.foreign import controlled
from tests.support.kueue_mirror import Mirrored
from tests.support.scene import Scene, decoded
from tests.support.shorthand import JOB, gang, gpu_nodes, gpu_pod, running, settings

PACKING, KUEUE = "plugins.packing.settings", "plugins.kueue.settings"
READINESS = f"{KUEUE}.waitForPodsReady"


class Trial(NamedTuple):
    outcome: Callable
    # Pairs of a value and its outcome.
    expected: list
    # The rest of the config.
    beside: dict = {}


def node(name, **resources):
    return NodeBuilder(name).allocatable(**resources)


def node_of_p(*objects):
    return lambda config: simulate(*objects, config=config)["p"].node


def eviction_times(*objects):
    return lambda config: [each.time for each in simulate(*objects, config=config).evictions]


def running_pods(*objects):
    return lambda config: running(simulate(*objects, config=config))


def is_suspended(config):
    """The job is one that an outside controller has made for a Workload of its own."""
    made = controlled(k.job("j").suspend(False).template({"metadata": {"labels": {f"{k.K}podset": "main"}}}))
    return Scene(made, policy=policy_with(config)).state.objects("Job.batch")["default/j"].job.suspended


def refuser(config):
    """The node is both tainted and too small."""
    result = simulate(node("n", cpu=1).taint("t"), PodBuilder("p").requests(cpu=2), config=config)
    return "taint" if "taint" in result["p"].message else "size"


def holds_at(time, config):
    """Two pods wait for two nodes whose pods have no time limit."""
    hogs = [gpu_pod(f"hog{at}", 8).on(f"n{at}") for at in range(2)]
    scene = Scene(gpu_nodes(2), hogs, gpu_pod("p", 8).replicas(2), policy=policy_with(config))
    for scene.now in (0, min(time, 600), time):
        scene.plan()
    return sum(bool(hold.nodes) for hold in scene.state.holds.values())


def racks_of_a_gang(config):
    racks = {"a": "wide", "b": "narrow", "c": "narrow", "d": "other"}
    nodes = [node(name, gpus=1).label("zone", "z").label("rack", rack) for name, rack in racks.items()]
    members = [each.topology(required="zone") for each in gang("g", 2)]
    return len({racks[name] for name in simulate(nodes, members, config=config).nodes.values()})


def noticed(labels, config):
    """Name the real schedulers that are found, with a pod of these labels in the namespace `elsewhere`."""
    conflicts = SchedulerConflictDetector(
        [each for _, each in policy_with(config).systems if isinstance(each, System)], ()
    )
    conflicts.see(decoded(PodBuilder("real", "elsewhere").merge({"metadata": {"labels": labels}})))
    return conflicts.appeared


def namespace_trial(system, labels):
    return Trial(partial(noticed, labels), [(UNSET, set()), ("elsewhere", {system})])


def identity_given_by_a_robot(config):
    pod = PodBuilder("p").scheduler("yunikorn").annotation(f"{d.Y}user.info", "ada").build()
    stamp(pod, None, User("robot"), policy_with(config))
    return pod["metadata"]["annotations"][f"{d.Y}user.info"]


def deadline_after_losing_a_pod(config):
    scene = Scene(k.roomy(), k.queue("q", 1), k.job("j"), policy=policy_with(config))
    scene.plan()
    (job,) = scene.state.objects("Job.batch").values()
    for scene.now, ready in ((10, True), (100, False)):
        scene.change(job, job=replace(job.job, suspended=False, ready=ready))
        scene.plan()
    return scene.planner.next_timer


def wait_of_an_urgent_gang(config):
    """The conf `mine` preempts, and Volcano's default does not."""
    conf = d.volcano_conf("enqueue, allocate, preempt", ["priority"]).merge({"metadata": {"name": "mine"}})
    scene = Scene(
        conf, d.node(cpu=1), d.priority_class("high", 9), d.volcano_gang("low", 1), policy=policy_with(config)
    )
    scene.plan()
    scene.add(d.priority_class("high", 9), d.volcano_gang("high", 1, priorityClassName="high"))
    scene.plan()
    return scene.cause("high-0").reason


def shape_trial(nodes, pod, harmless, strandable, **shape):
    """On `a`, which wins ties, the pod would leave a GPU that the second shape cannot use."""
    beside = settings("packing", strategy="fgd", mix=[[{"devices": 1, **shape}, 1]])
    return Trial(node_of_p(nodes, pod), [(harmless, "a"), (strandable, "b")], beside)


def requeuing_trial(expected, **again):
    """The job has the quota for two pods, and room for one."""
    setup = [node("n", cpu=1), k.flavor(), k.queue("q", 9), PodBuilder("clock").arrives(3000), k.job("j", pods=2)]
    readiness = {"timeout": 100, "requeuingStrategy": {"backoffLimitCount": 2, **again}}
    return Trial(eviction_times(setup), expected, k.kueue_settings(scalable=True, waitForPodsReady=readiness))


def start_behind_an_unready_job(config):
    jobs = [k.job("huge", 2), k.job("small", at=1)]
    return simulate(node("n", cpu=1), k.flavor(), k.queue("q", 9), jobs, config=config)["small-0"].started


def turns_trial(expected):
    """LocalQueue a has used 1 core for the last ten hours. Before that, b used 4 cores for as long."""

    def next_to_start(config):
        scope = {"admissionMode": "UsageBasedAdmissionFairSharing"}
        setup = [k.roomy(), k.cluster_queue("q", 4, admissionScope=scope), [k.local_queue(name, "q") for name in "ab"]]
        past = [k.job("early", 4, "b").runs_for(36_000), k.job("late", 1, "a", at=1).runs_for(36_000)]
        result = simulate(setup, past, k.job("a", 4, "a", at=2), k.job("b", 4, "b", at=40_000), config=config)
        return "a" if result.nodes.get("a-0") else "b"

    return Trial(next_to_start, expected, k.kueue_settings(admissionFairSharing={"usageHalfLifeTime": "1h"}))


def multiplier_trial(expected):
    """Ten jobs of two cores each, in a queue of 8 credits."""
    queue = k.queue("q", groups=[k.group(any=99), k.group("credits", credits=8)])
    beside = k.kueue_settings(resources={"transformations": [{"input": "cpu", "outputs": {"credits": 1}}]})
    jobs = [k.job(f"j{at}", 2) for at in range(10)]
    return Trial(running_pods(k.roomy(), k.flavor("credits"), queue, jobs), expected, beside)


def second_to_start(config):
    """The first job is requeued at 100, and may go again at 160. The quota is taken from 100 to 190."""
    setup = [node("n", cpu=1), k.flavor(), k.queue("q", 2), k.job("unready", pods=2), PodBuilder("clock").arrives(400)]
    others = [k.job("between", 1, at=1).runs_for(90), k.job("newer", pods=2, at=2)]
    return simulate(setup, others, config=config).evictions[1].name.partition("-")[0]


def is_gated(config):
    submit(pod := PodBuilder("p").label(f"{k.K}queue-name", "q").build(), {}, policy_with(config))
    return bool(pod["spec"].get("schedulingGates"))


def copied_label(config):
    scene = Mirrored(k.roomy(), k.queue("q", 1), k.job("j").label("team", "a"), policy=policy_with(config))
    scene.settle()
    return scene.workload("j")["metadata"]["labels"].get("team")


def series(name, config):
    """List the custom labels of each series of a gauge that is not 0."""
    queues = [each.label("team", "a").label("site", "b").annotation("cost", "c") for each in k.queue("q", 1)]
    scene = Scene(k.roomy(), queues, k.job("j").label("team", "d"), policy=policy_with(config))
    scene.plan()
    (source,) = (each for _, each in scene.policy.projectors if isinstance(each, MetricSource))
    samples = (
        each for each in source.gauges(scene.planner.view(scene.state)) if each.metric.name == name and each.value
    )
    pairs = (zip(each.metric.labels, each.labels, strict=True) for each in samples)
    return [{key: value for key, value in each if key.startswith("custom_")} for each in pairs]


def custom_label_trial(expected, **rule):
    beside = k.kueue_settings(metrics={"customLabels": [{"name": "team", **rule}]})
    return Trial(partial(series, "kueue_admitted_active_workloads"), expected, beside)


def exchange_trial(expected, **rule):
    """Ten jobs of a core each, in a queue of 6 cores and 8 credits."""
    queue = k.queue("q", groups=[k.group(any=6), k.group("credits", credits=8)])
    jobs = [k.job(f"j{at}") for at in range(10)]
    beside = k.kueue_settings(resources={"transformations": [{"input": "cpu", "outputs": {"credits": 2}, **rule}]})
    return Trial(running_pods(k.roomy(), k.flavor("credits"), queue, jobs), expected, beside)


LOCAL_SERIES = partial(series, "kueue_local_queue_resource_usage")
P = PodBuilder("p")
HALF_FULL = [node("a", cpu=4), node("b", cpu=4), PodBuilder("old").requests(cpu=2).on("b"), P.requests(cpu=1)]
CROSSED = [
    [node(name, cpu=10, memory="10Gi") for name in "ab"],
    PodBuilder("busy").requests(cpu=6).on("a"),
    PodBuilder("big").requests(memory="4Gi").on("b"),
    P.requests(cpu=1, memory="1Gi"),
]
SCATTERED = [gpu_nodes(2), [gpu_pod(f"p{at}").owner(JOB).on(f"n{at % 2}") for at in range(4)], gpu_pod("whole", 8)]
KAI_SCATTERED = [
    [d.node(name, gpus=2) for name in "mn"],
    [d.kai_queue("a", 2), d.kai_queue("q", 2), d.kai_pod("whole", gpus=2)],
    [d.kai_pod(name, "a").owner(JOB).on(name) for name in "mn"],
]
KAI_HALF = [d.node(gpus=1), d.kai_queue("q"), d.kai_group("g", 2), d.kai_pod("half", group="g").on("n")]
# Queue a has had all the GPUs for an hour when b asks for them.
KAI_LATECOMER = [
    [d.node(gpus=12), d.kai_queue("a"), d.kai_queue("b")],
    d.kai_pod("a", "a", gpus=3).replicas(4),
    d.kai_pod("b", "b", gpus=3).arrives(3600).replicas(4),
]
KAI_REMEMBERS = {"plugins": {"kai": {"settings": {"usageHalfLife": "1h"}}}}
SHARED = [[node(name, gpus=1).gpu_memory(1000) for name in "ab"], PodBuilder("old").gpu_fraction(0.3)]
MODELS = [node(name, gpus=1).label("model", name) for name in "ab"]
ONLY_A = [{"matchExpressions": [{"key": "model", "operator": "In", "values": ["a"]}]}]
COHORT = [
    [k.queue(name, 0, cohort="c", preemption={"reclaimWithinCohort": "Any"}) for name in "ab"],
    [k.roomy(), k.queue("idle", 3, cohort="c"), k.job("large", 3, "a"), k.job("small", 1, "b", at=5)],
]
LICENSED = [node("n", cpu=1, **{"example.com/licence": 1}), k.flavor(), k.queue("q", 1)]

TRIALS = {
    "schedulerNames": Trial(node_of_p(node("n"), P.scheduler("batch")), [(UNSET, None), (["batch"], "n")]),
    "plugins.taints.enabled": Trial(node_of_p(node("n").taint("t"), P), [(UNSET, None), (False, "n")]),
    "plugins.packing.weight": Trial(node_of_p(HALF_FULL), [(UNSET, "b"), (0, "a")]),
    "plugins.packing.settings": Trial(node_of_p(HALF_FULL), [(UNSET, "b"), ({"strategy": "spread"}, "a")]),
    "order": Trial(refuser, [(UNSET, "taint"), (["resources"], "size")]),
    "plugins.consolidation.settings.maxMoves": Trial(
        eviction_times(SCATTERED), [(UNSET, [0, 0]), (1, [])], settings("consolidation")
    ),
    "plugins.elastic.settings.releaseAfter": Trial(
        eviction_times(gpu_nodes(1), gpu_pod("half").gang("g", 2).on("n0")), [(UNSET, [60]), ("5m", [300]), (None, [])]
    ),
    f"{PACKING}.strategy": Trial(node_of_p(HALF_FULL), [("binpack", "b"), ("spread", "a")]),
    f"{PACKING}.weights": Trial(node_of_p(CROSSED), [(UNSET, "a"), ({"memory": 2}, "b")]),
    f"{PACKING}.mix[].cpu": shape_trial(
        [node("a", cpu=4, gpus=1), node("b", cpu=8, gpus=1)], P.requests(cpu=2), UNSET, 4000
    ),
    f"{PACKING}.mix[].memory": shape_trial(
        [node("a", memory="4Gi", gpus=1), node("b", memory="8Gi", gpus=1)], P.requests(memory="2Gi"), UNSET, 4096
    ),
    f"{PACKING}.mix[].devices": shape_trial([node("a", gpus=2), node("b", gpus=3)], P.requests(gpus=1), 1, 2),
    f"{PACKING}.mix[].thousandths": shape_trial(SHARED, P.gpu_fraction(0.3), 100, 600),
    f"{PACKING}.mix[].gpuMemory": shape_trial(SHARED, P.gpu_fraction(0.3), 100, 600, thousandths=0),
    f"{PACKING}.mix[].nodeTerms": shape_trial(MODELS, P.requests(gpus=1), UNSET, ONLY_A),
    "plugins.reservation.settings.after": Trial(partial(holds_at, 300), [(UNSET, 0), ("5m", 1)]),
    "plugins.reservation.settings.depth": Trial(partial(holds_at, 600), [(UNSET, 1), (2, 2)]),
    "plugins.reservation.settings.patience": Trial(
        partial(holds_at, 4200), [(UNSET, 2), ("1h", 0)], settings("reservation", depth=2)
    ),
    "plugins.topology.settings.levels": Trial(racks_of_a_gang, [(UNSET, 2), (["zone", "rack"], 1)]),
    "plugins.kai.settings.namespace": namespace_trial("kai", {"app": "kai-scheduler-default"}),
    "plugins.kai.settings.staleAfter": Trial(eviction_times(KAI_HALF), [(UNSET, [60]), ("5m", [300]), (None, [])]),
    "plugins.kai.settings.usageHalfLife": Trial(
        eviction_times(KAI_LATECOMER), [(UNSET, [3600] * 2), ("1m", [3600] * 4)]
    ),
    "plugins.kai.settings.usageWeight": Trial(
        eviction_times(KAI_LATECOMER), [(UNSET, [3600] * 2), (9, [3600] * 3)], KAI_REMEMBERS
    ),
    "plugins.kai.settings.maxMoves": Trial(eviction_times(KAI_SCATTERED), [(UNSET, [0]), (0, [])]),
    "plugins.volcano.settings.namespace": namespace_trial("volcano", {"app": "volcano-scheduler"}),
    "plugins.volcano.settings.configMap": Trial(
        wait_of_an_urgent_gang, [(UNSET, "Unschedulable"), ("mine", "Preempting")]
    ),
    "plugins.yunikorn.settings.namespace": namespace_trial("yunikorn", {"component": "yunikorn-scheduler"}),
    "plugins.yunikorn.settings.trustedUsers": Trial(
        identity_given_by_a_robot, [(UNSET, '{"user":"robot","groups":[]}'), ("rob.*", "ada")]
    ),
    f"{KUEUE}.namespace": namespace_trial("kueue", {"control-plane": "controller-manager"}),
    f"{KUEUE}.scalable": Trial(
        running_pods(node("n", cpu=1), k.flavor(), k.queue("q", 9), k.job("j", pods=2)),
        [(UNSET, 0), (True, 1)],
        k.kueue_settings(waitForPodsReady=None),
    ),
    f"{READINESS}.timeout": requeuing_trial([(100, [100]), ("5m", [300])], backoffLimitCount=0),
    f"{READINESS}.recoveryTimeout": Trial(deadline_after_losing_a_pod, [(UNSET, 1900), ("1m", 160), ("never", None)]),
    f"{READINESS}.requeuingStrategy.backoffBaseSeconds": requeuing_trial(
        [(UNSET, [100, 260, 480]), (10, [100, 210, 330])]
    ),
    f"{READINESS}.requeuingStrategy.backoffMaxSeconds": requeuing_trial(
        [(UNSET, [100, 260, 480]), (70, [100, 260, 430])]
    ),
    f"{READINESS}.requeuingStrategy.backoffLimitCount": requeuing_trial([(0, [100]), (1, [100, 260])]),
    f"{KUEUE}.fairSharing.preemptionStrategies": Trial(
        eviction_times(COHORT), [(UNSET, [5]), (["LessThanOrEqualToFinalShare"], [])], k.kueue_settings(fairSharing={})
    ),
    f"{KUEUE}.admissionFairSharing.usageHalfLifeTime": turns_trial([("1h", "b"), ("100h", "a"), ("0s", "a")]),
    f"{KUEUE}.admissionFairSharing.usageSamplingInterval": turns_trial([(UNSET, "b"), ("100h", "a")]),
    f"{KUEUE}.admissionFairSharing.resourceWeights": turns_trial([(UNSET, "b"), ({"cpu": 0}, "a")]),
    f"{KUEUE}.integrations.externalFrameworks": Trial(
        is_suspended, [(UNSET, True), (["Solver.v1.example.com"], False)]
    ),
    f"{READINESS}.requeuingStrategy.timestamp": Trial(
        second_to_start,
        [(UNSET, "newer"), ("Creation", "unready")],
        k.kueue_settings(
            scalable=True, waitForPodsReady={"timeout": 100, "requeuingStrategy": {"backoffLimitCount": 1}}
        ),
    ),
    f"{KUEUE}.integrations.labelKeysToCopy": Trial(copied_label, [(UNSET, None), (["team", "absent"], "a")]),
    f"{KUEUE}.integrations.podOptions.podSelector": Trial(
        is_gated, [(UNSET, True), ({"matchLabels": {"a": "b"}}, False)]
    ),
    f"{KUEUE}.integrations.podOptions.namespaceSelector": Trial(
        is_gated,
        [({"matchLabels": {"kubernetes.io/metadata.name": "default"}}, True), ({"matchLabels": {"a": "b"}}, False)],
    ),
    f"{KUEUE}.metrics.customLabels[].name": custom_label_trial(
        [("site", [{"custom_site": "b"}]), ("x", [{"custom_x": ""}])]
    ),
    f"{KUEUE}.metrics.customLabels[].sourceLabelKey": custom_label_trial(
        [(UNSET, [{"custom_team": "a"}]), ("site", [{"custom_team": "b"}])]
    ),
    f"{KUEUE}.metrics.customLabels[].sourceAnnotationKey": custom_label_trial(
        [(UNSET, [{"custom_team": "a"}]), ("cost", [{"custom_team": "c"}])]
    ),
    f"{KUEUE}.metrics.customLabels[].sourceKind": custom_label_trial(
        [(UNSET, [{"custom_team": "a"}]), ("Workload", [{"custom_team": "d"}]), ("LocalQueue", [{}])],
        trackedValues=["a", "d"],
    ),
    f"{KUEUE}.metrics.customLabels[].trackedValues": custom_label_trial(
        [(["a"], [{"custom_team": "a"}]), (["z"], [{"custom_team": f"{k.K}_UNTRACKED_VALUE_"}])]
    ),
    f"{KUEUE}.metrics.localQueueMetrics.enable": Trial(LOCAL_SERIES, [(UNSET, []), (True, [{}])]),
    f"{KUEUE}.metrics.localQueueMetrics.localQueueSelector": Trial(
        LOCAL_SERIES,
        [({"matchLabels": {"team": "a"}}, [{}]), ({"matchLabels": {"team": "z"}}, [])],
        k.kueue_settings(metrics={"localQueueMetrics": {"enable": True}}),
    ),
    f"{KUEUE}.integrations.frameworks": Trial(
        running_pods(k.roomy(), k.queue("q", 0), k.job("j").suspend(False).scheduler()),
        [(UNSET, 0), (["batch/job"], 0), (["pod"], 1)],
    ),
    f"{KUEUE}.manageJobsWithoutQueueName": Trial(
        running_pods(k.roomy(), JobBuilder("j").suspend(False).scheduler()), [(UNSET, 1), (True, 0)]
    ),
    f"{KUEUE}.managedJobsNamespaceSelector": Trial(
        running_pods(k.roomy(), k.queue("q", 0), k.job("j").suspend(False).scheduler()),
        [(UNSET, 0), ({"matchLabels": {"batch": "yes"}}, 1)],
    ),
    f"{READINESS}.blockAdmission": Trial(
        start_behind_an_unready_job,
        [(UNSET, 1), (True, 100)],
        k.kueue_settings(
            scalable=True, waitForPodsReady={"timeout": 100, "requeuingStrategy": {"backoffLimitCount": 0}}
        ),
    ),
    f"{KUEUE}.resources.quotaCheckStrategy": Trial(
        running_pods(LICENSED, k.job("j").requests({"example.com/licence": 1})), [(UNSET, 0), ("IgnoreUndeclared", 1)]
    ),
    f"{KUEUE}.resources.excludeResourcePrefixes": Trial(
        running_pods(LICENSED, k.job("j").requests({"example.com/licence": 1})), [(UNSET, 0), (["example.com/"], 1)]
    ),
    f"{KUEUE}.resources.transformations[].input": exchange_trial([("cpu", 4), ("memory", 6)]),
    f"{KUEUE}.resources.transformations[].multiplyBy": multiplier_trial([("", 4), ("cpu", 2), ("memory", 4)]),
    f"{KUEUE}.resources.transformations[].outputs": exchange_trial([({"credits": 2}, 4), ({"credits": 4}, 2)]),
    f"{KUEUE}.resources.transformations[].strategy": exchange_trial(
        [(UNSET, 6), ("Replace", 8)], outputs={"credits": 1}
    ),
}
