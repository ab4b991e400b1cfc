"""The fields of Volcano's, KAI's and Kueue's CRDs, as paths with a value that each may have.

`python -m tests.support.peer_fields` writes `peer_fields.json` anew from the folders that the variables name.
"""

import json
import os
from pathlib import Path

import yaml

LISTING = Path(__file__).with_suffix(".json")
# By system: the variable, and the CRDs below the folder that it names.
SOURCES = {
    "volcano": ("VOLCANO_SOURCE", "config/crd/volcano/bases"),
    "kai": ("KAI_SOURCE", "deployments/kai-scheduler/crds"),
    "kueue": ("KUEUE_CRDS", "."),
}
# The kinds that hold no request to a scheduler that Moorage would have to read, and whose they are.
OTHERS = {
    "Job.batch.volcano.sh": "Volcano's controller, which stays, turns it into a PodGroup and pods",
    "CronJob.batch.volcano.sh": "Volcano's controller",
    "Command.bus.volcano.sh": "Volcano's controller",
    "ColocationConfiguration.config.volcano.sh": "Volcano's node agent",
    "Numatopology.nodeinfo.volcano.sh": "the plugin numa-aware, which is reported in the conf",
    "NodeShard.shard.volcano.sh": "the shards of Volcano's own scheduler",
    "BindRequest.scheduling.run.ai": "KAI's binder",
    "Config.kai.scheduler": "KAI's operator",
    "SchedulingShard.kai.scheduler": "KAI's operator",
    "MultiKueueCluster.kueue.x-k8s.io": "the manager of MultiKueue",
    "MultiKueueConfig.kueue.x-k8s.io": "the manager of MultiKueue",
}
# Kubernetes' own types, which count as one field.
_WHOLE = ("template", "namespaceSelector", "labelSelector", "labelMatch")
_BY_TYPE = {"integer": 2, "number": 2, "object": {"cpu": "2"}}


def listed():
    """Return, by system and then by `apiVersion kind`, each path with its value."""
    return json.loads(LISTING.read_text())


def in_source(system):
    variable, below = SOURCES[system]
    kinds = {}
    for path in sorted(Path(os.environ[variable], below).glob("*.yaml")):
        spec = yaml.load(path.read_text(), yaml.CSafeLoader)["spec"]
        if f"{spec['names']['kind']}.{spec['group']}" not in OTHERS:
            version = next(each for each in spec["versions"] if each["storage"])
            fields = version["schema"]["openAPIV3Schema"]["properties"]
            own = sorted(fields.keys() - {"apiVersion", "kind", "metadata", "status"})
            name = f"{spec['group']}/{version['name']} {spec['names']['kind']}"
            kinds[name] = dict(leaf for key in own for leaf in _leaves(fields[key], key))
    return kinds


def _leaves(schema, path):
    if schema.get("type") == "array":
        yield from _leaves(schema["items"], f"{path}[]")
    elif "properties" in schema and not path.endswith(_WHOLE):
        for name, each in sorted(schema["properties"].items()):
            yield from _leaves(each, f"{path}.{name}")
    else:
        yield path, _unusual_value(schema, path)


def _unusual_value(schema, path):
    """Return one that is not the default. `2` is a name, a quantity and a duration."""
    if "enum" in schema:
        return next((each for each in schema["enum"] if each and each != schema.get("default")), schema["enum"][0])
    if path.endswith(_WHOLE):
        return (
            {"spec": {"containers": [{"name": "other", "resources": {"requests": {"cpu": "2"}}}]}}
            if path.endswith("template")
            else {"matchLabels": {"a": "b"}}
        )
    if schema.get("type") == "boolean":
        return False
    return {"cpu": 2} if path.endswith("minTaskMember") else _BY_TYPE.get(schema.get("type"), "2")


if __name__ == "__main__":
    LISTING.write_text(json.dumps({system: in_source(system) for system in SOURCES}, indent=1) + "\n")
