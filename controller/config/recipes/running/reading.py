"""Choose an engine that runs now, and read its launch."""

import itertools
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import psutil

from tidegate.adapters.protocol import settings
from tidegate.controller.config.recipes import docker
from tidegate.controller.config.recipes.findings import Container, Findings, Launch
from tidegate.controller.config.recipes.formats import Imported, convert
from tidegate.controller.config.recipes.running import environment
from tidegate.controller.config.recipes.running.containers import RunningContainer, running_containers
from tidegate.controller.config.recipes.running.processes import (
    RunningEngine,
    mounts_of,
    pid_in_container,
    running_engines,
)
from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.text import ProcessPlace, Word
from tidegate.controller.errors import Refusal
from tidegate.workers.runtimes.secrecy import Secrets

_LISTED_FILES = 5


def import_running(wanted: str | None, shell_env: Mapping[str, str]) -> Imported:
    """Return the config of the engine with that process id or in that container, or else of the only one."""
    containers, problems = running_containers()
    by_mounts = {mounts: container for container in containers if (mounts := mounts_of(container.pid))}
    homes = {engine: by_mounts.get(mounts_of(engine.process.pid) or b"") for engine in running_engines()}
    engine = _choose(wanted, homes, containers, problems)
    findings = Findings(Path.cwd() / "running", {})
    try:
        launch = _launch_of(engine, homes[engine], shell_env, findings, problems)
    except psutil.AccessDenied:
        raise Refusal(f"process {engine.process.pid} is another user's; run the import as that user") from None
    except (psutil.Error, OSError) as error:
        raise Refusal(f"process {engine.process.pid} cannot be read: {error}") from None
    return convert(lambda _: findings.launches.append(launch), findings)


def _choose(
    wanted: str | None,
    homes: Mapping[RunningEngine, RunningContainer | None],
    containers: list[RunningContainer],
    problems: list[str],
) -> RunningEngine:
    if wanted is None:
        engines = list(homes)
        where = "on this machine"
    elif wanted.isdecimal() and len(wanted) < 10 and psutil.pid_exists(int(wanted)):
        process = psutil.Process(int(wanted))
        engines = [engine for engine in homes if engine.is_related_to(process)]
        where = f"in process {wanted}"
    elif any(container.is_called(wanted) for container in containers):
        engines = [engine for engine, home in homes.items() if home and home.is_called(wanted)]
        where = f"in container {wanted}"
    else:
        raise Refusal(f"{wanted} is neither a process nor a container that runs now", *problems)
    engines = [engine for engine in engines if engine.python] or engines[:1]  # the others are stray or remote ranks
    if not engines:
        raise Refusal(f"no server of vLLM or SGLang runs {where}")
    if len(engines) > 1:
        choices = [f"  tidegate import --running {_choice(engine, homes[engine])}" for engine in engines]
        raise Refusal(f"several engines run {where}; choose one:", *choices)
    return engines[0]


def _choice(engine: RunningEngine, home: RunningContainer | None) -> str:
    words = engine.words
    model = ""
    for before, word in itertools.pairwise(("--model", *words)):  # the first word may be the model, with no flag
        if before in ("--model", "--model-path") and not word.startswith("-"):
            model = word
            break
    described = Secrets.among({}, words).scrub(f"{engine.engine} {model}".strip())
    return f"{engine.process.pid}  # {described}" + (f", in container {home.name}" if home else "")


def _launch_of(
    engine: RunningEngine,
    home: RunningContainer | None,
    shell_env: Mapping[str, str],
    findings: Findings,
    problems: list[str],
) -> Launch:
    pid = engine.process.pid
    findings.place = place = ProcessPlace(pid)
    if engine.python is None:
        raise Refusal(
            f"{place}: it has replaced its command line with a title, and no process above it has one of "
            f"{engine.engine}'s; import the file that started it"
        )
    python = engine.python
    container = None
    if home:  # the runtime may read what this user may not
        inside = f"/proc/{pid_in_container(pid)}"
        env = dict(entry.partition("=")[::2] for entry in home.run("cat", f"{inside}/environ").split("\0") if entry)
        folder = home.run("readlink", f"{inside}/cwd").removesuffix("\n")
        container = _container_of(home, folder, findings)
    else:
        env = engine.process.environ()
        folder = engine.process.cwd()
        if _is_in_a_container(pid, env):
            raise Refusal(
                f"{place}: it is in a container that neither Docker nor Podman lists for this user", *problems
            )
        if "/" in python:
            python = os.path.normpath(Path(folder, python))
        else:
            python = shutil.which(python, path=env.get("PATH")) or python
    if settings.VARIABLE in env:
        raise Refusal(f"{place}: Tidegate runs this engine already, so it has a config")
    findings.secrets = Secrets.among(env, engine.words)
    stated = environment.stated_variables(env, home.image_env() if home else None, shell_env)
    left_out = sorted(env.keys() - stated.keys())
    if home is None and left_out:
        findings.remark(f"these variables are a login's or this shell's, and are left out: {', '.join(left_out)}")
    if stated.get("NVIDIA_VISIBLE_DEVICES") in ("all", "void"):  # the runtime's GPU hook has set it
        del stated["NVIDIA_VISIBLE_DEVICES"]
    stated, words = environment.with_references(stated, engine.words)
    interpreter = None if python == "python3" else python
    return Launch(
        place, engine.engine, tuple(Word(word, place) for word in words), stated, folder, interpreter, container
    )


def _container_of(home: RunningContainer, folder: str, findings: Findings) -> Container:
    image = home.image()
    place = findings.place
    if changed := home.changed_files():
        more = f" and {len(changed) - _LISTED_FILES:,} more" if changed[_LISTED_FILES:] else ""
        findings.note(
            f"the container's files differ from its image, and a new container will lack that; add what changed them "
            f"to container.setup, or save them with `{home.runtime} commit`: {', '.join(changed[:_LISTED_FILES])}{more}"
        )
    container = Container(image, home.runtime, root=f"/proc/{home.pid}/root")
    options = [*home.options(), ("-w", folder)]
    return docker.sort_options(docker.Run(place, container), options, Scope(findings, folder)).container


def _is_in_a_container(pid: int, env: Mapping[str, str]) -> bool:
    has_a_mark = any(Path(f"/proc/{pid}/root", mark).exists() for mark in (".dockerenv", "run/.containerenv"))
    has_another_root = not Path(f"/proc/{pid}/root").samefile("/")
    return has_another_root and (has_a_mark or "KUBERNETES_SERVICE_HOST" in env)
