"""Packs a folder of code for --code, without what git ignores and what looks like a secret.

git lists the files even where the folder is in no repository, so that .gitignore means just what it does to git.
"""

import gzip
import io
import os
import re
import stat
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from moorage.core.errors import MoorageError
from moorage.integrations.slurm.sbatch.words import shown

# A Secret holds 1 MiB. The other limits refuse a folder of data before it is read.
_MOST_PACKED = 1_000_000
_MOST_BYTES = 20_000_000
_MOST_FILES = 5_000
_LISTING_SECONDS = 10
_REMEDY = "name a smaller folder or add to its .gitignore, and put the rest in the image or on a volume"

_SECRET_NAMES = """
    .aws .azure .docker .gnupg .kube .ssh .env .env[-._]* *.env .envrc .git-credentials .netrc _netrc .npmrc .pgpass
    .pypirc .s3cfg *.key *.p12 *.pfx credentials credentials.json kaggle.json kubeconfig *.kubeconfig secrets.json
    secrets.toml secrets.yaml secrets.yml
"""
_SAMPLES = (".example", ".sample", ".template")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:\s|\\n)+[\w+/]")


class Archive(NamedTuple):
    """A folder as a .tar.gz, and what the user should know of it."""

    content: bytes
    files: int
    notes: tuple[str, ...]


def pack(folder: Path) -> Archive:
    try:
        return _pack(folder.resolve(strict=True))
    except OSError as error:
        raise MoorageError(f"--code: {shown(str(error.filename or folder))}: {error.strerror}") from None
    except MoorageError as error:
        raise MoorageError(f"--code {shown(str(folder))}: {error}") from None


def _pack(folder: Path) -> Archive:
    if not folder.is_dir():
        raise MoorageError("it is not a folder")
    names, secrets, outward = _sized(folder), [], []
    packed = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w", format=tarfile.GNU_FORMAT) as archive,
    ):
        for name in names:
            path, entry, content = folder / name, tarfile.TarInfo(name), b""
            status = path.lstat()
            entry.mode, entry.mtime = status.st_mode & 0o777, int(status.st_mtime)
            if path.is_symlink():
                entry.type, entry.linkname = tarfile.SYMTYPE, str(path.readlink())
            elif not _is_secret(name):
                content = path.read_bytes()
            if _is_secret(name) or _PRIVATE_KEY.search(content):
                secrets.append(name)
                continue
            if entry.issym() and os.path.normpath(Path(name).parent / entry.linkname).startswith(("/", "..")):
                outward.append(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
            if packed.tell() > _MOST_PACKED:
                break
    if packed.tell() > _MOST_PACKED:
        raise _too_large(folder, names, f"packed it is over {_MOST_PACKED:,} bytes")
    if len(secrets) == len(names):
        raise MoorageError("it has no files, but for those that git ignores or that look like secrets")
    said = {"left out, as they look like secrets": secrets, "links that leave the folder are sent as links": outward}
    notes = (f"--code: {text}: {_some(found)}" for text, found in said.items() if found)
    return Archive(packed.getvalue(), len(names) - len(secrets), tuple(notes))


def _sized(folder: Path) -> list[str]:
    """Return the names of the files and links, unless they are too many or too large."""
    names = []
    for name in _listed(folder):
        names.append(name)
        if len(names) > _MOST_FILES:
            raise MoorageError(f"it has over {_MOST_FILES:,} files; {_REMEDY}")
    if sum((folder / name).lstat().st_size for name in names) > _MOST_BYTES:
        raise _too_large(folder, names, f"it has over {_MOST_BYTES:,} bytes")
    return sorted(names)


def _listed(folder: Path) -> Iterator[str]:
    for name in _ask_git(folder):
        path = folder / name
        # git also lists a file that it tracks and that has been deleted, or whose folder has become a link.
        if not os.path.lexists(path) or path.parent.resolve() != path.parent:
            continue
        mode = path.lstat().st_mode
        if stat.S_ISDIR(mode) and (path / ".git").exists():
            yield from (f"{name.rstrip('/')}/{each}" for each in _listed(path))
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            yield name


def _ask_git(folder: Path) -> list[str]:
    """Return what git tracks or would add. A repository inside the folder is one entry."""
    with tempfile.TemporaryDirectory() as empty:
        elsewhere = []
        if not any((each / ".git").exists() for each in (folder, *folder.parents)):
            _git(folder, "init", "--quiet", "--bare", empty)
            elsewhere = [f"--git-dir={empty}", "--work-tree=."]
        listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard", "--exclude=__pycache__")
        return list(dict.fromkeys(map(os.fsdecode, _git(folder, *elsewhere, *listing).split(b"\0")[:-1])))


def _git(folder: Path, *words: str) -> bytes:
    # A hook's variables would lead it to another repository.
    environment = {name: value for name, value in os.environ.items() if not re.match("GIT_(DIR|WORK|INDEX)", name)}
    try:
        done = subprocess.run(
            ["git", *words], cwd=folder, env=environment, capture_output=True, timeout=_LISTING_SECONDS, check=False
        )
    except FileNotFoundError:
        raise MoorageError("git must be installed, to tell which files are ignored") from None
    except subprocess.TimeoutExpired:
        raise MoorageError(f"it could not be listed in {_LISTING_SECONDS} seconds; {_REMEDY}") from None
    # It only warns of a folder that it cannot read.
    if done.returncode or b"could not open directory" in done.stderr:
        raise MoorageError(f"git cannot list it: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def _is_secret(name: str) -> bool:
    parts = [part for part in name.lower().split("/") if not part.endswith(_SAMPLES)]
    # Only a hidden folder counts, since a package may well be named credentials.
    suspects = [part for part in parts if part.startswith(".") or name.lower().endswith(part)]
    return any(fnmatchcase(part, pattern) for part in suspects for pattern in _SECRET_NAMES.split())


def _too_large(folder: Path, names: list[str], problem: str) -> MoorageError:
    largest = sorted(names, key=lambda name: -(folder / name).lstat().st_size)[:3]
    return MoorageError(f"{problem}, and the largest files are {_some(largest)}; {_REMEDY}")


def _some(names: list[str]) -> str:
    return ", ".join(map(shown, names[:10])) + (f" and {len(names) - 10} more" if names[10:] else "")
