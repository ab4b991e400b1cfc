import json
from pathlib import Path

import pytest
import yaml

from moorage.adapters.testing import NodeBuilder, PodBuilder, QueueBuilder

EXAMPLES = Path(__file__).parents[2] / "examples"
NODE, POD = NodeBuilder("n").allocatable(cpu=4, gpus=2).build(), PodBuilder("p").requests(cpu=1).build()
CLEAN = yaml.safe_dump_all([NODE, POD])


def dump(*builders):
    return yaml.safe_dump_all(each if isinstance(each, dict) else each.build() for each in builders)


def pods(result):
    assert result.exit_code == 0, result.stderr
    return {pod["name"]: pod for pod in json.loads(result.stdout)["pods"]}


def test_json_output(cli):
    gpu = PodBuilder("a", "ml").requests(cpu=2, gpus=1)
    manifests = dump(
        NODE,
        gpu.arrives(0.1).runs_for(0.2),
        gpu.named("b").on("n"),
        gpu.named("c").arrives(0.3),
        gpu.named("d").arrives(1),
    )
    report = json.loads(cli("simulate", "-", "-o", "json", stdin=manifests).stdout)

    common = {"namespace": "ml", "queue": "default", "node": "n", "reason": None, "message": None}
    assert report["pods"][:3] == [
        common | {"name": "a", "workload": "a", "devices": [1], "started": 0.1, "finished": 0.3},
        common | {"name": "b", "workload": "b", "devices": [0], "started": 0.0, "finished": None},
        common | {"name": "c", "workload": "c", "devices": [1], "started": 0.3, "finished": None},
    ]
    assert report["pods"][3].items() >= {"node": None, "started": None, "reason": "Unschedulable"}.items()
    assert report["evictions"] == []
    totals = {"cpu": "4", "nvidia.com/gpu": "2"}
    assert report["queues"] == [{"name": "default", "allocated": totals, "fairShare": totals}]


def test_tables_of_the_example(cli):
    result = cli("simulate", EXAMPLES / "manifests", "--config", EXAMPLES / "config.yaml")
    rows = [line.split() for line in result.stdout.splitlines()]
    assert result.stderr == ""
    assert ["default", "train-worker-0", "train", "gpu-1", "0,1,2,3", "10m", "-"] in rows
    assert ["default/too-big", "1", "Unschedulable"] in [row[:3] for row in rows]
    assert result.stdout.endswith("4 of 5 pods started. Nothing more happens after 10m.\n")


def test_why_gives_each_nodes_figures(cli):
    assert (
        "GPUs, requested: 8, used: 4, capacity: 4" in cli("simulate", EXAMPLES / "manifests", "--why", "too-big").stdout
    )
    assert "did you mean default/too-big?" in cli("simulate", EXAMPLES / "manifests", "--why", "toobig").stderr


def test_users_text_stays_text(cli):
    hostile = PodBuilder("[bold]:smile:\x1b[2J").scheduler("\x1b]0;title\x07")
    printed = cli("simulate", "-", stdin=dump(hostile)).stdout
    assert r"[bold]:smile:\x1b[2J" in printed
    assert r"\x1b]0;title\x07" in printed


SAME = {
    "CRLF and a byte order mark": ("a.yaml", b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode()),
    "UTF-16": ("a.yml", CLEAN.encode("utf-16")),
    "empty documents": ("a.yaml", f"---\n# nothing\n---\n{CLEAN}---\n".encode()),
    "the same object twice": ("a.yaml", f"{CLEAN}---\n{CLEAN}".encode()),
    "nulls": ("a.yaml", CLEAN.replace("  name: p\n", "  name: p\n  labels:\n  creationTimestamp: null\n").encode()),
    "an unquoted time": (
        "a.yaml",
        CLEAN.replace("  name: p\n", "  name: p\n  creationTimestamp: 2026-01-01T00:00:00Z\n").encode(),
    ),
    "bare numbers as quantities": ("a.yaml", CLEAN.replace("cpu: '1'", "cpu: 1.0").encode()),
    "no namespace": ("a.yaml", CLEAN.replace("  namespace: default\n", "").encode()),
    "a List": ("a.yaml", yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [NODE, POD]}).encode()),
    "a NodeList": (
        "a.yaml",
        dump(
            {
                "apiVersion": "v1",
                "kind": "NodeList",
                "items": [{"metadata": NODE["metadata"], "status": NODE["status"]}],
            },
            POD,
        ).encode(),
    ),
    "JSON with tabs": ("a.json", json.dumps([NODE, POD], indent="\t").encode("utf-8-sig")),
}


@pytest.mark.parametrize(("name", "content"), SAME.values(), ids=SAME)
def test_files_as_people_save_them(cli, name, content):
    Path(name).write_bytes(content)
    result = cli("simulate", name, "-o", "json")
    assert (result.stdout, result.stderr) == (cli("simulate", "-", "-o", "json", stdin=CLEAN).stdout, "")
    assert pods(result)["p"]["node"] == "n"


def test_a_folder_is_read_at_any_depth_and_what_has_no_use_is_skipped_with_a_note(cli):
    Path("in/deep").mkdir(parents=True)
    Path("in/deep/all.yaml").write_text(CLEAN)
    Path("in/values.yaml").write_text("replicas: 3")
    Path("in/README.md").write_text("{{{")
    Path("in/web.yaml").write_text(dump(*[{"apiVersion": "v1", "kind": "Service", "metadata": {"name": "s"}}] * 2))
    result = cli("simulate", "in", "-o", "json")
    assert pods(result)["p"]["node"] == "n"
    assert result.stderr.splitlines() == [
        "Note: in/values.yaml: skipped, as it holds no Kubernetes object",
        "Note: in/web.yaml, document 1 and 1 more: skipped, as the simulator has no use for a Service",
    ]


def with_resources(**resources):
    return PodBuilder("p").merge({"spec": {"initContainers": [{"name": "c", "resources": resources}]}})


SLIPS = {
    "no room for pods": (
        [NodeBuilder("m").merge({"status": {"allocatable": {"pods": None}}})],
        "node m offers no pods",
    ),
    "no hostname": (
        [NodeBuilder("m").merge({"metadata": {"labels": None}}), PodBuilder("p").anti_affinity({})],
        "metadata.labels: node m lacks kubernetes.io/hostname",
    ),
    "a misspelt field": (
        [PodBuilder("p").merge({"spec": {"nodeSelecter": {"a": "b"}}})],
        "spec.nodeSelecter: unknown field, ignored (did you mean nodeSelector?)",
    ),
    "a misspelt key": (
        [PodBuilder("p").annotation("moorage.dev/simulate-runtme", "1")],
        "(did you mean simulate-runtime?)",
    ),
    "an unknown node": ([PodBuilder("p").on("gpu-9")], "spec.nodeName: node gpu-9 is not among the manifests"),
    "half a GPU": ([with_resources(limits={"nvidia.com/gpu": 0.5})], "0.5 is not a whole number of nvidia.com/gpu"),
    "over its limit": (
        [with_resources(limits={"cpu": 1}, requests={"cpu": 2})],
        "the request for cpu is above its limit",
    ),
}


@pytest.mark.parametrize(("objects", "note"), SLIPS.values(), ids=SLIPS)
def test_a_likely_slip_gets_a_note(cli, objects, note):
    result = cli("simulate", "-", stdin=dump(NODE, *objects))
    assert (result.exit_code, result.stderr.startswith("Note: standard input, document 2: ")) == (0, True)
    assert note in result.stderr


def test_priority_classes_and_the_age_of_dumped_pods_decide_the_order(cli):
    def priority_class(name, value, **more):
        return {
            "apiVersion": "scheduling.k8s.io/v1",
            "kind": "PriorityClass",
            "metadata": {"name": name},
            "value": value,
            **more,
        }

    def pod(name, year):
        return PodBuilder(name).runs_for(1).merge({"metadata": {"creationTimestamp": f"{year}-01-01T00:00:00Z"}})

    classes = [priority_class("usual", 5, globalDefault=True), priority_class("low", 1)]
    waiting = [pod("a", 2020).priority_class("low"), pod("b", 2022), pod("c", 2021)]
    found = pods(
        cli("simulate", "-", "-o", "json", stdin=dump(NodeBuilder("n").allocatable(pods=1), *waiting, *classes))
    )
    assert {name: pod["started"] for name, pod in found.items()} == {"c": 0, "b": 1, "a": 2}


def second(pod):
    return dump(NODE, pod)


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
P = PodBuilder("p")
BAD = {
    "a quantity": (
        second(P.requests(memory="4GB")),
        "document 2: spec.containers[0].resources.requests.memory: '4GB' is not a quantity",
    ),
    "an unquoted number": (
        second(P.annotation("moorage.dev/gang-size", 4)),
        "document 2: metadata.annotations.moorage.dev/gang-size: must be text",
    ),
    "an arrival": (
        second(P.annotation("moorage.dev/simulate-arrival", "-1")),
        "document 2: metadata.annotations.moorage.dev/simulate-arrival: '-1'",
    ),
    "a type": (
        second(P.merge({"spec": {"tolerations": "all"}})),
        "document 2: spec.tolerations: expected `array`, got `str`",
    ),
    "no name": (second(P.named(None)), "document 2: metadata: object missing required field `name`"),
    "no containers": (second(P.merge({"spec": {"containers": None}})), "document 2: spec.containers: required"),
    "a version that never was": (second(P.merge({"apiVersion": "v2"})), "document 2: apiVersion: expected v1"),
    "no kind": (second(P.merge({"kind": None})), "document 2: kind: required"),
    "a kind in lower case": (
        second(P.merge({"kind": "pod"})),
        "document 2: kind: apiVersion v1 has no 'pod' (did you mean Pod?)",
    ),
    "an unknown class": (
        second(P.priority_class("urgent")),
        "document 2: spec.priorityClassName: no PriorityClass urgent",
    ),
    "an item of a List": (
        dump({"apiVersion": "v1", "kind": "List", "items": [NODE, 7]}),
        "document 1, items[1]: expected a Kubernetes object",
    ),
    "two pods of one name": (
        dump(P, P.requests(cpu=1)),
        "document 2: metadata.name: Pod default/p differs from the one in bad.yaml, document 1",
    ),
    "a forgotten separator": (
        CLEAN.replace("---\n", ""),
        "document 1, line 16: the key apiVersion is given twice; is a `---` missing",
    ),
    "a tab": ("a: 1\n---\nb:\n\tc: 1\n", "document 2, line 4: while scanning for the next token"),
    "a bomb": (BOMB, "document 1: its aliases expand to more than 1,000,000 values"),
    "a loop": ("&a [*a]", "document 1: it is nested more than 100 deep"),
    "great depth": ("[" * 200 + "]" * 200, "document 1: it is nested more than 100 deep"),
}


@pytest.mark.parametrize(("content", "message"), BAD.values(), ids=BAD)
def test_a_bad_manifest_gets_file_document_and_field(cli, content, message):
    Path("bad.yaml").write_text(content)
    result = cli("simulate", "bad.yaml")
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith(f"Error: bad.yaml, {message}")


def test_an_invisible_slip_is_made_visible_and_an_empty_file_is_remarked_on(cli):
    assert r"in 'b:\xa0c: d'" in cli("simulate", "-", stdin="a: 1\n  b:\xa0c: d\n").stderr.replace("'  ", "'")
    assert cli("simulate", "-", stdin="").stderr == "Note: the manifests hold no pod\n"


def test_a_file_in_another_encoding_is_refused_with_the_cause(cli):
    Path("old.yaml").write_bytes(f"# café\n{CLEAN}".encode("cp1252"))
    assert "old.yaml: not UTF-8 or UTF-16 text" in cli("simulate", "old.yaml").stderr


def test_evictions_and_queues_are_reported(cli):
    report = json.loads(cli("simulate", EXAMPLES / "sharing", "-o", "json").stdout)
    assert [eviction.pop("started") for eviction in report["evictions"]] == [0, 0, 630]
    assert report["evictions"] == [
        {"time": 600.0, "namespace": "default", "name": "sweep-0", "for": "default/release", "reason": "Preempted"},
        {"time": 600.0, "namespace": "default", "name": "sweep-1", "for": "default/release", "reason": "Preempted"},
        {"time": 4230.0, "namespace": "default", "name": "release", "for": None, "reason": "TimeLimitExceeded"},
    ]
    assert [(queue["name"], queue["allocated"]) for queue in report["queues"]] == [
        ("product", {}),
        ("research", {"nvidia.com/gpu": "4"}),
    ]
    table = cli("simulate", EXAMPLES / "sharing").stdout
    assert ["10m", "default", "sweep-0", "Preempted", "default/release"] in [
        line.split() for line in table.splitlines()
    ]
    assert "is gone by the end (Preempted)" in cli("simulate", EXAMPLES / "sharing", "--why", "sweep-0").stderr


def test_the_kueue_example(cli):
    started = {name: pod["started"] for name, pod in pods(cli("simulate", EXAMPLES / "kueue", "-o", "json")).items()}
    assert started == {"evaluate-0": 630, "pretrain-worker-0": 1830, "pretrain-worker-1": 1830}


def test_the_dialects_example(cli):
    result = cli("simulate", EXAMPLES / "dialects", "-o", "json")
    started = [pod["queue"] for pod in pods(result).values() if pod["node"]]
    assert (started, result.stderr) == (
        ["yunikorn/root.research", *["volcano/research"] * 2, *["kai/research"] * 2],
        "",
    )


def test_slips_in_a_queue_are_noted(cli):
    queues = [
        QueueBuilder("a").spec(limits={"cpu": 1}, pools={"p": {"guarantees": {}}}),
        QueueBuilder("b").spec(parent="b"),
    ]
    notes = cli("simulate", "-", stdin=dump(NODE, POD, *queues)).stderr
    assert "spec.limits: unknown field, ignored (did you mean limit?)" in notes
    assert "spec.pools.p.guarantees: unknown field, ignored (did you mean guarantee?)" in notes
    assert "queue b is invalid: its parents form a cycle: b > b" in notes


def test_it_stops_at_the_time_given_and_says_when_each_victim_had_started(cli):
    low, high = PodBuilder("low").requests(gpus=1), PodBuilder("high").requests(gpus=1).priority(9)
    manifests = dump(
        NodeBuilder("n").allocatable(gpus=1), low.arrives(2), high.arrives(12), low.named("late").arrives(99)
    )
    report = json.loads(cli("simulate", "-", "--until", "12", "-o", "json", stdin=manifests).stdout)
    assert [(each["time"], each["name"], each["started"]) for each in report["evictions"]] == [(12, "low", 2)]
    assert [(each["name"], each["started"]) for each in report["pods"]] == [("high", None), ("low", 2)]
    assert "2 of 2 pods started. It was stopped at" in cli("simulate", "-", "--until", "1m", stdin=manifests).stdout
    assert cli("simulate", "-", "--until", "soon", stdin=manifests).exit_code == 2
