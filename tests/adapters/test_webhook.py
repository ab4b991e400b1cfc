"""What the webhooks answer, and the commands that set them up."""

import base64
import json
import socket
from types import SimpleNamespace

import jsonpatch
import pytest
import yaml
from aiohttp.test_utils import TestClient, TestServer

from moorage.adapters.kubernetes.client import ApiError
from moorage.adapters.testing import PodBuilder
from moorage.adapters.testing.scenario import policy_with
from moorage.adapters.webhook.lookups import Namespaces
from moorage.adapters.webhook.server import LARGEST_ADMISSION, application
from moorage.core.api import Mutator, hookimpl
from moorage.integrations.kueue.objects import KINDS
from tests.support.control_plane import write_kubeconfig
from tests.support.process import moorage
from tests.support.webhook import job

QUEUE, LOCAL_QUEUE = "moorage.dev/queue", "kueue.x-k8s.io/queue-name"
MUTATE, CONVERT = "/moorage/mutate", "/moorage/convert"


def misbehave(submission):
    if submission.manifest["metadata"]["labels"]["example.com/fault"] == "raise":
        raise KeyError("oops")
    submission.manifest["spec"]["extra"] = object()


@hookimpl
def moorage_webhooks():
    return [Mutator(misbehave, label="example.com/fault")]


async def namespace_labels(name):
    if name == "lost":
        raise ApiError(500, "etcd is down")
    return {"moorage.dev/default-queue": "given"} if name == "giving" else {}


async def read_nothing(kind, namespace, name):
    return None


@pytest.fixture
async def http():
    policy = policy_with(plugins={"faulty": SimpleNamespace(moorage_webhooks=moorage_webhooks)})
    async with TestClient(TestServer(application(policy, namespace_labels, read_nothing, None))) as client:
        yield client


def review(manifest, **fields):
    request = {"uid": "u", "operation": "CREATE", "namespace": "default", "object": manifest, **fields}
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}


async def verdict(http, manifest, **fields):
    answer = await (await http.post(MUTATE, json=review(manifest, **fields))).json()
    assert (answer["kind"], answer["response"].pop("uid")) == ("AdmissionReview", "u")
    return answer["response"]


async def test_a_replica_refuses_for_a_webhook_that_it_was_not_started_with(http):
    async def allowed(name):
        answer = await http.post(f"{MUTATE}/{name}.moorage.dev", json=review(job("j", {QUEUE: "main"})))
        return (await answer.json())["response"]["allowed"]

    assert [await allowed(name) for name in ("moorage-dev-queue.jobs", "example-com-new.jobs")] == [True, False]


@pytest.mark.parametrize(
    "manifest",
    [
        job("j", {LOCAL_QUEUE: "main"}),
        job("j", {QUEUE: "main"}),
        {**job(""), "metadata": {"generateName": "j-"}},
        {**job("d"), "apiVersion": "apps/v1", "kind": "Deployment"},
        PodBuilder("p").label(LOCAL_QUEUE, "main").label("kueue.x-k8s.io/pod-group-name", "g").gate("other").build(),
    ],
)
async def test_a_second_call_changes_nothing(http, manifest):
    first = await verdict(http, manifest, namespace="giving")
    patched = jsonpatch.apply_patch(manifest, json.loads(base64.b64decode(first["patch"])))
    assert patched != manifest
    assert await verdict(http, patched, namespace="giving") == {"allowed": True}


async def test_a_job_is_touched_only_as_it_is_created(http):
    labelled = job("j", {LOCAL_QUEUE: "main"})
    assert await verdict(http, labelled, operation="UPDATE", oldObject=job("j")) == {"allowed": True}
    assert await verdict(http, None, operation="DELETE") == {"allowed": True}
    assert await verdict(http, {**labelled, "kind": "Unknown"}) == {"allowed": True}


@pytest.mark.parametrize(
    ("manifest", "namespace", "code", "cause"),
    [
        ({**job("j", {QUEUE: "q"}), "spec": {}}, "default", 403, "spec.template.spec.containers: required"),
        (job("j", {"example.com/fault": "raise"}), "default", 403, "plugin faulty failed: KeyError: 'oops'"),
        (job("j", {"example.com/fault": "write"}), "default", 500, "a plugin wrote what is not JSON"),
        (job("j"), "lost", 503, "cannot read the namespace lost: 500: etcd is down"),
    ],
)
async def test_a_refusal_gives_its_cause(http, manifest, namespace, code, cause):
    answer = await verdict(http, manifest, namespace=namespace)
    assert (answer["allowed"], answer["status"]["code"], "patch" in answer) == (False, code, False)
    assert answer["status"]["message"].startswith(cause)


@pytest.mark.parametrize("path", [MUTATE, CONVERT])
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"apiVersion": "\xff"}',
        b'{"x":' + b"[" * 100_000,
        json.dumps(review(None)),
        json.dumps(review({"kind": "Job"})),
        json.dumps(review(job("j"), operation="UPDATE")),
        json.dumps(review(job("j"), namespace="a/b")),
        json.dumps({**review(job("j")), "apiVersion": "admission.k8s.io/v1beta1"}),
    ],
    ids=[
        "empty",
        "a list",
        "not UTF-8",
        "deep",
        "no object",
        "no version",
        "no old one",
        "bad namespace",
        "old review",
    ],
)
async def test_a_malformed_body_gets_a_400(http, path, body):
    response = await http.post(path, data=body)
    assert (response.status, (await response.text()).startswith("the body is not a review: ")) == (400, True)


async def test_a_body_of_unstated_length_is_limited_too(http):
    async def padded(spaces):
        yield json.dumps(review(job("j"))).encode()
        yield b" " * spaces

    assert (await http.post(MUTATE, data=padded(LARGEST_ADMISSION - 1000))).status == 200
    assert (await http.post(MUTATE, data=padded(LARGEST_ADMISSION))).status == 413


async def test_a_conversion_that_fails_names_the_object(http):
    request = {"uid": "u", "desiredAPIVersion": "batch/v2", "objects": [job("j")]}
    body = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview", "request": request}
    result = (await (await http.post(CONVERT, json=body)).json())["response"]["result"]
    assert result == {"status": "Failure", "message": "Job/j: no enabled plugin converts its kind; is --serve missing?"}


async def test_a_namespace_that_cannot_be_read_is_taken_as_it_last_was():
    replies = [b'{"metadata": {"labels": {"a": "b"}}}']

    async def request(method, path):
        if not replies:
            raise ApiError(429, "too many requests")
        return replies.pop()

    namespaces = Namespaces(SimpleNamespace(request=request))
    assert [await namespaces.labels("known"), await namespaces.labels("known")] == [{"a": "b"}] * 2
    with pytest.raises(ApiError):
        await namespaces.labels("other")


def test_the_configuration_follows_the_policy(cli, tmp_path):
    (tmp_path / "config.yaml").write_text("schedulerNames: [batch]\nplugins: {spark: {enabled: false}}")
    plain = cli("webhooks", "--config", "config.yaml").stdout
    assert ["kueue" in plain, "spark" in plain, '["batch"]' in plain] == [False, False, True]
    webhooks = yaml.safe_load(cli("webhooks", "--serve", "kueue", "--service", "ops/hook:9443").stdout)["webhooks"]
    assert any(LOCAL_QUEUE in str(each["objectSelector"]) for each in webhooks)
    optional = [each for each in webhooks if each["failurePolicy"] == "Ignore"]
    assert [each["name"].split(".")[1] for each in optional] == ["warn", "warn", "jobs", "identity", "guard"]
    *by_label, by_user, by_annotation, by_node, by_class = (each for each in webhooks if each not in optional)
    assert [each["name"].partition(".")[0] for each in (by_node, by_class)] == ["node-name", "priority-class"]
    assert [each["name"] for each in by_user["matchConditions"]] == ["could-forge-a-user"]
    assert "gpu-fraction" in str(by_annotation["matchConditions"])
    (by_parent,) = (each for each in by_label if "pod-suspending-parent" in str(each["matchConditions"]))
    by_label.remove(by_parent)
    for each in by_label:
        service = {"namespace": "ops", "name": "hook", "port": 9443, "path": MUTATE}
        assert each["clientConfig"] == {"service": service | {"path": f"{service['path']}/{each['name']}"}}
        asked = [*each["namespaceSelector"]["matchExpressions"], *each["objectSelector"]["matchExpressions"]]
        assert asked[0]["values"] == ["kube-system", "moorage-system", "ops"]
        assert [one["operator"] for one in asked].count("Exists") == 1


def test_v1beta1_is_served_only_with_a_conversion_webhook(cli):
    for options, versions in (((), ["v1beta2"]), (("--url", "https://[::1]:9443/"), ["v1beta2", "v1beta1"])):
        specs = [crd["spec"] for crd in yaml.safe_load_all(cli("crds", "kueue", *options).stdout)]
        found = {(spec["names"]["plural"], spec["scope"] == "Namespaced") for spec in specs}
        assert found == {(kind.plural, kind.namespaced) for kind in KINDS}
        for spec in specs:
            assert [version["name"] for version in spec["versions"]] == versions
            assert ("https://[::1]:9443/moorage/convert" in str(spec.get("conversion"))) == bool(options)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("webhooks --url http://localhost", "is not https://HOST[:PORT]"),
        ("webhooks --url https://localhost/path", "is not https://HOST[:PORT]"),
        ("webhooks --url https://localhost:70000", "is not https://HOST[:PORT]"),
        ("webhooks --service moorage", "is not NAMESPACE/NAME[:PORT]"),
        ("crds kueue --service a/b --url https://localhost", "not both"),
        ("webhooks --serve kueu", "did you mean kueue?"),
        ("webhooks --serve kueue --delegate kueue", "cannot be both served and delegated to"),
        ("run --shadow --webhook 127.0.0.1:0", "cannot go with --shadow"),
    ],
)
def test_bad_options(cli, arguments, cause):
    result = cli(*arguments.split())
    assert (result.exit_code != 0, result.stdout) == (True, "")
    assert cause in result.stderr


@pytest.mark.parametrize(("taken", "free"), [("--webhook", "--listen"), ("--listen", "--webhook")])
def test_a_port_that_is_taken_ends_the_run_with_its_cause(tmp_path, taken, free):
    with socket.create_server(("127.0.0.1", 0)) as other:
        address = f"127.0.0.1:{other.getsockname()[1]}"
        kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", f"http://{address}", "token")
        result = moorage("run", "--kubeconfig", kubeconfig, taken, address, free, "127.0.0.1:0")
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert f"cannot listen on {address}" in result.stderr
