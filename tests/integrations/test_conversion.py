"""Kueue's objects, between v1beta1 and v1beta2."""

import copy

import pytest

from moorage.integrations.kueue.webhook import convert

OLD, NEW = "kueue.x-k8s.io/v1beta1", "kueue.x-k8s.io/v1beta2"
USAGE = [{"name": "spot", "resources": [{"name": "cpu", "total": "3"}]}]


def assigned(**topology):
    assignment = {"name": "main", "topologyAssignment": {"levels": ["rack", "host"], **topology}}
    return {"status": {"admission": {"clusterQueue": "c", "podSetAssignments": [assignment]}}}


def converted(kind, fields, source, target):
    manifest = {"apiVersion": source, "kind": kind, "metadata": {"name": "x"}, **copy.deepcopy(fields)}
    convert(manifest, target)
    assert [manifest.pop(field) for field in ("apiVersion", "kind", "metadata")] == [target, kind, {"name": "x"}]
    return manifest


DOMAINS = [{"values": ["r1", "node-1.a"], "count": 2}, {"values": ["r1", "node-2.a"], "count": 2}]
SLICE = {
    "domainCount": 2,
    "podCounts": {"individual": [2, 2]},
    "valuesPerLevel": [{"individual": {"roots": ["r1", "r1"]}}, {"individual": {"roots": ["node-1.a", "node-2.a"]}}],
}
BOTH_WAYS = {
    "cohort": ("ClusterQueue", {"spec": {"cohort": "all"}}, {"spec": {"cohortName": "all"}}),
    "local usage": ("LocalQueue", {"status": {"flavorUsage": USAGE}}, {"status": {"flavorsUsage": USAGE}}),
    "cluster usage": ("ClusterQueue", {"status": {"flavorsUsage": USAGE}}, {"status": {"flavorsUsage": USAGE}}),
    "nothing renamed": ("WorkloadPriorityClass", {"value": 5}, {"value": 5}),
    "no spec": ("Workload", {}, {}),
    "time used": (
        "Workload",
        {"status": {"accumulatedPastExexcutionTimeSeconds": 0}},
        {"status": {"accumulatedPastExecutionTimeSeconds": 0}},
    ),
    "workload priority": (
        "Workload",
        {"spec": {"priorityClassName": "high", "priorityClassSource": "kueue.x-k8s.io/workloadpriorityclass"}},
        {"spec": {"priorityClassRef": {"group": "kueue.x-k8s.io", "kind": "WorkloadPriorityClass", "name": "high"}}},
    ),
    "pod priority": (
        "Workload",
        {"spec": {"priorityClassName": "high", "priorityClassSource": "scheduling.k8s.io/priorityclass"}},
        {"spec": {"priorityClassRef": {"group": "scheduling.k8s.io", "kind": "PriorityClass", "name": "high"}}},
    ),
    "topology": ("Workload", assigned(domains=DOMAINS), assigned(slices=[SLICE])),
    "no domains": ("Workload", assigned(domains=[]), assigned(slices=[])),
}


@pytest.mark.parametrize(("kind", "old", "new"), BOTH_WAYS.values(), ids=BOTH_WAYS)
def test_both_ways(kind, old, new):
    assert converted(kind, old, OLD, NEW) == new
    assert converted(kind, new, NEW, OLD) == old
    assert converted(kind, new, NEW, NEW) == new


def test_spellings_that_both_versions_have_take_the_place_of_older_ones():
    old = {
        "admissionChecks": ["b"],
        "admissionChecksStrategy": {"admissionChecks": [{"name": "a", "onFlavors": ["spot"]}]},
        "flavorFungibility": {"whenCanBorrow": "Borrow", "whenCanPreempt": "Preempt"},
    }
    assert converted("ClusterQueue", {"spec": old}, OLD, NEW)["spec"] == {
        "admissionChecksStrategy": {"admissionChecks": [{"name": "a", "onFlavors": ["spot"]}, {"name": "b"}]},
        "flavorFungibility": {"whenCanBorrow": "MayStopSearch", "whenCanPreempt": "MayStopSearch"},
    }


def test_a_compressed_slice_is_spelt_out():
    hosts = {"individual": {"prefix": "node-", "roots": ["1", "2"], "suffix": ".a"}}
    sliced = {"domainCount": 2, "podCounts": {"universal": 2}, "valuesPerLevel": [{"universal": "r1"}, hosts]}
    assert converted("Workload", assigned(slices=[sliced]), NEW, OLD) == assigned(domains=DOMAINS)


def test_what_v1beta1_cannot_spell_is_kept():
    fields = {"spec": {"priorityClassRef": {"kind": "Rank"}, "preemptionGates": [{"name": "g"}]}}
    assert converted("Workload", converted("Workload", fields, NEW, OLD), OLD, NEW) == fields


@pytest.mark.parametrize(
    ("fields", "source", "target", "cause"),
    [
        ({}, "kueue.x-k8s.io/v1alpha1", NEW, "not kueue.x-k8s.io/v1alpha1"),
        ({}, NEW, "kueue.x-k8s.io/v1", "not kueue.x-k8s.io/v1$"),
        ({"spec": {"priorityClassName": "a", "priorityClassSource": "b"}}, OLD, NEW, "spec.priorityClassSource"),
        (assigned(slices=[{**SLICE, "domainCount": 2**31}]), NEW, OLD, "domainCount of 2147483648, and names 2"),
    ],
)
def test_refusals(fields, source, target, cause):
    with pytest.raises(ValueError, match=cause):
        converted("Workload", fields, source, target)
