"""Tidegate, Ray and their requirements for a host, which needs no package index."""

import contextlib
import functools
import hashlib
import importlib.metadata
import subprocess
import sys
import tarfile
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tidegate.adapters
import tidegate.controller
import tidegate.workers
from tidegate.controller import version
from tidegate.controller.errors import Refusal, TidegateError
from tidegate.controller.processes.hosts import orders, unpacking
from tidegate.controller.processes.hosts.ssh import Shell
from tidegate.controller.processes.hosts.survey import Platform, Survey

NEEDED_BYTES = 400 << 20
_OLDEST_GLIBC_MINOR = 17


Files = Mapping[str, Path]  # by path in site-packages


def needed_bytes(survey: Survey) -> int:
    return 0 if folder_on(survey).name in survey.cached else NEEDED_BYTES


def install(shells: Mapping[str, Shell], surveys: Mapping[str, Survey]) -> None:
    """Put Tidegate on every host. No host gets anything until all that is needed is at hand."""
    bundles = {}
    problems = []
    called_off = threading.Event()
    with contextlib.ExitStack() as stack:
        for platform in {survey.platform for survey in surveys.values()}:
            try:
                bundles[platform] = stack.enter_context(_files_for(platform))
            except Refusal as refusal:
                problems += [f"{host}: {refusal}" for host, survey in surveys.items() if survey.platform == platform]
        if problems:
            raise Refusal(*problems)
        pool = stack.enter_context(ThreadPoolExecutor(16))
        stack.callback(called_off.set)  # by Ctrl-C
        sent = [
            pool.submit(_send, bundles[survey.platform], shells[host], survey, called_off)
            for host, survey in surveys.items()
        ]
        problems = list(filter(None, (sending.result() for sending in sent)))
        if problems:
            raise TidegateError("\n".join(problems))


def _send(files: Files, shell: Shell, survey: Survey, called_off: threading.Event) -> str | None:
    """Send the files to one host, and return what went wrong."""
    session = shell.run_modules([survey.python], orders, unpacking)
    try:
        session.send(str(folder_on(survey)))
        with (
            contextlib.suppress(BrokenPipeError),  # it says why
            session.input,
            tarfile.open(fileobj=session.input, mode="w|", dereference=True) as archive,
        ):
            for name, path in files.items():
                if called_off.is_set():
                    return None
                archive.add(path, name, filter=_as_receivers)
            archive.addfile(tarfile.TarInfo(unpacking.LAST_MEMBER))
        done = session.answer()
    finally:
        error = session.close()
    return None if done else f"{shell.host}: cannot put Tidegate into {survey.cache}: {error}"


def folder_on(survey: Survey) -> Path:
    """The folder differs for any other code, library or interpreter, so that a running deployment keeps its own."""
    digest = hashlib.sha256(repr((_digest(), survey.python, survey.platform)).encode()).hexdigest()
    return Path(survey.cache, digest[:12])


@contextlib.contextmanager
def _files_for(platform: Platform) -> Iterator[Files]:
    """Yield this machine's own libraries if they fit that platform, or else pip's builds of the same releases."""
    local = Platform.local()
    libraries = _libraries().values()
    fits_platform = local.abi == platform.abi and _minor(local.glibc) <= _minor(platform.glibc)
    with tempfile.TemporaryDirectory(prefix="tidegate-pip-") as scratch:
        if fits_platform and all(library.files for library in libraries):
            paths = {str(path): Path(path.locate()) for library in libraries for path in library.files or ()}
            files = {name: path for name, path in paths.items() if _is_wanted(name, path)}
        else:
            _download(platform, scratch)
            files = _files_in(Path(scratch), "")
        yield _tidegate_files() | files | {f"tidegate/controller/{version.STAMP}": version.stamp(Path(scratch))}


def _download(platform: Platform, folder: str) -> None:
    minors = range(_minor(platform.glibc), _OLDEST_GLIBC_MINOR - 1, -1)
    tags = [*(f"manylinux_2_{minor}" for minor in minors), "manylinux2014", "linux"]
    flags = ["--quiet", "--disable-pip-version-check", "--only-binary=:all:", f"--python-version={platform.python}"]
    flags += [f"--platform={tag}_{platform.machine}" for tag in tags]

    def pip(*words: str) -> None:
        command = [sys.executable, "-m", "pip", *words, *flags]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode:
            raise Refusal(
                f"it has Python {platform.python} on {platform.machine} with glibc {platform.glibc or 'missing'}, "
                "which this machine's libraries do not fit, and pip cannot get others here. Install Tidegate on that "
                f"host and run this there. pip says: {' '.join(done.stderr.strip().splitlines()[-1:])}"
            )

    wanted = [f"{need.name}=={_libraries()[canonicalize_name(need.name)].version}" for need in _needs("tidegate")]
    with tempfile.TemporaryDirectory(prefix="tidegate-pip-") as wheels:
        # This takes two steps, since `install` checks a release against its own Python's version.
        pip("download", f"--dest={wheels}", *wanted)
        paths = map(str, Path(wheels).iterdir())
        pip("install", "--no-deps", "--no-compile", "--ignore-requires-python", f"--target={folder}", *paths)


@functools.cache
def _digest() -> str:
    digest = hashlib.sha256(repr(sorted((name, library.version) for name, library in _libraries().items())).encode())
    digest.update(version.commit().encode())
    for name, path in sorted(_tidegate_files().items()):
        digest.update(name.encode() + path.read_bytes())
    return digest.hexdigest()


def _tidegate_files() -> dict[str, Path]:
    """Take the files from where they are imported, since an editable install lists none of them."""
    installed = importlib.metadata.files("tidegate") or ()
    files = {str(path): Path(path.locate()) for path in installed if path.match("*.dist-info/METADATA")}
    for package in (tidegate.adapters, tidegate.controller, tidegate.workers):
        files |= _files_in(Path(package.__path__[0]), f"{package.__name__.replace('.', '/')}/")
    return files


def _files_in(folder: Path, prefix: str) -> dict[str, Path]:
    paths = {f"{prefix}{path.relative_to(folder)}": path for path in folder.rglob("*")}
    return {name: path for name, path in paths.items() if _is_wanted(name, path)}


def _is_wanted(name: str, path: Path) -> bool:
    return not name.startswith(("..", "ray/jars/", "ray/rllib/")) and path.suffix != ".pyc" and path.is_file()


@functools.cache
def _libraries() -> dict[str, importlib.metadata.Distribution]:
    libraries: dict[str, importlib.metadata.Distribution] = {}
    seen = set()
    wanted = list(_needs("tidegate"))
    while wanted:
        need = wanted.pop()
        name = canonicalize_name(need.name)
        with_extras = (name, *sorted(need.extras))
        if with_extras in seen:
            continue
        seen.add(with_extras)
        try:
            libraries[name] = importlib.metadata.distribution(need.name)
        except importlib.metadata.PackageNotFoundError:
            raise Refusal(f"--hosts sends this machine's libraries, and {need.name} is not installed") from None
        wanted += _needs(need.name, *need.extras)
    return libraries


def _needs(name: str, *extras: str) -> Iterator[Requirement]:
    for need in map(Requirement, importlib.metadata.requires(name) or ()):
        if need.marker is None or any(need.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield need


def _minor(glibc: str) -> int:
    return int(glibc.split(".")[1]) if glibc else 0


def _as_receivers(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Root on a host would otherwise give the files to whoever has our number there."""
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mtime = int(member.mtime)
    return member
