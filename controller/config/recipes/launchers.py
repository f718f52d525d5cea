"""The words that start each engine."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from tidegate.controller.config.recipes.docker import on_host
from tidegate.controller.config.recipes.findings import Container
from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.text import Word, gap_in, known

MENTIONS_A_LAUNCH = re.compile(
    r"(vllm|sglang)\W+serve|sglang\.launch_server|vllm\.entrypoints|(docker|podman)\W+(container\s+)?run\b"
)
_MODULES = {
    "sglang.launch_server": ("sglang", ()),
    "sglang.cli.main": ("sglang", ("serve",)),
    "vllm.entrypoints.openai.api_server": ("vllm", ()),
    "vllm.entrypoints.cli.main": ("vllm", ("serve",)),
}
_PYTHON = re.compile(r"python[\d.]*")
_VLLM_FLAGS = re.compile(r"-tp|--(tensor.parallel.size|gpu.memory.utilization|max.model.len|max.num.seqs)(=.*)?")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_SHARED_FOLDERS = ("/usr/bin", "/usr/local/bin", ".local/bin")  # a script there has no interpreter beside it


def launcher_in(words: Sequence[str]) -> tuple[str, int] | None:
    """Return the engine, and how many words name its launcher."""
    name = PurePath(words[0]).name
    if name in ("vllm", "sglang") and "serve" in words[1:2]:
        return name, 2
    if (_PYTHON.fullmatch(name) or gap_in(name, "")) and "-m" in words[:-1]:
        after = list(words).index("-m") + 2
        engine, verb = _MODULES.get(words[after - 1], ("", ()))
        if engine and tuple(words[after : after + len(verb)]) == verb:
            return engine, after + len(verb)
    return None


def interpreter_of(word: Word, scope: Scope) -> str | None:
    """Return the interpreter of the program that this word names, or None for the usual one."""
    program = PurePath(known(word, "the engine's program"))
    first_on_path = PurePath(scope.env.get("PATH", "").partition(":")[0])
    python = scope.python or (str(first_on_path / "python") if first_on_path.match("*venv*/bin") else None)
    if "/" in word:
        path = program if scope.container else PurePath(scope.path(str(program)))
        if _PYTHON.fullmatch(program.name):
            python = str(path)
        elif not any(map(path.parent.match, _SHARED_FOLDERS)):
            python = str(path.with_name("python"))
    elif _PYTHON.fullmatch(program.name) and not python:
        usual_names = ("python3",) if scope.container else ("python3", "python")
        python = None if program.name in usual_names else program.name
    return python


def engine_behind(words: Sequence[Word]) -> str | None:
    """Name the engine whose command line an image's own program takes, as in `vllm-entrypoint serve MODEL`."""
    if "serve" not in words[1:2] or not words[2:]:
        return None
    if named := re.search("vllm|sglang", PurePath(words[0]).name.lower()):
        return named[0]
    return "vllm" if any(map(_VLLM_FLAGS.fullmatch, words)) else None


def entrypoint_of(container: Container, words: Sequence[Word]) -> tuple[str, ...]:
    """Guess the entrypoint for a command that leaves the program to the image."""
    image = container.image
    is_a_script = words[0].endswith((".sh", ".py"))
    engines = re.findall("vllm|sglang", image.lower())
    takes_a_model = "vllm-openai" in image and "/" in words[0]
    is_for_vllm = any(map(_VLLM_FLAGS.fullmatch, words)) and not _PYTHON.fullmatch(PurePath(words[0]).name)
    if words[0].startswith("-") and ("sglang" in engines or any(word.startswith("--model-path") for word in words)):
        return ("sglang", "serve")
    if words[0] == "serve" and (engines or is_for_vllm):
        return (engines[-1] if engines else "vllm",)
    if words[0].startswith("-") and (engines or is_for_vllm):
        return ("vllm", "serve")
    may_be_a_model = "vllm" in engines or _HUB_NAME.fullmatch(words[0]) or on_host(words[0], container)
    if not is_a_script and "serve" not in words[1:2] and (takes_a_model or (is_for_vllm and may_be_a_model)):
        return ("vllm", "serve")
    return ()
