"""What a script's own text asks of its job: variables, machines, a container, and commands that must be there."""

import base64
import random
import shlex
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from moorage.adapters.remote import Files
from moorage.core.errors import MoorageError
from moorage.integrations.kjob import Builder
from moorage.integrations.slurm.sbatch.shell import UNKNOWN, commands

PROFILE = Path(__file__).parents[3] / "examples" / "submitting" / "profile.yaml"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class Built:
    def __init__(self, objects, notes):
        self.job, self.notes = objects[0], "\n".join(notes)
        self.objects = {each["kind"]: each for each in objects[1]}
        self.template = self.job["spec"]["template"]
        self.container = self.template["spec"]["containers"][0]

    @property
    def copied(self):
        text = base64.b64decode(self.objects.get("Secret", {}).get("data", {}).get("environment", "")).decode()
        return dict(word.split("=", 1) for word in shlex.split(text) if word != "export")


@pytest.fixture
def build(tmp_path):
    """Build from the example's profile, which mounts /home/lab. `site` has more variables for it."""

    def build(body, options="", *, site=None, lenient=False, **environment):
        objects = list(yaml.safe_load_all(PROFILE.read_text()))
        objects[1]["spec"]["envVars"] += [{"name": name, "value": value} for name, value in (site or {}).items()]
        objects.append({"apiVersion": "moorage.dev/v1alpha1", "kind": "Queue", "metadata": {"name": "gpu-short"}})
        (path := tmp_path / "profile.yaml").write_text(yaml.safe_dump_all(objects))
        notes = []
        builder = Builder(Files(path), datetime.now(UTC), environment=environment, note=notes.append)
        builder = builder.profile("lab").mode("Slurm").ignore_unknown(lenient)
        script = body if body.startswith("#!") else f"#!/bin/bash\n{body}\n"
        return Built(builder.script(script, name="a.sh").sbatch_options("-t1", *shlex.split(options)).build(), notes)

    return build


def test_a_variable_that_the_script_names_reaches_it(job):
    pods = job('echo "${LR:-default} $((N + 1)) $SCRATCH/a"', environment={"LR": "0.5", "N": "1", "SCRATCH": "/s"})
    assert (pods.start().wait(), pods.log()) == ([0], "0.5 2 /s/a\n")


def test_only_those_are_copied_and_the_note_has_no_values(build):
    own = dict.fromkeys(("LR", "KEY", "SET", "UNNAMED", "HOME", "TMPDIR", "HF_HOME", "TASK_NAME"), "mine")
    built = build("# $KEY\nSET=1\necho $LR $HOME $TMPDIR $HF_HOME $TASK_NAME", **own)
    assert built.copied == {"LR": "mine", "TASK_NAME": "mine"}
    assert [note.rpartition(": ")[2] for note in built.notes.splitlines()] == ["LR, TASK_NAME", "HF_HOME", "TMPDIR"]
    assert build("#!/usr/bin/env python3\nos.environ['LR']", **own).copied == {"LR": "mine"}


@pytest.mark.parametrize(("export", "copied"), [("NONE", ""), ("ALL", "LR"), ("ALL,HF_HOME", "HF_HOME LR")])
def test_the_profile_wins_over_all_but_a_name_in_export(build, export, copied):
    assert sorted(build("echo $LR $HF_HOME", f"--export={export}", LR="1", HF_HOME="/a").copied) == copied.split()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("true\nsrun -n1 \\\n --multi-prog a", "line 3: srun would fail: --multi-prog is not supported"),
        ("if true; then x=$(time srun -n x a); fi", "line 2: srun would fail: --ntasks needs a number"),
        ('A="-l \\\n --bcast=$B"\nsrun $A a', "line 4: srun would fail: --bcast is not supported"),
        ('A=(-l # why\n -m cyclic)\nsrun "${A[@]}" a', "only --distribution=block"),
        ("srun -n $N --mpi=cray a", "--mpi=cray is not supported"),
        ("srun -N2 -n2 a", "more nodes than the job's 1"),
        ("srun --gres=gpu:1 a", r"1 CPU\(s\) and 0 GPU"),
        ('A=""; if b; then A=--maybe; fi\n/usr/bin/time srun $A --bcast a', "--bcast is not supported"),
        ("srun -t soon a", "--time"),
        ("srun -n1", "no program to run"),
        ("module load gcc", "line 2: nothing provides module; use a profile whose BASH_ENV"),
        ("salloc -N2", "line 2: salloc cannot reach the cluster"),
        ('echo "SCRATCH=$SCRATCH"', r"line 2: \$SCRATCH would be empty"),
        ("cd ${SCRATCH}/$USER", r"line 2: \$SCRATCH would be empty"),
    ],
)
def test_a_line_that_would_fail_after_the_wait_is_refused_now(build, body, message):
    with pytest.raises(MoorageError, match=message):
        build(body)
    assert "a.sh, line " in build(body, lenient=True).notes


@pytest.mark.parametrize(
    "body",
    [
        "# srun --bad\necho srun --bad 'a\nsrun --bad' \"; module\" # ; module",
        "cat <<-'END' > srun\nsrun --bad\nmodule load a\n\tEND\necho $((1 << 2)) ${#A} $#",
        "srun -n $N -c$C --mpi=$M --wait ${W%s} -m $D --jobid $SLURM_JOB_ID -w $(hostname) prog --bad",
        "A=--bad\nA=-l\nsrun $A a; srun $UNSEEN --bad",
        "case $1 in\nmodule) true;;\nml|salloc) true;;\nesac",
        "source /etc/profile.d/modules.sh\nmodule load a; cd $WORK",
        "if command -v module; then module load a; fi",
        "echo ${SCRATCH:-/tmp} $WORKDIR; WORK=/a; cd $WORK",
        'if [ -n "$SCRATCH" ]; then cd $SCRATCH; fi',
        'if [ -n "$I" ]; then A=(--container-image $I); fi\nsrun "${A[@]}" a',
        "#!/usr/bin/env python3\nmodule = 1",
    ],
)
def test_what_only_looks_so_is_accepted(build, body):
    assert build(body).notes == ""


def test_a_profile_provides_module_and_the_sites_folders(build):
    site = {"BASH_ENV": "/opt/lmod/init/bash", "SCRATCH": "/home/lab"}
    assert build("module load a; cd $SCRATCH", site=site).notes == ""
    with pytest.raises(MoorageError, match="source the file that defines it"):
        build("#!/bin/sh\nmodule load a", site=site)


def test_the_file_in_bash_env_defines_module_for_the_script(job, tmp_path):
    (tmp_path / "init").write_text('module() { echo "did $*"; }')
    pods = job("module load gcc")
    pods.spec["template"]["spec"]["containers"][0]["env"].append({"name": "BASH_ENV", "value": str(tmp_path / "init")})
    assert (pods.start().wait(), pods.log()) == ([0], "did load gcc\n")


def test_any_text_can_be_scanned():
    pieces = [*"\"'`\\$(){}<>|&;#=\n \t\x1c", "$(", "<<", "A=", "A=(", "${A", "srun", "2>&1", "$A", "case"]
    lots = random.Random(3)
    for _ in range(3000):
        assert all(each.words for each in commands("".join(lots.choices(pieces, k=12)), {}))
    assert commands("$(" * 5000, {}) is not None
    assert commands('A=a; b "$A c" $B 2>&1 >d e', {})[0].words == ("b", "a c", f"{UNKNOWN}B", "e")


@pytest.mark.parametrize(
    ("options", "models"),
    [("-C a100", "a100"), ("-C v100-32g|H100", "v100-32gb,H100"), ("-C 80gb --gres=gpu:a100:1", "a100-80gb")],
)
def test_a_constraint_names_gpu_models(build, options, models):
    assert build("true", options).template["metadata"]["annotations"]["moorage.dev/gpu-model"] == models


def test_a_constraint_names_node_labels(build):
    template = build("true", "-N2 -C [rack=a|rack=b]&ib").template
    terms = template["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    assert [[tuple(each.values()) for each in term["matchExpressions"]] for term in terms] == [
        [("rack", "In", [rack]), ("ib", "Exists"), ("ib", "NotIn", ["false"])] for rack in "ab"
    ]
    assert template["metadata"]["annotations"]["moorage.dev/topology-required"] == "rack"


@pytest.mark.parametrize("options", ["-C a*2", "-C a&b|c", "-C a100|ib", "-C (a", "-N2 -C [a|b]", "--exclusive=user"])
def test_what_cannot_be_honoured_is_refused(build, options):
    with pytest.raises(MoorageError, match=r"--constraint|--exclusive"):
        build("true", options)


def test_the_first_partition_that_has_a_queue_is_taken(build):
    built = build("true", "-p long,GPU_short,default")
    assert built.job["metadata"]["labels"]["moorage.dev/queue"] == "gpu-short"
    assert "SLURM_JOB_PARTITION=GPU_short\n" in built.objects["ConfigMap"]["data"]["job.sh"]
    assert built.notes.endswith("it takes GPU_short")


@pytest.mark.parametrize(
    "body",
    [
        "#SBATCH --container-image=r.io\\#team/a:1 --container-mounts=/home/lab/sets:/data:ro,/home/lab",
        "I=${I:-me@r.io#team/a:1}\nsrun --container-image $I --container-mounts=$PWD/sets:/data:ro a\n"
        "srun --container-image=docker://r.io/team/a:1 --container-mounts=$D:$D,/home/lab/sets:/data:ro a",
    ],
)
def test_pyxis_gives_the_job_its_image_and_mounts(build, body):
    built = build(body)
    assert (built.container["image"], "not in pytorch/pytorch" in built.notes) == ("r.io/team/a:1", True)
    assert [each for each in built.container["volumeMounts"] if each["name"] == "home"] == [
        {"name": "home", "mountPath": "/home/lab"},
        {"name": "home", "mountPath": "/data", "subPath": "sets", "readOnly": True},
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("srun --container-image=a b\nsrun --container-image=c b", "line 3: .*one image serves a job"),
        ("srun --container-image=/images/a.sqsh b", "from a file"),
        ("srun --container-image=$(cat name) b", "not known until the script runs"),
        ("srun --container-mounts=/etc:/host b", "no volume has /etc"),
        ("srun --container-mounts=/home/lab/../../etc:/host b", "no volume has /etc"),
        ("srun --container-mounts=/home/lab/a:/x,/home/lab/b:/x b", "something else is mounted at /x"),
        ("srun --container-mounts=$A:/x b", "in full"),
        ("srun --container-readonly b", "securityContext"),
        ("#SBATCH --container-readonly", "line 2: --container-readonly: the pod's securityContext"),
        ("cd a; srun --container-mounts=./a:/x b", "in full"),
    ],
)
def test_what_one_container_cannot_give_is_refused(build, body, message):
    with pytest.raises(MoorageError, match=message):
        build(body)


@pytest.mark.parametrize(("image", "options"), [("r.io#team/a:1", ""), ("./a.sqsh", "--container-image=r.io/team/a:1")])
def test_a_step_runs_in_the_image_that_it_or_the_command_line_named(job, image, options):
    pods = job(f"srun --container-image={image} --container-workdir=/ pwd", options)
    assert pods.spec["template"]["spec"]["containers"][0]["image"] == "r.io/team/a:1"
    assert (pods.start().wait(), pods.log()) == ([0], "/\n")


IMAGES = {"MOORAGE_SLURM_IMAGES": "nccl-*.sqsh=r.io/nccl:2, other.sqsh=r.io/other"}


@pytest.mark.parametrize(
    "lines",
    [
        "srun --container-image=./nccl-2.sqsh --container-mounts=./sets:/data a",
        ': "${APPS:=/apps}" "${I:=$APPS/nccl-2.sqsh}" "${M:=$(pwd)/sets:/data}"\n'
        "srun --container-image $I --container-mounts $M a",
        'srun --container-image "${I:-$(dirname $0)/nccl-2.sqsh}" --container-mounts=`pwd`/sets:/data a',
    ],
)
def test_a_profile_has_an_image_for_a_squashfs_file(build, lines):
    built = build(lines, site=IMAGES)
    assert built.container["image"] == "r.io/nccl:2"
    assert "r.io/nccl:2 in place of the file nccl-2.sqsh" in built.notes
    assert {"name": "home", "mountPath": "/data", "subPath": "sets"} in built.container["volumeMounts"]
    with pytest.raises(MoorageError, match="from a file"):
        build(lines.replace("nccl-2", "mpi"), site=IMAGES)


def test_a_step_takes_only_the_files_that_the_jobs_image_stands_for(job):
    body = 'srun --container-image=/a/nccl-2.sqsh echo ran; bash -c "srun --container-image=other.sqsh true"'
    pods = job(body, "--export=MOORAGE_SLURM_IMAGES", environment=IMAGES)
    assert pods.start().wait() == [1]
    assert pods.log().startswith("ran\nsrun: error: --container-image: the job runs in r.io/nccl:2")


@pytest.mark.parametrize("line", ["#SBATCH {}", "srun {} a"])
@pytest.mark.parametrize(
    ("option", "site", "remark"),
    [
        ("--container-name=a", {}, "no other job does"),
        ("--container-mount-home", {}, "does not set HOME"),
        ("--container-mount-home", {"HOME": "/home/lab/ada"}, ""),
        ("--no-container-mount-home", {}, "mounts /home/lab"),
        ("--no-container-remap-root", {}, "may be root"),
        ("--container-remap-root --container-writable --no-container-entrypoint", {}, ""),
    ],
)
def test_each_option_of_pyxis_is_honoured_or_has_a_note(build, line, option, site, remark):
    notes = build(line.format(option), site=site).notes
    assert (notes.startswith(f"a.sh, line 2: {option}") and remark in notes) if remark else not notes


@pytest.mark.parametrize("line", ["#SBATCH --container-env=A,B", "srun --container-env=A,B a"])
def test_container_env_names_variables_to_copy(build, line):
    assert build(line, A="1", B="2", C="3").copied == {"A": "1", "B": "2"}


def test_the_variables_of_pyxis_are_not_ignored_in_silence(build):
    notes = build("export PYXIS_CONTAINER_IMAGE=a", PYXIS_CONTAINER_MOUNTS="/a").notes
    assert notes.endswith("PYXIS_CONTAINER_IMAGE, PYXIS_CONTAINER_MOUNTS")
