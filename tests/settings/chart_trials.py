"""For each value of the chart, where it shows in what Helm renders."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import yaml

from moorage.adapters.cli.main import main
from moorage.adapters.webhook.address import Service
from moorage.adapters.webhook.configuration import configuration
from tests.support.helm import chosen_policy

AS_GIVEN = object()
# A rendering takes too long to make one for each value. Those that contradict each other are in different ones.
RENDERINGS = {
    "most": {"shards": [{}]},
    "claims": {"serve": ["kueue"]},
    "less": {},
}


class Trial(NamedTuple):
    given: Any
    outcome: Callable
    expected: Any = AS_GIVEN
    rendering: str = "most"


def at(kind, *path, name="moorage"):
    """Give a reader of that field of that object. It gives None for what is absent."""

    def read(objects):
        found = next((each for each in objects if (each["kind"], each["metadata"]["name"]) == (kind, name)), None)
        for step in path:
            found = found and (found.get(step) if isinstance(found, dict) else found[step])
        return found

    return read


def exists(kind, name="moorage"):
    return lambda objects: at(kind, name=name)(objects) is not None


def in_pod(*path):
    return at("Deployment", "spec", "template", "spec", *path)


def in_container(*path):
    return in_pod("containers", 0, *path)


def in_claim(*path):
    return at("StatefulSet", "spec", "volumeClaimTemplates", 0, "spec", *path)


def flag(name):
    def read(objects):
        command, *arguments = in_container("args")(objects)
        return main.commands[command].make_context(command, [a for a in arguments if "--config" not in a]).params[name]

    return read


def image(objects):
    return in_container("image")(objects)


def config_file(objects):
    return yaml.safe_load(at("ConfigMap", "data", "config.yaml")(objects))


def webhook_names(objects):
    return [each["name"] for each in at("MutatingWebhookConfiguration", "webhooks")(objects)]


def labels_trial(kind, name="moorage"):
    return Trial({"team": kind}, at(kind, "metadata", "labels", "team", name=name), kind)


def last_item_trial(item, read):
    return Trial([item], lambda objects: (read(objects) or [None])[-1], item)


CRD, SHARD = "CustomResourceDefinition", "moorage-a100"
LARGE = {"requests": {"cpu": "4", "memory": "8Gi"}}
DIGEST = f"sha256:{'0' * 64}"
PRINTED = configuration(chosen_policy({}), Service())
ONE_WEBHOOK = PRINTED | {"webhooks": PRINTED["webhooks"][:1]}
SECRET = ("env", 0, "valueFrom", "secretKeyRef")
SYSTEM_NODES = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "system", "operator": "Exists"}]}]}
RULE = {"apiGroups": ["example.com"], "resources": ["solvers"], "verbs": ["list"]}

TRIALS = {
    "image.repository": Trial("images.example.com/ours", lambda objects: image(objects).partition(":")[0]),
    "image.tag": Trial("nightly", lambda objects: image(objects).partition(":")[2]),
    "image.digest": Trial(DIGEST, image, f"moorage@{DIGEST}", "less"),
    "image.pullPolicy": Trial("Always", in_container("imagePullPolicy")),
    "image.pullSecrets": Trial(["images"], in_pod("imagePullSecrets"), [{"name": "images"}]),
    "serve": Trial(["kai"], flag("serve"), ("kai",)),
    "delegate": Trial(["volcano"], flag("delegate"), ("volcano",)),
    "config": Trial({"log": {"retention": "3d"}}, config_file),
    "nodePool": Trial("pool=batch", flag("node_selector")),
    "logLevel": Trial("debug", flag("log_level")),
    "replicas": Trial(3, at("Deployment", "spec", "replicas")),
    "leaseDuration": Trial("1m", flag("lease_duration"), 60),
    "shards[].name": Trial("a100", exists("Deployment", SHARD), True),
    "shards[].replicas": Trial(5, at("Deployment", "spec", "replicas", name=SHARD)),
    "shards[].resources": Trial(
        {"limits": {"memory": "2Gi"}},
        at("Deployment", "spec", "template", "spec", "containers", 0, "resources", name=SHARD),
    ),
    "storage.persistent": Trial(True, exists("StatefulSet"), rendering="claims"),
    "storage.storageClassName": Trial("fast", in_claim("storageClassName"), rendering="claims"),
    "storage.size": Trial("9Gi", in_claim("resources", "requests", "storage"), rendering="claims"),
    "postgres.secretName": Trial("log", in_container(*SECRET, "name")),
    "postgres.secretKey": Trial("uri", in_container(*SECRET, "key")),
    "webhook.enabled": Trial(False, exists("MutatingWebhookConfiguration"), rendering="less"),
    "webhook.port": Trial(10250, flag("webhook"), ("", 10250)),
    "webhook.readyBeforeSync": Trial(True, in_container("readinessProbe", "httpGet", "path"), "/readyz/webhook"),
    "webhook.configuration": Trial(json.dumps(ONE_WEBHOOK), webhook_names, [PRINTED["webhooks"][0]["name"]], "claims"),
    "api.enabled": Trial(False, exists("APIService", "v1.insight.moorage.dev"), rendering="less"),
    "api.kueueVisibility": Trial(True, exists("APIService", "v1beta2.visibility.kueue.x-k8s.io"), rendering="claims"),
    "api.port": Trial(7443, flag("api"), ("", 7443)),
    "crds.moorage": Trial(False, exists(CRD, "queues.moorage.dev"), rendering="less"),
    "crds.dialects": Trial(["kai"], exists(CRD, "queues.scheduling.run.ai"), True),
    "rbac.extraRules": last_item_trial(RULE, at("ClusterRole", "rules")),
    "rbac.jobAccounts": Trial(False, exists("ValidatingAdmissionPolicy", "moorage-job-accounts"), rendering="less"),
    "rbac.submitterRole": Trial(False, exists("ClusterRole", "moorage-submitter"), rendering="less"),
    "serviceMonitor.enabled": Trial(True, exists("ServiceMonitor")),
    "serviceMonitor.interval": Trial("5s", at("ServiceMonitor", "spec", "endpoints", 0, "interval")),
    "serviceMonitor.labels": labels_trial("ServiceMonitor"),
    "alerts.enabled": Trial(True, exists("PrometheusRule")),
    "alerts.labels": labels_trial("PrometheusRule"),
    "dashboard.enabled": Trial(True, exists("ConfigMap", "moorage-dashboard")),
    "dashboard.labels": labels_trial("ConfigMap", "moorage-dashboard"),
    # It probes every two seconds.
    "startupSeconds": Trial(60, in_container("startupProbe", "failureThreshold"), 30),
    "resources": Trial(LARGE, in_container("resources")),
    "env": last_item_trial({"name": "OTEL_SERVICE_NAME", "value": "batch"}, in_container("env")),
    "envFrom": Trial([{"secretRef": {"name": "libpq"}}], in_container("envFrom")),
    "volumes": last_item_trial({"name": "ca", "secret": {"secretName": "ca"}}, in_pod("volumes")),
    "volumeMounts": last_item_trial({"name": "ca", "mountPath": "/etc/ca"}, in_container("volumeMounts")),
    "podLabels": Trial({"team": "a"}, at("Deployment", "spec", "template", "metadata", "labels", "team"), "a"),
    "podAnnotations": Trial(
        {"team": "b"}, at("Deployment", "spec", "template", "metadata", "annotations", "team"), "b"
    ),
    "serviceAccountAnnotations": Trial({"team": "c"}, at("ServiceAccount", "metadata", "annotations")),
    "podSecurityContext.runAsUser": Trial(1001, in_pod("securityContext", "runAsUser")),
    "podSecurityContext.runAsGroup": Trial(1002, in_pod("securityContext", "runAsGroup")),
    "podSecurityContext.fsGroup": Trial(None, in_pod("securityContext", "fsGroup")),
    "schedulerName": Trial("platform", in_pod("schedulerName")),
    "priorityClassName": Trial("critical", in_pod("priorityClassName")),
    "nodeSelector": Trial({"role": "system"}, in_pod("nodeSelector")),
    "tolerations": Trial([{"operator": "Exists"}], in_pod("tolerations")),
    "affinity": Trial(
        {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": SYSTEM_NODES}}, in_pod("affinity")
    ),
    "topologySpreadConstraints": Trial(
        [{"topologyKey": "rack", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}],
        in_pod("topologySpreadConstraints"),
    ),
}
