"""--dependency, --begin, --hold and --no-requeue."""

import shlex
from datetime import datetime
from types import SimpleNamespace

import pytest

from moorage.adapters.remote import Files
from moorage.core.errors import MoorageError
from moorage.core.model.evictions import EVICTIONS
from moorage.integrations.kjob import Builder
from moorage.integrations.slurm import keys
from moorage.integrations.slurm.sbatch.reading import read_request, split_command_line
from moorage.integrations.slurm.waiting import waiting_annotations

NOW = datetime.fromisoformat("2027-05-10T13:30:00+05:45")


def stored(job_id, name="other", user="ada", last=None, ended=None):
    labels = {keys.JOB_ID: str(job_id), keys.LAST_ID: str(last or job_id)}
    said = {keys.JOB_NAME: name, keys.USER: user, EVICTIONS: ""} | ({keys.ARRAY: "2,5,6"} if last else {})
    conditions = [{"type": ended, "status": "True"}] if ended else []
    return {"metadata": {"labels": labels, "annotations": said}, "spec": {}, "status": {"conditions": conditions}}


JOBS = [
    stored(7),
    stored(8, "run.sh"),
    stored(9, "run.sh", user="bob"),
    stored(10, "run.sh", ended="Failed"),
    stored(20, last=22),
]


def find(api_version, kind, selector):
    running = {"status": {"phase": "Running", "startTime": "2027-05-10T07:40:00Z"}}
    return JOBS if kind == "Job" else [running] * selector.endswith("=slurm-9")


def annotations(options):
    line = split_command_line(shlex.split(options), {})
    batch = SimpleNamespace(request=read_request(b"#!/bin/sh\n", "run.sh", line.options, {}), user="ada")
    found = waiting_annotations(batch, NOW, find, print)
    return {key.removeprefix("moorage.dev/"): value.replace("Job/slurm-", "") for key, value in found.items()}


@pytest.mark.parametrize(
    ("text", "after"),
    [
        ("afterok:7:8,AfterNotOk:9", "succeeded:7,succeeded:8,failed:9"),
        ("after:7?afterany:8", "started:7|inactive:8"),
        ("7,8,7", "inactive:7,inactive:8"),
        ("afterok:20_*", "succeeded:20"),
        ("singleton,afterok:7", "succeeded:7,inactive:8"),
        ("afterany:3,afterok:7", "succeeded:7"),
        ("afterany:3?afterok:7", None),
        ("", None),
        ("0", None),
        ("singleton?afterok:7", "succeeded:7|inactive:8"),
        ("afterok:21,afternotok:20_6", "succeeded:20[0],failed:20[2]"),
        ("afterok:20_[2,6]:7", "succeeded:20[0],succeeded:20[2],succeeded:7"),
        ("afterany:20_[2,5]?7", "inactive:20[0]|inactive:20[1]|inactive:7"),
        ("after:7+5:20", "started:7+300,started:20"),
        ("aftercorr:20", "succeeded:20"),
    ],
)
def test_dependency(text, after):
    assert annotations(f"--depend='{text}'").get("after") == after


@pytest.mark.parametrize(
    ("text", "time"),
    [
        ("16:00", "2027-05-10T10:15:00Z"),
        ("4:00PM", "2027-05-10T10:15:00Z"),
        ("teatime", "2027-05-10T10:15:00Z"),
        ("noon", "2027-05-11T06:15:00Z"),
        ("12:00:30am", "2027-05-10T18:15:30Z"),
        ("tomorrow", "2027-05-10T18:15:00Z"),
        ("now+90", "2027-05-10T07:46:30Z"),
        ("now+1hour", "2027-05-10T08:45:00Z"),
        ("2027-06-01T08:00", "2027-06-01T02:15:00Z"),
        ("06/01/27-08:00", "2027-06-01T02:15:00Z"),
        ("01/02", "2028-01-01T18:15:00Z"),
        ("today", None),
        ("now", None),
    ],
)
def test_begin(text, time):
    assert annotations(f"--begin={text}").get("not-before") == time


@pytest.mark.parametrize(
    ("indexes", "after"), [("2,5-6", "[each]"), ("1-9", "[1=0 4-5=1]"), ("6", "[0=2]"), ("10-12", "")]
)
def test_aftercorr_pairs_equal_indexes(indexes, after):
    assert annotations(f"-a {indexes} -d aftercorr:20") == {"after": f"succeeded:20{after}"}


def test_a_delay_after_a_running_job_counts_from_its_start():
    assert annotations("-d after:9+30") == {"not-before": "2027-05-10T08:10:00Z"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--nice", {"nice": "100"}),
        ("--nice=7", {"nice": "7"}),
        ("--nice=0", {}),
        ("--kill-on-invalid-dep=yes -d afterok:7", {"after": "succeeded:7", "if-never-met": "cancel"}),
        ("--kill-on-invalid-dep=no -d afterok:7", {"after": "succeeded:7"}),
    ],
)
def test_nice_and_kill_on_invalid_dep(options, expected):
    assert annotations(options) == expected


def test_hold():
    assert annotations("-H") == {"hold": "true"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-d afterok:3", "afterok:3: this namespace has no job with that id"),
        ("-d afterok:", "afterok needs a job's id, and has ''"),
        ("-d 'afterok:Submitted batch job 7'", "--parsable prints just the id"),
        ("-d afterokk:7", "did you mean afterok"),
        ("-d afterok:7,8?9", "but not with both"),
        ("-d afterok:20_1", "afterok:20_1: that job has no such element"),
        ("-d afterok:7_0", "no such element"),
        ("-d after:20_2", "name the whole array"),
        ("-d afterok:7+5", "only after takes a delay"),
        ("-d afterok:20_[0-99999]", "can wait for 1,000 others"),
        ("-a 2 -d aftercorr:20 --kill-on-invalid-dep=yes", "cannot cancel single elements"),
        ("--kill-on-invalid-dep=maybe", "expected yes or no"),
        ("--nice=-5", "cannot be negative"),
        ("--nice=much", "expected a number"),
        *((f"--begin={text}", "expected a time") for text in ("25:00", "soon", "now+1year", "2027-02-30", "13:00pm")),
        ("--begin=now+999999999weeks", "expected a time"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises(MoorageError, match=message):
        annotations(options)


@pytest.mark.parametrize(("options", "value"), [((), None), (("--no-requeue",), "false")])
def test_no_requeue_reaches_the_scheduler(options, value):
    builder = Builder(Files(), NOW, environment={}, note=print).mode("Slurm").image("any")
    job, _ = builder.script("#!/bin/sh\n", (), name="run.sh").sbatch_options(*options).build()
    assert job["metadata"]["annotations"].get("moorage.dev/requeue") == value
