"""What the chart makes of its values."""

import json
import re
import tomllib

import pytest
import yaml

from deploy.generate import GENERATED
from moorage.adapters.cli.main import main
from moorage.adapters.webhook.address import Service
from moorage.adapters.webhook.configuration import configuration
from moorage.core.config import Config, LogConfig, PluginConfig
from tests.support.helm import CHART, SYSTEMS, HelmError, chosen_policy, documents, helm, one, rendered, template
from tests.support.manual import blocks
from tests.support.webhook import printed

ROOT = CHART.parents[1]
SCHEMA = json.loads((CHART / "values.schema.json").read_text())
# Every pair of systems meets in every pair of modes: left alone, served or delegated to.
PAIRWISE = ["----", "-sss", "-ddd", "s-sd", "ssd-", "sd-s", "d-ds", "ds-d", "dds-"]


def choice(modes):
    chosen = list(zip(SYSTEMS, modes, strict=True))
    return {key: [name for name, mode in reversed(chosen) if mode == key[0]] for key in ("serve", "delegate")}


def webhooks(values, namespace):
    return one(rendered(values, namespace, only=["webhook"]), "MutatingWebhookConfiguration")["webhooks"]


def pod(objects, name="moorage", kind="Deployment"):
    return one(objects, kind, name)["spec"]["template"]


def options_of(template):
    """Read the container's arguments as `moorage run` does."""
    command, *arguments = template["spec"]["containers"][0]["args"]
    return main.commands[command].make_context(command, [each for each in arguments if "--config" not in each]).params


@pytest.mark.parametrize("path", GENERATED, ids=lambda path: path.name)
def test_generated_files_are_fresh(path):
    is_fresh = path.read_text() == GENERATED[path]()
    assert is_fresh, "run `make chart`"


@pytest.mark.parametrize("modes", PAIRWISE)
def test_the_webhooks_are_those_that_moorage_prints(modes):
    values = choice(modes)
    assert webhooks(values, "moorage-system") == configuration(chosen_policy(values), Service())["webhooks"]


@pytest.mark.parametrize("namespace", ["batch", "kube-system", "007"])
def test_the_webhooks_follow_the_config_and_the_namespace(namespace):
    trusted = {"trustedUsers": r'system:.*|ci\.bot|"<&>"'}
    plugins = {"yunikorn": {"settings": trusted}, "gpus": {"enabled": namespace != "batch"}}
    values = {"serve": SYSTEMS, "config": {"schedulerNames": ["batch", "yunikorn"], "plugins": plugins}}
    assert webhooks(values, namespace) == configuration(chosen_policy(values), Service(namespace))["webhooks"]


def test_webhooks_can_be_given_for_plugins_that_the_chart_does_not_know():
    values = {"config": {"plugins": {"spark": {"enabled": False}}}}
    given = configuration(chosen_policy(values), Service("ops"))
    values["webhook"] = {"configuration": json.dumps(given)}
    assert webhooks(values, "ops") == given["webhooks"]
    with pytest.raises(HelmError, match="--service elsewhere/moorage"):
        template(values, "elsewhere")


@pytest.mark.parametrize(("serve", "options"), [([], []), (["kueue"], ["--service", "ops/moorage"])])
def test_the_crds_are_those_that_moorage_prints(serve, options):
    dialects = SCHEMA["properties"]["crds"]["properties"]["dialects"]["items"]["enum"]
    assert {*dialects, "moorage"} == {path.stem for path in (CHART / "files" / "crds").glob("*.yaml")}
    crds = rendered({"serve": serve, "crds": {"dialects": dialects}}, "ops", only=["crds"])
    assert {each["metadata"]["annotations"]["helm.sh/resource-policy"] for each in crds} == {"keep"}
    for spec in (each["spec"] for each in crds if len(each["spec"]["versions"]) == 1):
        spec.pop("conversion", None)
    assert [each["spec"] for each in crds] == [each["spec"] for each in printed("crds", "moorage", *dialects, *options)]


def test_the_defaults():
    text = template(namespace="ops")
    objects = documents(text)
    assert text == template(namespace="ops")
    assert {each["spec"]["group"] for each in objects if each["kind"] == "CustomResourceDefinition"} == {"moorage.dev"}
    plain = rendered({"rbac": {"jobAccounts": False}}, only=["submitter"])
    assert plain == [yaml.safe_load((ROOT / "deploy/submitter.yaml").read_text())]
    # The webhooks leave that namespace alone wherever Moorage is.
    assert "moorage-system" not in str([each for each in objects if "webhooks" not in each])

    spec = one(objects, "Deployment")["spec"]
    assert (spec["replicas"], spec["strategy"]["rollingUpdate"]["maxUnavailable"]) == (2, 0)
    assert one(objects, "PodDisruptionBudget")["spec"]["selector"] == spec["selector"]
    (container,) = pod(objects)["spec"]["containers"]
    assert container["image"] == f"moorage:{tomllib.loads((ROOT / 'pyproject.toml').read_text())['project']['version']}"
    assert container["readinessProbe"]["httpGet"]["path"] == "/readyz"
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert {"name": "data", "emptyDir": {"sizeLimit": "3072Mi"}} in pod(objects)["spec"]["volumes"]


@pytest.mark.parametrize(("version", "has_accounts"), [("1.29.15", False), ("1.30.0-eks-1", True)])
def test_submitters_may_make_accounts_only_where_kubernetes_has_the_policy_that_limits_that(version, has_accounts):
    objects = documents(helm("template", "moorage", CHART, "--kube-version", version))
    rights = {name for rule in one(objects, "ClusterRole", "moorage-submitter")["rules"] for name in rule["resources"]}
    has_policy = any(each["kind"].startswith("ValidatingAdmissionPolicy") for each in objects)
    assert (has_policy, "rolebindings" in rights) == (has_accounts, has_accounts)


def test_no_template_depends_on_the_clock_chance_or_more_of_the_cluster_than_its_version():
    actions = re.findall(r"{{(?!-? ?/\*).*?}}", "".join(path.read_text() for path in (CHART / "templates").iterdir()))
    unsteady = re.compile(
        r"\b(lookup|rand[A-Z]\w*|uuidv4|now|gen[A-Z]\w*|shuffle|Capabilities(?!\.KubeVersion)|Revision|IsUpgrade)\b"
    )
    assert actions
    assert list(filter(unsteady.search, actions)) == []


def test_the_config_arrives_whole_and_a_change_rolls_the_pods():
    config = {"log": {"maxSize": 2**32}, "plugins": {"kueue": {"settings": {"waitForPodsReady": None}}}}
    before, after = rendered(), rendered({"config": config})
    assert repr(yaml.safe_load(one(after, "ConfigMap")["data"]["config.yaml"])) == repr(config)
    assert pod(before)["metadata"]["annotations"] != pod(after)["metadata"]["annotations"]
    assert {"name": "data", "emptyDir": {"sizeLimit": "9216Mi"}} in pod(after)["spec"]["volumes"]


def test_the_schema_knows_every_key_of_the_config():
    config = SCHEMA["properties"]["config"]
    plugin = config["properties"]["plugins"]["additionalProperties"]
    for schema, struct in ((config, Config), (config["properties"]["log"], LogConfig), (plugin, PluginConfig)):
        assert set(schema["properties"]) == set(struct.__struct_encode_fields__)


def test_a_shard_has_its_own_pods_and_budget_and_no_part_in_the_webhook_or_the_api():
    shards = [{"name": "a100", "replicas": 3, "resources": {"limits": {"memory": "8Gi"}}}, {"name": "main"}]
    objects = rendered({"shards": shards, "serve": ["kai"], "delegate": ["volcano"], "nodePool": "tier in (a, b)"})
    pods = {name: pod(objects, name) for name in ("moorage", "moorage-a100", "moorage-main")}

    def selected(labels):
        return [name for name, each in pods.items() if labels.items() <= each["metadata"]["labels"].items()]

    for name, kind in ((name, kind) for name in pods for kind in ("Deployment", "PodDisruptionBudget")):
        assert selected(one(objects, kind, name)["spec"]["selector"]["matchLabels"]) == [name]
    assert selected(one(objects, "Service")["spec"]["selector"]) == ["moorage"]
    assert selected(one(objects, "Service", "moorage-api")["spec"]["selector"]) == ["moorage"]
    assert selected(one(objects, "Service", "moorage-metrics")["spec"]["selector"]) == list(pods)
    assert [one(objects, "Deployment", name)["spec"]["replicas"] for name in pods] == [2, 3, 2]
    assert pods["moorage-a100"]["spec"]["containers"][0]["resources"] == shards[0]["resources"]
    told = ("shard", "serve", "delegate", "webhook", "api", "node_selector")
    assert [[options[key] for key in told] for options in map(options_of, pods.values())] == [
        ["", ("kai",), ("volcano",), ("", 9443), ("", 8443), "tier in (a, b)"],
        ["a100", (), (), None, None, "tier in (a, b)"],
        ["main", (), (), None, None, "tier in (a, b)"],
    ]


def test_the_api_service_leads_to_the_port_of_the_api_unless_that_is_off():
    objects = rendered({"api": {"port": 7443}}, "ops")
    target = one(objects, "APIService", "v1.insight.moorage.dev")["spec"]["service"]
    service = one(objects, "Service", target["name"])
    (port,) = service["spec"]["ports"]
    assert (service["metadata"]["namespace"], port["port"]) == (target["namespace"], target["port"])
    assert {"name": port["targetPort"], "containerPort": 7443} in pod(objects)["spec"]["containers"][0]["ports"]
    assert options_of(pod(objects))["api"] == ("", 7443)

    without = rendered({"api": {"enabled": False}})
    assert options_of(pod(without))["api"] is None
    assert not re.search("insight|moorage-api|moorage-asker|authentication-reader", str(without))


def test_each_replica_can_have_a_claim():
    objects = rendered({"storage": {"persistent": True, "storageClassName": "fast", "size": "1.5Gi"}})
    (claim,) = one(objects, "StatefulSet")["spec"]["volumeClaimTemplates"]
    spec = pod(objects, kind="StatefulSet")["spec"]
    assert (claim["spec"]["storageClassName"], claim["spec"]["resources"]) == (
        "fast",
        {"requests": {"storage": "1.5Gi"}},
    )
    mounted = {each["name"] for each in spec["containers"][0]["volumeMounts"]}
    assert mounted - {each["name"] for each in spec["volumes"]} == {claim["metadata"]["name"]}


def test_postgres_comes_from_a_secret_and_needs_no_storage():
    template = pod(rendered({"postgres": {"secretName": "log"}}))
    secret = {"name": "MOORAGE_POSTGRES", "valueFrom": {"secretKeyRef": {"name": "log", "key": "url"}}}
    assert template["spec"]["containers"][0]["env"] == [secret]
    assert options_of(template)["data_dir"] is None
    assert [each["name"] for each in template["spec"]["volumes"]] == ["config", "scratch"]


def test_the_service_monitor_finds_the_metrics():
    objects = rendered({"serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}}})
    monitor = one(objects, "ServiceMonitor")
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    (service,) = (
        each for each in objects if each["kind"] == "Service" and wanted <= each["metadata"]["labels"].items()
    )
    assert [port["name"] for port in service["spec"]["ports"]] == [
        each["port"] for each in monitor["spec"]["endpoints"]
    ]
    assert service["metadata"]["labels"][monitor["spec"]["jobLabel"]] == "moorage"
    assert monitor["metadata"]["labels"]["release"] == "prometheus"


def test_the_alerts_and_the_dashboard_arrive_whole():
    objects = rendered({"alerts": {"enabled": True}, "dashboard": {"enabled": True}})
    alerts, dashboard = ((ROOT / "deploy/monitoring" / name).read_text() for name in ("alerts.yaml", "dashboard.json"))
    assert one(objects, "PrometheusRule")["spec"] == yaml.safe_load(alerts)
    assert json.loads(one(objects, "ConfigMap", "moorage-dashboard")["data"]["moorage.json"]) == json.loads(dashboard)


@pytest.mark.parametrize(
    ("values", "saying"),
    [
        ("replica: 3", "replica"),
        ("webhook: {enable: false}", "enable"),
        ("serve: [volcanoe]", "serve"),
        ("config: {log: {maxsize: 2Gi}}", "maxsize"),
        ("shards: [{name: A100}]", "name"),
        ("image: {repository: 'moorage:1'}", "repository"),
        ("{serve: [kai], delegate: [kai]}", "both serve and delegate"),
        ("{delegate: [kai], webhook: {enabled: false}}", "needs webhook.enabled"),
        ("{delegate: [kai], crds: {dialects: [kai]}}", "has its own CRDs"),
        ("{delegate: [kai], config: {schedulerNames: [kai-scheduler]}}", "which is delegated to"),
        ("config: {plugins: {kueue: {enabled: true}}}", "use serve or delegate"),
        ("config: {plugins: {spark: {enabled: false}}}", "give webhook.configuration"),
        ("config: {order: [queues]}", "give webhook.configuration"),
        ("config: {schedulerNames: [default-scheduler]}", "nothing would start its own pods"),
        ("{serve: [volcano], schedulerName: volcano}", "nothing would start its own pods"),
        ("podAnnotations: {allotted.moorage.dev/gpus: '0'}", "cannot have allotted"),
        ("shards: [{name: a}, {name: a, replicas: 1}]", "two shards"),
        ("{postgres: {secretName: log}, storage: {persistent: true}}", "only one of them"),
        ("storage: {storageClassName: fast}", "needs storage.persistent"),
        ("storage: {size: 1G}", "above config.log.maxSize"),
        ("webhook: {enabled: false, readyBeforeSync: true}", "need webhook.enabled"),
        ("api: {port: 9443}", "must differ"),
        ("api: {port: 8080}", "port"),
        ("webhook: {configuration: webhooks.yaml}", "what `moorage webhooks` prints"),
        (f"image: {{tag: '1', digest: 'sha256:{'0' * 64}'}}", "not both"),
    ],
)
def test_typos_and_contradictions_are_refused(values, saying):
    with pytest.raises(HelmError, match=saying):
        template(yaml.safe_load(values))


def test_the_examples_render():
    application = yaml.safe_load((ROOT / "deploy" / "argocd.yaml").read_text())
    page = blocks("docs/installing.md", "yaml")
    for values in (application["spec"]["source"]["helm"]["valuesObject"], *map(yaml.safe_load, page)):
        assert options_of(pod(rendered(values)))["serve"] == tuple(values.get("serve", ()))


def test_argo_cd_is_told_of_every_field_that_suspends_or_ends_a_job():
    rules = yaml.safe_load((ROOT / "deploy" / "argocd-jobs.yaml").read_text())["spec"]["ignoreDifferences"]
    for each in chosen_policy({}).job_kinds.values():
        group = each.kind.api_version.rpartition("/")[0]
        matching = (rule for rule in rules if rule["group"] == group and rule["kind"] in ("*", each.kind.name))
        ignored = {pointer for rule in matching for pointer in rule["jsonPointers"]}
        assert {"/" + "/".join(path) for path in (each.suspend, each.deadline) if path} <= ignored
