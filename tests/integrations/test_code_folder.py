"""--code: which files are sent, and that a pod gets them as they were."""

import base64
import os
import random
import subprocess
from datetime import UTC, datetime
from functools import partial

import pytest

from moorage.adapters.remote import Files
from moorage.integrations.kjob import Builder, MoorageError, code_volume
from moorage.integrations.slurm.inside import CALLED_IN

ODD = ["a b.py", "-n", "é\n.txt", "\udcff", "$(x)", "deep/" + "n" * 200]


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def git(folder, *words):
    subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


@pytest.fixture
def notes():
    return []


@pytest.fixture
def builder(notes):
    return Builder(Files(), datetime.now(UTC), environment={}, note=notes.append).image("i")


@pytest.fixture
def sent(builder, tmp_path):
    """Run the job's init container, and return the folder that it fills."""

    def sent(folder):
        job, (secret,) = builder.mode("Job").code(folder).build()
        (init,) = job["spec"]["template"]["spec"]["initContainers"]
        files = {f"moorage-code/{name}": base64.b64decode(data) for name, data in secret["data"].items()}
        (root := write(tmp_path / "pod", files) / "code").mkdir()
        subprocess.run([f"{root.parent}{word}" if word[0] == "/" else word for word in init["command"]], check=True)
        return root

    return sent


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}


def test_modes_odd_names_and_links_arrive_as_they_were(sent, tmp_path, notes):
    folder = write(tmp_path / "src", dict.fromkeys([*ODD, "run.sh", "private"], b"\0\xff\r\n"))
    modes = {"run.sh": 0o775, "private": 0o600}
    for name, mode in modes.items():
        (folder / name).chmod(mode)
    (folder / "same").symlink_to("run.sh")
    (folder / "data").symlink_to(write(tmp_path / "outside", {"token": "secret"}))
    os.mkfifo(folder / "pipe")
    code = sent(folder)
    assert names_in(code) == {*ODD, *modes, "same", "data"}
    assert {(code / name).read_bytes() for name in ODD} == {b"\0\xff\r\n"}
    assert {name: (code / name).stat().st_mode & 0o777 for name in modes} == modes
    assert [(code / name).readlink().name for name in ("same", "data")] == ["run.sh", "outside"]
    assert notes[-1].endswith("sent as links: data")


@pytest.mark.parametrize("repository", ["none", "own", "above"])
def test_git_its_ignored_files_and_secrets_stay_behind(sent, tmp_path, notes, repository):
    kept = {".gitignore": "*.log\nruns/\n", ".env.example": "", "credentials/__init__.py": "", "lib/a.py": ""}
    secrets = {".env": "", "a/.env.local": "", ".aws/config": "", "deploy": "-----BEGIN RSA PRIVATE KEY-----\nabc"}
    ignored = {"a.log": "", "runs/1": "", "__pycache__/a.pyc": "", "lib/.git-ignored": "", "lib/.gitignore": ".git*"}
    folder = write(tmp_path / "top" / "src", kept | secrets | ignored | {"gone": ""})
    git(folder / "lib", "init")
    if repository != "none":
        git(folder if repository == "own" else folder.parent, "init")
        git(folder, "add", ".env", "gone")
    (folder / "gone").unlink()
    assert names_in(sent(folder)) == set(kept)
    assert notes[-1].endswith(f"look like secrets: {', '.join(sorted(secrets))}")


def test_a_folder_that_is_too_large_is_refused_with_its_largest_files(builder, tmp_path):
    write(tmp_path, {"a.py": "", "weights": random.Random(1).randbytes(1_000_000)})
    with pytest.raises(MoorageError, match="packed it is over 1,000,000 bytes, and the largest files are weights"):
        builder.code(tmp_path)
    # To read it would take minutes.
    os.truncate(tmp_path / "weights", 2**38)
    with pytest.raises(MoorageError, match="over 20,000,000 bytes"):
        builder.code(tmp_path)


@pytest.mark.parametrize(("name", "message"), [(".", "no files"), (".env", "not a folder"), ("no", "No such file")])
def test_what_is_no_folder_of_code_is_refused(builder, tmp_path, name, message):
    with pytest.raises(MoorageError, match=message):
        builder.code(write(tmp_path, {".env": ""}) / name)


def test_a_slurm_script_starts_in_it_and_may_mount_part_of_it(builder, tmp_path):
    script = "#!/bin/bash\nsrun --container-image=other --container-mounts=./src:/app a"
    job, children = builder.mode("Slurm").script(script).code(write(tmp_path, {"src/a": ""})).build()
    pod = job["spec"]["template"]["spec"]
    assert (pod["containers"][0]["workingDir"], pod["initContainers"][0]["image"]) == ("/code", "other")
    assert {"name": "moorage-code", "mountPath": "/app", "subPath": "src"} in pod["containers"][0]["volumeMounts"]
    assert pod["volumes"][-2]["secret"]["secretName"] == children[-1]["metadata"]["name"]


def test_a_job_that_is_submitted_from_the_code_gets_it_too(builder, sent, tmp_path, monkeypatch):
    folder = write(tmp_path / "src", {"sub/a": ""})
    monkeypatch.setattr(code_volume, "inherited", partial(code_volume.inherited, root=sent(folder).parent))

    def submitted_in(called_in, change=lambda builder: builder):
        inner = Builder(Files(), datetime.now(UTC), environment={CALLED_IN: called_in}, note=print)
        job, children = change(inner.image("i").mode("Slurm").script("true")).build()
        return job["spec"]["template"]["spec"]["containers"][0]["workingDir"], [each["data"] for each in children[1:]]

    data = [builder.mode("Job").code(folder).build()[1][0]["data"]]
    assert submitted_in("/code/sub") == ("/code/sub", data)
    assert submitted_in("/home") == ("/home", [])
    assert submitted_in("/home", lambda inner: inner.code(folder)) == ("/code", data)
