"""The state of a job or an element that did not end by itself, from what is left of it."""

import json

import pytest

from moorage.core.model.evictions import EVICTIONS, Evicted, as_annotation, evictions_in
from moorage.core.model.job import ENDED
from moorage.integrations.slurm.cancelling import AT_CANCEL, CANCELLED
from moorage.integrations.slurm.elements import elements_of
from moorage.integrations.slurm.grace import provide
from moorage.integrations.slurm.request import Alarm
from tests.support.submitted import slurm_job


def pod(index, phase="Failed", *, code=143, message="", node="n", deleted=False, **status):
    metadata = {"name": f"p{index}{node}", "annotations": {"batch.kubernetes.io/job-completion-index": str(index)}}
    metadata |= {"deletionTimestamp": "2026-01-01T00:00:00Z"} if deleted else {}
    state = {"terminated": {"exitCode": code, "message": message}} if phase == "Failed" else {}
    status |= {"phase": phase, "containerStatuses": [{"name": "main", "state": state}]}
    return {"metadata": metadata, "spec": {"nodeName": node}, "status": status}


def record(**reasons):
    return {EVICTIONS: json.dumps({index: [reason, "m", 5, 9] for reason, index in reasons.items()})}


def states(annotations, pods, failed):
    job, _ = slurm_job(1, nodes=2, array="0-1", elements=2)
    job["metadata"]["annotations"] |= annotations
    return [each.state.name for each in elements_of(job | {"status": {"failedIndexes": failed}}, pods)]


@pytest.mark.parametrize(
    ("annotations", "pods", "failed", "expected"),
    [
        ({}, [pod(0, code=1), pod(1, reason="DeadlineExceeded")], "0-1", "TIMEOUT PENDING"),
        (record(TimeLimitExceeded=1, EvictionByEvictionAPI=2), [], "0-3", "TIMEOUT PREEMPTED"),
        (record(PreemptionByScheduler=1), [pod(0, code=1, message="NODE_FAIL\n")], "0-1", "PREEMPTED PENDING"),
        (record(DeletionByTaintManager=0), [pod(0, "Running", deleted=True)], "", "NODE_FAIL PENDING"),
        ({}, [pod(0, code=1, message="NODE_FAIL\n")], "0-1", "NODE_FAIL PENDING"),
        ({}, [pod(0, code=1), pod(1, code=1, message="NODE_FAIL\n")], "0-1", "FAILED PENDING"),
        ({ENDED: "time"}, [pod(0), pod(0, "Pending", node=""), pod(2, "Running")], "", "TIMEOUT COMPLETING"),
        (
            {ENDED: "cancelled", CANCELLED: "cancelled", AT_CANCEL: '{"failed": "0"}'},
            [pod(0, code=3), pod(2)],
            "0,2",
            "FAILED CANCELLED",
        ),
        ({EVICTIONS: '{"0": [1]}'}, [], "0", "FAILED PENDING"),
    ],
)
def test_each_element_has_the_state_of_what_ended_it(annotations, pods, failed, expected):
    assert states(annotations, pods, failed) == expected.split()


def test_a_full_record_keeps_the_latest_evictions():
    text = as_annotation({index: Evicted("PreemptionByScheduler", "node", 1, 2) for index in range(5000)})
    assert len(text) <= 40_000
    assert 4999 in evictions_in({EVICTIONS: text})


@pytest.mark.parametrize(
    ("stated", "seconds", "given", "notes"),
    [(None, 90, 93, 0), (None, 20, None, 0), (None, 3600, 600, 1), (40, 90, 40, 1)],
)
def test_the_grace_period_covers_the_signal_or_a_note_says_that_it_does_not(stated, seconds, given, notes):
    spec, said = {"terminationGracePeriodSeconds": stated} if stated else {}, []
    env = {each["name"]: int(each["value"]) for each in provide(spec, Alarm(12, seconds, False), said.append)}
    assert (spec.get("terminationGracePeriodSeconds"), len(said)) == (given, notes)
    assert env == {"SLURM_AGENT_GRACE": given or 30, "SLURM_AGENT_KILL_WAIT": stated or 30}
