import random
import shlex
import subprocess
import sys
from fractions import Fraction

import pytest

from moorage.core.errors import MoorageError
from moorage.integrations.slurm.pod import hostlists
from moorage.integrations.slurm.request import Alarm, Array, Export, Gpus, format_indexes, parse_array
from moorage.integrations.slurm.sbatch.options import BY_NAME, OPTIONS, VARIABLES, Support, Takes
from moorage.integrations.slurm.sbatch.reading import given, read_request, split_command_line, wrapped

GIB = 2**30
OWN = {"image": True, "profile": True, "dry-run": False, "help": False, "partition-x": False}


def script(directives):
    """A semicolon starts a new directive, so the first is on line 2."""
    lines = "".join(f"#SBATCH {each.strip(' ')}\n" for each in directives.split(";"))
    return f"#!/bin/bash\n{lines}true\n".encode()


def read(directives="", command_line="", ignore_unknown=False, **environment):
    options = split_command_line(shlex.split(command_line), {}).options
    return read_request(script(directives), "job.sh", options, environment, ignore_unknown=ignore_unknown)


def refusal(function, *arguments, **keywords):
    with pytest.raises(MoorageError) as caught:
        function(*arguments, **keywords)
    return str(caught.value)


def test_the_command_line_ends_at_the_script():
    command = split_command_line(shlex.split("-QN2 --job x --nice -c 4 job.sh -n 3 --image -- :"), OWN)
    assert " ".join(map(str, command.options)) == "--quiet --nodes=2 --job-name=x --nice --cpus-per-task=4"
    assert (command.script, command.arguments, command.extra) == ("job.sh", ("-n", "3", "--image", "--", ":"), {})
    assert split_command_line(["--", "-odd.sh"], OWN).script == "-odd.sh"
    assert split_command_line(["-"], OWN).script == "-"
    assert split_command_line(["-J", "--image"], OWN).script is None


def test_the_callers_options_win_when_spelt_in_full_and_spoil_no_abbreviation():
    command = split_command_line(shlex.split("--image a --profile=p --image=b --dry-run -h --part q --prof=all"), OWN)
    assert command.extra == {"image": ["a", "b"], "profile": ["p"], "dry-run": [""], "help": [""]}
    assert [str(option) for option in command.options] == ["--partition=q", "--profile=all"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--imag x", "unknown option --imag (did you mean --image?)"),
        ("--image", "--image: needs a value"),
        ("--dry-run=yes", "--dry-run=yes: takes no value"),
        ("--cpus 2", "--cpus is ambiguous: it could be --cpus-per-gpu, --cpus-per-task"),
        ("--wrap echo hi", "--wrap takes the place of a script, yet 'hi' follows"),
        ("-n1 : -n2 job.sh", "heterogeneous jobs are not supported"),
    ],
)
def test_a_bad_command_line_is_named(words, message):
    assert refusal(split_command_line, words.split(), OWN).startswith(f"command line: {message}")


def test_the_default_name_comes_from_the_script():
    command = split_command_line(["--wrap", "echo 'é' $X"], {})
    assert wrapped(command.wrap) == "#!/bin/sh\necho 'é' $X\n".encode()
    assert read_request(wrapped(command.wrap), "--wrap", command.options, {}).name == "wrap"
    assert read_request(script(""), "runs/a b.sh", (), {}).name == "a b.sh"
    assert read_request(script(""), "-", (), {}).name == "sbatch"


def test_options_made_in_python_count_as_the_command_line():
    options = [given("tasks-per-node", "2"), given("wait", None), given("parsable", None), given("test-only", None)]
    request = read_request(script("--ntasks-per-node=5 -t 1"), "job.sh", options, {"SBATCH_JOB_NAME": "x"})
    assert (request.tasks, request.wait, request.parsable, request.test_only) == ((2,), True, True, True)
    assert request.given == {"ntasks-per-node", "wait", "parsable", "test-only", "time", "job-name"}
    assert "did you mean --ntasks?" in refusal(given, "ntask", "2")
    assert "needs a value" in refusal(given, "ntasks", None)


def test_an_error_names_where_the_option_was():
    assert refusal(read, "-n 2; -t 1h").startswith("job.sh, line 3: --time=1h: expected minutes")
    assert refusal(read, SBATCH_TIMELIMIT="1h").startswith("SBATCH_TIMELIMIT: --time=1h: ")
    assert refusal(read, "", "-t 1h").startswith("command line: --time=1h: ")
    assert refusal(read, "--mem=1G", "--mem-per-cpu=1G") == (
        "command line: --mem-per-cpu=1G: cannot go with --mem=1G (job.sh, line 2)"
    )


@pytest.mark.parametrize(
    ("directives", "message"),
    [
        ("--ntask-per-node=2", "unknown option --ntask-per-node (did you mean --ntasks-per-node?)"),
        ("-J my job", "'job', after --job-name=my, is not an option"),
        ("-J 'open", "the quote ' is not closed"),
        ("hetjob", "heterogeneous"),
        ("\u2013-ntasks=2", "an en dash"),
        ("-\u2013ntasks=2", "an en dash"),
        ("--array=1\u20134", "an en dash"),
        ("--ntasks\u00a02", "a no-break space"),
        ("\u00a0-n 2", "a no-break space"),
        ("-J \u201cmy job\u201d", "curly quotes"),
        ("-n \u0663", "expected a whole number"),
        ("-d afterok:12+5", "--dependency=afterok:12+5: only after takes a delay"),
        ("--deadline=16:00", "not supported"),
        ("-m plane=2", "not supported"),
        ("-w ./hosts", "a file of hosts is not read"),
        ("--export=A-$B=1", "is not the name of a variable"),
        ("--requeue=often", "no value but expedite"),
        ("--gres=gpu:1,shard:2", "shard is not supported"),
        ("--gres=gpu:a100:1,gpu:v100:1", "one model, not a100 and v100"),
        ("--gpus=a100:2 --gpus-per-task=v100:1", "one model, not a100 and v100"),
        ("--gpus=nvidia.com/gpu:1", "only --gpus-per-task"),
        ("--gpus-per-task=a/b/c:1", "not the name of a resource"),
        ("--gpus-per-task=nvidia.com/gpu:1 --gres=gpu:1", "cannot go with --gres"),
        ("--gpus-per-task=2 --gres=gpu:2 --ntasks-per-node=2", "need 4 GPUs"),
        ("--mem-per-task=1Gi --mem=1G", "cannot go with"),
        ("-a 0-100000", "at most 100,000 elements"),
        ("-a 0-999999999", "at most 100,000 elements"),
        ("-a 0-60000,70000-130000", "at most 100,000 elements"),
        ("-a 1-50001 -N2", "100,002 pods"),
        ("-N 2049", "limit of 2,048"),
        ("-n 999999999 --ntasks-per-node=1", "limit of 2,048"),
        ("-n 513", "limit of 512"),
        ("--ntasks-per-node=513", "limit of 512"),
        ("-t 3650-0:1", "at most 3650 days"),
        ("--mem=1025T", "at most 1024T"),
        ("-n 2 -c 40000", "limit of 65,533"),
        ("--gres=gpu:3090", "limit of 1,024"),
        ("-x n[1-999999999999]", "over 65,536 hosts"),
        pytest.param("-n " + "9" * 5000, "up to nine digits", id="a long number"),
        pytest.param("-J " + "x" * 1025, "at most 1,024 characters", id="a long name"),
    ],
)
def test_a_bad_directive_is_refused_by_line_and_cause(directives, message):
    found = refusal(read, directives)
    assert found.startswith("job.sh, line 2: ")
    assert message in found
    assert len(found) < 250


def test_the_limits_themselves_are_allowed():
    assert len(read("-a 1-100000").array.indexes) == 100_000
    assert read("-N 2k --ntasks-per-node=512").tasks == (512,) * 2048
    assert read("-t 3650-0").seconds == 3650 * 86400


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"#!/bin/sh\ntrue\r\n", "line 2 ends in CRLF.*dos2unix"),
        (b"#!/bin/sh\rtrue\r", "CR alone"),
        ("#!/bin/sh\n".encode("utf-8-sig"), "byte order mark.*dos2unix"),
        ("#!/bin/sh\r\n".encode("utf-16"), "UTF-16.*iconv"),
        ("#!/bin/sh\n".encode("utf-16-be"), "UTF-16"),
        (b"#!/bin/sh\n\n\0", "line 3 has a NUL"),
        (b" \n", "empty"),
    ],
)
def test_a_script_that_no_shell_could_run_is_refused_by_name(content, message):
    with pytest.raises(MoorageError, match=f"^job.sh: .*{message}"):
        read_request(content, "job.sh", (), {})


def test_bytes_that_are_not_utf_8_survive_and_messages_stay_printable():
    request = read_request(b"#!/bin/sh\n#SBATCH -J caf\xe9", "job.sh", (), {})
    assert request.name.encode(errors="surrogateescape") == b"caf\xe9"
    assert refusal(read_request, b"#!/bin/sh\n#SBATCH -n \xe9\x1b", "job.sh", (), {}).isprintable()


@pytest.mark.parametrize(
    ("directives", "note"),
    [
        ("--mail-user=me", "--mail-user=me: has no effect, as no mail is sent"),
        ("-n 4", "all 4 tasks go on one node"),
        ("--gpus=16", "all go on one node"),
        ("-N 4 -n 2", "takes 2 node(s), as it has no more tasks"),
        ("-N 2-4", "takes 2 node(s), the fewest that will do"),
        ("-N 2 --gpus=3", "takes 4 GPUs, not 3"),
        ("--mem=0", "whole memory is not known"),
        ("--cpus-per-gpu=2", "no GPU"),
        ("--wrap=true", "only on the command line"),
        ("-J \u201cname\u201d", "curly quotes"),
    ],
)
def test_what_may_surprise_gives_one_note(directives, note):
    (found,) = read(directives).notes
    assert found.startswith("job.sh, line 2: ")
    assert note in found


def test_a_plain_job_has_no_notes_and_leaves_the_rest_to_the_template():
    request = read("-N 2; --ntasks-per-node=4; --gres=gpu:4; -t 10; --dependency=; --begin=now")
    assert (request.notes, request.cpus, request.memory_bytes, request.export) == ((), None, None, Export())


def test_lines_that_only_look_like_directives_give_a_note_for_each_kind():
    content = b"#PBS -l a\n#PBS -l b\n#BSUB -n 2\n #SBATCH -n2\ncd\n#SBATCH -n3\n#SBATCH -n4\n"
    request = read_request(content, "job.sh", (), {})
    assert request.tasks == (1,)
    assert request.notes == (
        "job.sh: the first line does not start with #!, so bash runs the script",
        "job.sh, line 1: #PBS lines are not read; write them as #SBATCH",
        "job.sh, line 3: #BSUB lines are not read; write them as #SBATCH",
        "job.sh, line 4: #SBATCH lines that are indented are ignored, as in Slurm",
        "job.sh, line 6: #SBATCH lines after the first command (line 5) are ignored, as in Slurm",
    )


def test_unknown_directives_can_be_ignored_but_refused_ones_cannot():
    request = read("--site-flag; --site-key value -t 5; -Z 3; --site=x -J kept", ignore_unknown=True)
    assert (request.seconds, request.name, len(request.notes)) == (300, "kept", 4)
    assert "not supported" in refusal(read, "--deadline=16:00", ignore_unknown=True)


@pytest.mark.parametrize(
    "option", [each for each in OPTIONS if each.support is not Support.IMPLEMENTED], ids=lambda each: each.name
)
def test_no_option_is_lost_in_silence(option):
    word = f"--{option.name}=1" if option.takes is Takes.VALUE else f"--{option.name}"
    if option.support is Support.NOTED:
        assert read("", word).notes == (f"command line: {word}: has no effect, as {option.reason}",)
    else:
        assert refusal(read, "", word) == f"command line: {word}: not supported: {option.reason}"


def test_the_table_has_each_name_and_letter_once():
    letters = [option.letter for option in OPTIONS if option.letter]
    assert len(set(letters)) == len(letters)
    assert len({option.name for option in OPTIONS}) == len(OPTIONS)
    assert set(VARIABLES.values()) <= set(BY_NAME)


@pytest.mark.parametrize(
    ("directives", "expected"),
    [
        ("-t 9 --signal=B:sigusr1@90", {"alarm": Alarm(10, 90, to_script=True)}),
        ("-t 9 --signal=R:15", {"alarm": Alarm(15, 60, to_script=False)}),
        ("--export=NIL", {"export": Export()}),
        ("--export=all,A,B=", {"export": Export(True, ("A",), {"B": ""})}),
        ("--exclusive -n2 -c2", {"overcommit": True, "cpus": 4}),
        ("-O -n4", {"overcommit": True, "cpus": 1}),
        ("-o %x-%4a.out -e NONE", {"output": "%x-%4a.out", "error": "/dev/null"}),
        ("--input in --chdir ../a", {"input": "in", "chdir": "../a"}),
        ("-N 1-9:4 -n 6 --ntasks-per-node=2", {"tasks": (2, 1, 1, 1, 1)}),
        ("-N 1-4 -n 1000", {"tasks": (500, 500)}),
        ("--gres=gpu:1g.5gb:2", {"gpus": (Gpus(2, "1g.5gb"),)}),
        ("--gres=gpu:3090:2", {"gpus": (Gpus(2, "3090"),)}),
        ("-n2 --gpus=a100:4 --gpus-per-task=2", {"gpus": (Gpus(4, "a100", per_task=2),)}),
        # kjob's spellings.
        ("--mem=1.5Gi", {"memory_bytes": 3 * GIB // 2}),
        ("-n3 --mem-per-task=2Gi", {"memory_bytes": 6 * GIB}),
        ("-n3 -c 500m --mem-per-cpu=1Gi", {"cpus": Fraction(3, 2), "memory_bytes": 3 * GIB}),
        (
            "-n2 --gpus-per-task=a.io/gpu:1,b.io/tpu:2",
            {"gpus": (Gpus(2, "", "a.io/gpu", 1), Gpus(4, "", "b.io/tpu", 2))},
        ),
        # Scripts that kjob reads otherwise, or not at all.
        (
            "--array=3-11:4; --cpus-per-task=2; --mem-per-cpu=1Gi; --output=o_%A_%a",
            {"array": Array((3, 7, 11)), "cpus": 2, "memory_bytes": 2 * GIB, "output": "o_%A_%a"},
        ),
        (
            "-N 2; -n 6; --cpus-per-task=4; --gpus-per-task=nvidia.com/gpu:1; --mem-per-gpu=8Gi",
            {"tasks": (3, 3), "cpus": 12, "memory_bytes": 24 * GIB, "gpus": (Gpus(3, "", "nvidia.com/gpu", 1),)},
        ),
        ("--array=0-9%3; --time=1-2:30", {"array": Array(tuple(range(10)), 3), "seconds": 95400}),
        ("-n 2; --mem=4G", {"tasks": (2,), "memory_bytes": 4 * GIB}),
        ("--time 10; --exclusive; --job-name=a # note", {"seconds": 600, "name": "a"}),
        ("--array=1-9:2%2", {"array": Array((1, 3, 5, 7, 9), 2)}),
    ],
)
def test_options_reach_the_request(directives, expected):
    request = read(directives)
    assert {field: getattr(request, field) for field in expected} == expected


def test_current_slurms_variable_for_what_each_task_has():
    assert read("-n2 -c4 --gpus-per-task=a100:1").variables["SLURM_TRES_PER_TASK"] == "cpu=4,gres/gpu:a100=1"
    assert read("-c 500m").variables["SLURM_TRES_PER_TASK"] == "cpu=1"
    assert "SLURM_TRES_PER_TASK" not in read("-n2").variables


def test_indexes_are_written_compactly_and_read_back():
    assert format_indexes([32, 0, 6, 16, 20, 24, 28, 6]) == "0,6,16-32:4"
    assert format_indexes([1, 5, 6, 7]) == "1,5-7"
    lots = random.Random(1)
    for _ in range(300):
        indexes = sorted(lots.sample(range(30), lots.randint(1, 25)))
        assert parse_array(format_indexes(indexes)) == Array(tuple(indexes))


def test_host_lists_expand_in_order_and_keep_their_padding():
    assert hostlists.expand("b,g[08-10,7] r[1-2]n[1-2].x,b") == [
        *("b", "g08", "g09", "g10", "g7"),
        *("r1n1.x", "r1n2.x", "r2n1.x", "r2n2.x", "b"),
    ]
    assert hostlists.expand("") == []


@pytest.mark.parametrize(
    "text", ["n[1", "n1]", "n[[1]]", "n[1]]", "n[]", "n[a]", "n[2-1]", "n[1-300][1-300]", "n" * 254]
)
def test_a_bad_host_list_is_a_value_error(text):
    with pytest.raises(ValueError, match=r"brackets|range|hosts|characters"):
        hostlists.expand(text)


def test_reading_imports_nothing_heavy():
    code = "import sys, moorage.integrations.slurm.sbatch.reading; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "moorage.core.api", "kubernetes_asyncio"} & set(modules)


SHAPING = [
    *("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "gpus", "gpus-per-node", "gpus-per-task"),
    *("cpus-per-task", "cpus-per-gpu", "mincpus", "mem-per-cpu", "mem-per-gpu", "mem-per-task"),
]
PIECES = [
    *"012348-:,%@=.[]'\"\\#kGmB \t\n\r\0\u00a0\u0663\u00b2\u212a\udce9",
    *("600", "999999999", "9" * 30, "Gi", "gpu", "a100", "a.io/gpu", "USR1", "ALL", "n[1-3]"),
]


def random_word(lots):
    if lots.random() < 0.7:
        return f"--{lots.choice(SHAPING)}={lots.choice([1, 1, 2, 2, 3, 4, 8, 600, 999999999])}"
    implemented = [option for option in OPTIONS if option.support is Support.IMPLEMENTED]
    name = lots.choice(implemented if lots.random() < 0.8 else OPTIONS).name
    return lots.choice([f"--{name}="] * 6 + [f"--{name[:4]} ", "-"]) + "".join(
        lots.choices(PIECES, k=lots.randint(0, 3))
    )


def test_any_input_gives_a_sound_request_or_a_moorage_error():
    lots = random.Random(7)
    accepted = 0
    for _ in range(4000):
        lines = "".join(f"#SBATCH {random_word(lots)}\n" for _ in range(lots.randint(0, 4)))
        words = [random_word(lots) for _ in range(lots.randint(0, 1))]
        environment = {lots.choice(list(VARIABLES)): lots.choice(PIECES)} if lots.random() < 0.2 else {}
        content = f"#!/bin/sh\n{lines}".encode(errors="surrogateescape")
        try:
            request = read_request(content, "job.sh", split_command_line(words, OWN).options, environment)
        except MoorageError:
            continue
        accepted += 1
        assert 1 <= min(request.tasks) <= max(request.tasks) == request.tasks[0] <= 512
        assert all(each.per_node >= max(1, each.per_task * request.tasks[0]) for each in request.gpus)
        assert request.cpus is None or request.overcommit or request.cpus >= request.cpus_per_task * request.tasks[0]
    assert accepted > 1000
