"""Each key of queues.yaml and of the ConfigMap either changes what Moorage does, or is reported.

`YUNIKORN_SOURCE` names the shim's source, with `yunikorn-core` beside it. The keys are then also checked against those.
"""

import base64
import copy
import gzip
import os
import re
from pathlib import Path

import pytest
import yaml

from moorage.core.api import FieldError
from moorage.integrations.yunikorn.config import Config, ConfigSource
from tests.support.kueue import thing
from tests.support.scene import Scene, decoded

SOURCE = ConfigSource("yunikorn")
LIMIT = {"users": ["ann"], "maxapplications": 1}
LEAF = {"name": "a", "resources": {}, "limits": [LIMIT], "childtemplate": {"maxapplications": 1}}
PARTITION = {"name": "default", "placementrules": [{"name": "user"}], "queues": [{"name": "root", "queues": [LEAF]}]}

# Where each of YuniKorn's Go types stands in a partition, and for each of its fields a value that is not the default.
_QUEUE = ("queues", 0, "queues", 0)
_CORES, _FAIR = {"vcore": 1}, {"application.sort.policy": "fair"}
FIELDS = {
    "PartitionConfig": (
        (),
        {
            "queues": [{"name": "b"}],
            "placementrules": [{"name": "provided"}],
            "limits": [LIMIT],
            "preemption": {"enabled": False},
            "nodesortpolicy": {"type": "binpacking"},
            "usergroupresolver": {"type": "os"},
        },
    ),
    "UserGroupResolver": (("usergroupresolver",), {"type": "ldap"}),
    "PartitionPreemptionConfig": (("preemption",), {"enabled": False, "quotapreemptionenabled": True}),
    "NodeSortingPolicy": (("nodesortpolicy",), {"type": "binpacking", "resourceweights": {"vcore": 2}}),
    "QueueConfig": (
        _QUEUE,
        {
            "name": "b",
            "parent": True,
            "resources": {"max": _CORES},
            "maxapplications": 2,
            "properties": _FAIR,
            "adminacl": "ann",
            "submitacl": "ann",
            "childtemplate": {"maxapplications": 2},
            "queues": [{"name": "b"}],
            "limits": [],
        },
    ),
    "ChildTemplate": (
        (*_QUEUE, "childtemplate"),
        {"maxapplications": 2, "properties": _FAIR, "resources": {"max": _CORES}},
    ),
    "Resources": ((*_QUEUE, "resources"), {"guaranteed": _CORES, "max": _CORES}),
    "Limit": (
        (*_QUEUE, "limits", 0),
        {"users": ["bob"], "groups": ["dev"], "maxresources": _CORES, "maxapplications": 2},
    ),
    "PlacementRule": (
        ("placementrules", 0),
        {"name": "provided", "create": True, "filter": {"type": "deny"}, "parent": {"name": "user"}, "value": "x"},
    ),
    "Filter": (("placementrules", 0, "filter"), {"type": "deny", "users": ["ann"], "groups": ["dev"]}),
}
# These only hold the others or describe them. The type Limits is not part of the file.
INERT = {
    "SchedulerConfig.partitions",
    "SchedulerConfig.checksum",
    "PartitionConfig.name",
    "Limit.limit",
    "Limits.limit",
}
PROPERTIES = {
    "application.sort.policy": "fair",
    "application.sort.priority": "disabled",
    "application.unschedasks.backoff": "5",
    "application.unschedasks.backoff.delay": "5s",
    "priority.policy": "fence",
    "priority.offset": "5",
    "preemption.policy": "fence",
    "preemption.delay": "5s",
    "quota.preemption.delay": "5s",
}

needs_source = pytest.mark.skipif(not os.environ.get("YUNIKORN_SOURCE"), reason="YUNIKORN_SOURCE names no folder")


def source(path):
    return (Path(os.environ["YUNIKORN_SOURCE"]) / path).read_text()


def parsed(place=(), **fields):
    partition = within = copy.deepcopy(PARTITION)
    for step in place:
        within = within[step] if isinstance(step, int) else within.setdefault(step, {})
    within.update(fields)
    return vars(Config(yaml.safe_dump({"partitions": [partition]})))


def config_map(**fields):
    return thing("v1", "ConfigMap", "yunikorn-configs", "yunikorn", **fields)


def effect(**fields):
    """Return the settings in force with such a ConfigMap, and what is reported about it."""
    scene, kind = Scene(config_map(**fields)), SOURCE.kinds[1]
    found = decoded(config_map(**fields), kind)
    return SOURCE.read(scene.planner.view(scene.state)), list(kind.remarks(found))


def packed(text):
    return base64.b64encode(gzip.compress(text.encode())).decode()


def test_each_field_and_property_changes_the_config_or_its_remarks():
    changes = [(place, {name: value}) for place, fields in FIELDS.values() for name, value in fields.items()]
    for place in (_QUEUE, (*_QUEUE, "childtemplate")):
        changes += [(place, {"properties": {name: value}}) for name, value in PROPERTIES.items()]
    assert [(place, fields) for place, fields in changes if parsed(place, **fields) == parsed()] == []


def test_what_yunikorn_writes_for_an_unset_field_is_the_default():
    assert parsed(nodesortpolicy={"type": ""}) == parsed()


@pytest.mark.parametrize("fields", [{"data": {"service.disableGangScheduling": text}} for text in ("1", "T", "True")])
def test_a_switch_is_read_as_go_reads_it(fields):
    assert not effect(**fields)[0].gangs


def test_a_switch_that_is_neither_true_nor_false_is_refused():
    with pytest.raises(FieldError, match="disableGangScheduling: 'yes' is neither true nor false"):
        decoded(config_map(data={"service.disableGangScheduling": "yes"}), SOURCE.kinds[1])


def test_binary_data_counts_if_it_is_gzipped_and_is_reported_if_not():
    settings, remarks = effect(binaryData={"service.disableGangScheduling.gz": packed("true"), "queues.yaml": "YQ=="})
    assert not settings.gangs
    assert remarks == ["binaryData.queues.yaml is not read, since its name lacks .gz"]


@needs_source
def test_those_are_all_the_fields_and_properties_that_yunikorn_has():
    types = re.findall(
        r"^type (\w+) struct \{(.*?)^\}", source("../yunikorn-core/pkg/common/configs/config.go"), re.M | re.S
    )
    theirs = {f"{name}.{field.lower()}" for name, body in types for field in re.findall(r"^\t(\w+) ", body, re.M)}
    assert theirs - INERT == {f"{name}.{field}" for name, (_, fields) in FIELDS.items() for field in fields}
    validator = source("../yunikorn-core/pkg/common/configs/configvalidator.go")
    assert set(re.findall(r'^\t\w+ += "(\w+(?:\.\w+)+)"$', validator, re.M)) == set(PROPERTIES)


@needs_source
def test_each_key_of_its_config_map_changes_the_settings_or_is_reported():
    files = (
        "pkg/conf/schedulerconf.go",
        "pkg/admission/conf/am_conf.go",
        "../yunikorn-core/pkg/common/configs/configs.go",
    )
    constants = {}
    for name, prefix, text in re.findall(r'^\t(\w+) += (?:(\w+) \+ )?"([\w.]+)"', "".join(map(source, files)), re.M):
        if prefix or text.endswith("."):
            constants[name] = constants.get(prefix, "") + text
    keys = {key for key in constants.values() if not key.endswith(".")}
    assert keys >= {"service.policyGroup", "admissionController.accessControl.bypassAuth", "event.maxStreams"}
    queues = {"queues.yaml": yaml.safe_dump({"partitions": [PARTITION]})}
    usual, _ = effect(data=queues)
    for key in keys:
        settings, remarks = effect(data=queues | {key: "true"})
        assert settings != usual or f"{key} is not implemented" in remarks, key
