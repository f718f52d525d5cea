"""Find the engine's launch in a command, through the programs that only start another."""

import contextlib
import dataclasses
import itertools
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import PurePath

from tidegate.controller.config.key_checks import VLLM_KEY
from tidegate.controller.config.recipes import docker, setup
from tidegate.controller.config.recipes.findings import Container, Findings, Launch, Program
from tidegate.controller.config.recipes.launchers import (
    MENTIONS_A_LAUNCH,
    engine_behind,
    entrypoint_of,
    interpreter_of,
    launcher_in,
)
from tidegate.controller.config.recipes.pasting import refuse_typesetting
from tidegate.controller.config.recipes.shell.scope import ALWAYS_SET, Scope
from tidegate.controller.config.recipes.shell.script import follow
from tidegate.controller.config.recipes.text import (
    OVER_THERE,
    Place,
    Word,
    is_unknown,
    known,
    names,
    refuse_gaps,
    unknown,
)
from tidegate.controller.errors import Refusal
from tidegate.workers.runtimes.secrecy import Secrets

_SHELLS = ("bash", "sh", "dash", "zsh")
_PLAIN_WRAPPERS = names("exec nohup env sudo time stdbuf setsid timeout command tini dumb-init nvidia_entrypoint.sh")
_ENVIRONMENTS = names("uv uvx conda mamba micromamba poetry pixi pdm pipenv")
_LOST_WRAPPERS = names("numactl taskset nice ionice chrt srun nsys systemd-run tmux screen")
_QUIET = names("echo printf sleep cat wait trap clear date tail grep head ls pwd printenv which type free df hostname")
_OF_THE_OLD_RUN = names("kill pkill killall pgrep nvidia-smi ulimit umask disown ray")  # a setup has no use for them
_SSH_VALUE_FLAGS = re.compile(r"-\w*[BbcDEeFIiJLlmOopQRSWw]")


def in_container(container: Container, env: dict[str, str], findings: Findings, place: Place) -> Scope:
    variables = _preset(place) | {name: {"0": text} for name, text in env.items()}
    return Scope(findings, container.folder, variables, {*env}, container=container)


class Commands:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._containers: dict[tuple[str | None, str], Scope] = {}  # by host and name, for `docker exec`
        self._entered: Scope | None = None  # a container in which the recipe has opened a shell to type into

    def script(self, text: Word, scope: Scope) -> None:
        follow(text, scope, self.run)

    def run(self, words: Sequence[Word], scope: Scope, given: Word | None = None) -> None:
        self._findings.secrets |= Secrets.among(scope.env, words)
        name = PurePath(words[0]).name
        place = words[0].place
        if self._launches(words, scope):
            return
        if name == "sleep":
            self._findings.sleeps += 1
        if name == "wait" or (name, *words[1:2]) in (("sleep", "infinity"), ("sleep", "inf"), ("tail", "-f")):
            self._findings.lasting_commands += 1
        refuse_typesetting(words[:1], place)
        if words[0].startswith("-"):
            raise Refusal(f"{place}: it begins with a flag; does the line before it lack a backslash?")
        if name in ("docker", "podman"):
            self._docker(words, scope, given)
        elif name in _SHELLS:
            self._shell(words, scope, given)
        elif name == "ssh":
            self._ssh(words, scope, given)
        elif name in (*_PLAIN_WRAPPERS, *_ENVIRONMENTS, *_LOST_WRAPPERS):
            self._wrapped(name, words, scope, given)
        elif name == "ray" and "start" in words:
            self._findings.ray_nodes += 1
            self._findings.lasting_commands += 1
        elif name == "launch-cluster.sh" and "exec" in words[:-1]:
            self._spark_launcher(words, scope)
        elif "/" in words[0] and any(launcher_in(words[index:]) for index in range(1, len(words))):
            self._wrapped(name, words, scope, given)
        elif not ("/" in words[0] and self._script_file(words, scope)) and name not in _QUIET:
            self._other(words, scope, given)

    def _pass_over(self, name: str, words: Sequence[Word], scope: Scope, given: Word | None) -> None:
        program = Program(words[0].place, name)
        if name in _OF_THE_OLD_RUN or "activate" in words:
            self._findings.not_run.append(program)
        elif name != "tee" or not self._findings.launches:  # after a launch, it only keeps the log
            scope.pass_over(program, shlex.join(words) + ("" if given is None else f" <<< {shlex.quote(given)}"))
        if scope.container:
            self._findings.in_image = program

    def _other(self, words: Sequence[Word], scope: Scope, given: Word | None) -> None:
        name = PurePath(words[0]).name
        place = words[0].place
        if any(word == "export" and re.match(r"[A-Z_]+=", setting) for word, setting in itertools.pairwise(words)):
            raise Refusal(f"{place}: something stands before `export`; if it is a terminal's prompt, take it out")
        if scope.container and (engine := engine_behind(words)):
            self._findings.note(
                f"{place}: {name} is taken to start {engine}, and is not run; put what it sets into `env`, and the "
                "interpreter that it uses into `python`"
            )
            self._launches([Word(engine, place), *words[1:]], scope)
        else:
            self._pass_over(name, words, scope, given)
            naming_words = 2 if re.match("python|vllm|sglang", name) else 1
            start = "".join(words[:naming_words])
            if is_unknown(start):
                self._findings.unread = start
            if MENTIONS_A_LAUNCH.search(" ".join(["vllm", *words[1:]])):
                known(words[0], "the program")

    def start_container(self, run: docker.Run, given: Word | None = None, host: str | None = None) -> None:
        scope = self._containers[host, run.name] = in_container(run.container, run.env, self._findings, run.place)
        words = list(run.command)
        if run.entrypoint is None and words and not _is_followed(words):
            if entrypoint := entrypoint_of(run.container, words):
                self._findings.note(f"{run.place}: the image's entrypoint is taken to be `{' '.join(entrypoint)}`")
            words[:0] = [Word(text, run.place) for text in entrypoint]
        findings = self._findings
        first_step = len(findings.steps)
        lasting_commands = findings.lasting_commands
        words = [*(run.entrypoint or ()), *words]
        if words and not words[0].startswith("-"):
            self.run(words, scope.copy(), given)
        else:
            findings.in_image = Program(run.place, f"the entrypoint of {run.container.image}")
            findings.not_run.append(findings.in_image)
        if findings.lasting_commands == lasting_commands:  # its last step keeps the container alive, and never ends
            del findings.steps[first_step:]
        findings.lasting_commands += 1

    def _launches(self, words: Sequence[Word], scope: Scope) -> bool:
        if (launcher := launcher_in(words)) is None:
            return False
        engine, length = launcher
        if self._entered and scope.is_here:
            self._findings.note(f"{words[0].place}: this is taken to be typed into the container that is opened above")
            typed_env = scope.env
            scope = self._entered.copy()
            for name, text in typed_env.items():
                scope.assign(name, {"0": text}, export=True)
        python = interpreter_of(words[0], scope)
        findings = self._findings
        env = scope.env
        may_inherit_key = VLLM_KEY in findings.asked_keys or VLLM_KEY in findings.environment
        if engine == "vllm" and scope.is_here and may_inherit_key and (key := scope.text(VLLM_KEY)):
            env[VLLM_KEY] = key
        if engine == "vllm" and VLLM_KEY in scope.variables.keys() - env.keys() and scope.text(VLLM_KEY):
            findings.note(f"{words[0].place}: {VLLM_KEY} is not exported, so the engine never gets it")
        steps = tuple(step for step in findings.steps if step.container is scope.container)
        findings.launches.append(
            Launch(words[0].place, engine, tuple(words[length:]), env, scope.folder, python, scope.container, steps)
        )
        findings.lasting_commands += 1
        return True

    def _wrapped(self, name: str, words: Sequence[Word], scope: Scope, given: Word | None) -> None:
        place = words[0].place
        launches = len(self._findings.launches)
        for index, word in enumerate(words[1:], 1):
            if (
                _is_followed(words[index:])
                or (word in _QUIET and index <= 2)
                or word.endswith(".sh")
                or (scope.container and engine_behind(words[index:]))
            ):
                self.run(words[index:], scope, given)
                break
            if name in ("tmux", "screen") and MENTIONS_A_LAUNCH.search(word):
                self.script(word, scope.child([]))
                break
            if re.match(r"--env-file|--export=.*=|(--property=)?EnvironmentFile=", word):
                self._findings.unread_variables = unknown(place, f"the options of {name}")
            elif name == "systemd-run" and words[index - 1] in ("-p", "--property") and not word.startswith("Env"):
                continue
            elif setting := re.fullmatch(r"(?s)(?:--setenv=|Environment=)?([A-Za-z_]\w*)=(.*)", word):
                scope.assign(setting[1], {"0": setting[2]}, export=True)
            elif name == "env" and words[index - 1] in ("-u", "--unset"):
                scope.exported.discard(word)
            elif name in ("env", "sudo") and is_unknown(word) and MENTIONS_A_LAUNCH.search(" ".join(words[index:])):
                refuse_gaps(word, f"what {name} sets")
        else:
            if words[1:] and "-v" not in words[1:2]:  # `env` and `command -v` only print
                self._pass_over(name, words, scope, given)
        has_launched = len(self._findings.launches) > launches
        if name in _PLAIN_WRAPPERS or not (has_launched or "activate" in words):
            return
        venv_python = scope.path(".venv/bin/python")
        if name == "uv" and has_launched and scope.is_here and os.path.exists(venv_python):  # noqa: PTH110
            last = self._findings.launches[-1]
            self._findings.launches[-1] = dataclasses.replace(last, python=last.python or venv_python)
        elif name in _ENVIRONMENTS:
            self._findings.note(f"{place}: {name} is left out; set `python` to the interpreter of its environment")
        else:
            self._findings.note(f"{place}: {name} is left out, with its options; Tidegate starts the engine itself")

    def _spark_launcher(self, words: Sequence[Word], scope: Scope) -> None:
        """Follow the launcher of spark-vllm-docker, which runs the command after `exec` on every Spark."""
        place = words[0].place
        end = [*map(str, words)].index("exec")
        pairs = list(itertools.pairwise(map(str, words[: end + 1])))
        options: list[docker.Option] = [("--network", "host"), ("--privileged", None)]
        options += [pair for pair in pairs if pair[0] in ("-e", "--env")]
        run = docker.Run(place, Container(dict(pairs).get("-t", "vllm-node")), entrypoint=[])
        run.command = list(words[end + 1 :])
        self._findings.gpus_per_node = None if "--solo" in words else 1
        run = docker.sort_options(run, options, scope)
        for mod in (value for flag, value in pairs if flag == "--apply-mod"):
            setup.add_mod(mod, run.container, place, self._findings)
        flags = [str(word) for word in words[1:end] if word.startswith("-")]
        if unused := [flag for flag in flags if flag not in ("-e", "--env", "-t", "--solo", "--apply-mod")]:
            self._findings.note(f"{place}: these options of launch-cluster.sh are not used: {', '.join(unused)}")
        self.start_container(run)

    def _shell(self, words: Sequence[Word], scope: Scope, given: Word | None) -> None:
        rest = list(words[1:])
        has_script = False
        while rest and rest[0].startswith(("-", "+")):
            option = rest.pop(0)
            if re.fullmatch(r"-[a-z]*c[a-z]*", option):
                has_script = True
            if re.fullmatch(r"[-+][a-z]*o", option):  # it takes a value, as in `-o pipefail`
                del rest[:1]
        if has_script and rest:
            self.script(rest[0], scope.child(list(rest[2:])))
        elif given is not None and (not rest or "-s" in words):
            self.script(given, scope.child(list(rest)))
        elif not rest:
            if scope.container:
                self._entered = scope
        elif not self._script_file(rest, scope):
            self._pass_over(PurePath(rest[0]).name, words, scope, given)

    def _script_file(self, words: Sequence[Word], scope: Scope) -> bool:
        named_path = scope.path(words[0])
        path = named_path if named_path in self._findings.written else docker.on_host(named_path, scope.container)
        is_script = path is not None and (path in self._findings.written or _is_a_shell_script(path))
        script = self._findings.read(path) if path and is_script else None
        if script is None or not MENTIONS_A_LAUNCH.search(script):
            return False
        inner = scope.child(list(words[1:]))
        inner.variables |= {name: {"0": named_path} for name in ("0", "BASH_SOURCE")}
        self.script(script, inner)
        return True

    def _ssh(self, words: Sequence[Word], scope: Scope, given: Word | None) -> None:
        rest = list(words[1:])
        while rest and rest[0].startswith("-"):
            option_words = 2 if _SSH_VALUE_FLAGS.fullmatch(rest[0]) else 1
            del rest[:option_words]
        command = [word for word in rest[1:] if word != "--"]
        home = self._findings.environment.get("HOME", ".")
        variables = _preset(words[0].place) | {"HOME": {"0": home}}
        there = Scope(self._findings, home, variables, host="".join(rest[:1]))
        if given is not None and (not command or command[0] in _SHELLS):
            self.script(given, there)
        elif command:
            self.script(Word(" ".join(command), command[0].place), there)

    def _docker(self, words: Sequence[Word], scope: Scope, given: Word | None) -> None:
        verb = next((index for index, word in enumerate(words) if word in ("run", "create", "exec")), None)
        there = {name: started for (host, name), started in self._containers.items() if host == scope.host}
        name, _, target = words[-1].partition(":")
        container = there[name].container if name in there else None
        if "cp" in words[1:2] and container and scope.is_here:
            source = scope.path(words[-2]) + ("/." if words[-2].endswith("/.") else "")
            setup.add_copy(source, target, container, words[0].place, self._findings)
            return
        if verb is None or not (verb == 1 or words[1] == "container" or words[1].startswith("-")):
            self._findings.not_run.append(Program(words[0].place, " ".join([PurePath(words[0]).name, *words[1:2]])))
            return
        run = docker.read_run(words[0], words[verb + 1 :], scope)
        by_its_id = next(iter(there.values())) if len(there) == 1 and is_unknown(run.container.image) else None
        if words[verb] != "exec":
            self.start_container(run, given, scope.host)
        elif started := there.get(run.container.image, by_its_id):
            inner = started.copy()
            inner.folder = inner.path(run.container.folder)
            for name, text in run.env.items():
                inner.assign(name, {"0": text}, export=True)
            if run.command:
                self.run(run.command, inner, given)
        elif MENTIONS_A_LAUNCH.search(" ".join([*run.command, given or ""])):
            raise Refusal(f"{run.place}: this file does not start the container, so its image is not known")


def _preset(place: Place) -> dict[str, dict[str, str]]:
    return {name: {"0": unknown(place, f"${name} {OVER_THERE}")} for name in ALWAYS_SET}


def _is_a_shell_script(path: str) -> bool:
    if path.endswith((".sh", ".bash")):
        return True
    if not os.path.isfile(path):  # noqa: PTH113
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:  # noqa: PTH123
        return bool(re.match(rb"#!.*\b(ba)?sh\b", file.readline(100)))
    return False


def _is_followed(words: Sequence[Word]) -> bool:
    programs = ("docker", "podman", "ssh", *_SHELLS, *_PLAIN_WRAPPERS, *_ENVIRONMENTS, *_LOST_WRAPPERS)
    return PurePath(words[0]).name in programs or launcher_in(words) is not None
