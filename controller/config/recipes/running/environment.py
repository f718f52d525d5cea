"""The variables and secrets of an engine that runs now, as a config should have them."""

import re
from collections.abc import Mapping, Sequence

from tidegate.controller.config.key_checks import KEY_VARIABLES
from tidegate.controller.config.recipes import keys
from tidegate.controller.config.recipes.text import Reference

_OF_A_LOGIN = re.compile(
    r"_|PWD|OLDPWD|SHLVL|SHELL|HOME|HOSTNAME|USER|LOGNAME|MAIL|LANG(UAGE)?|LC_\w+|(COLOR)?TERM\w*|LS_COLORS|LESS\w*|"
    r"PS[1-4]|PROMPT_COMMAND|HIST\w+|EDITOR|VISUAL|PAGER|DISPLAY|WINDOW\w*|STY|TMUX\w*|MOTD_SHOWN|DEBUGINFOD_URLS|"
    r"(SSH|SUDO|DBUS|GPG|VSCODE|SYSTEMD|MEMORY_PRESSURE|BASH_FUNC|NVM|_CE|CONDA)_.*|XDG_(?!CACHE_HOME)\w+|INVOCATION_ID|"
    r"JOURNAL_STREAM|NOTIFY_SOCKET|MANAGERPID|VIRTUAL_ENV\w*|container|NVIDIA_CTK_\w+"
)
FOR_AN_ENGINE = re.compile(
    r"(VLLM|SGL|NCCL|GLOO|UCX|NVSHMEM|CUDA|CUBLAS|CUDNN|NVIDIA|(PY)?TORCH|TRITON|FLASH|DG_|DEEP|TILELANG|HF_|HUGGING|"
    r"TRANSFORMERS|TOKENIZERS|SAFETENSORS|TIKTOKEN|OMP_|MKL_|KMP_|MALLOC_|LD_|PYTHON|LMCACHE|MOONCAKE|MAX_JOBS|"
    r"DO_NOT_TRACK|XDG_CACHE_HOME).*"
)


def stated_variables(
    env: Mapping[str, str], image_env: Mapping[str, str] | None, shell_env: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables that were set for the engine. Outside an image, this shell shows what any login has."""

    def is_inherited(name: str) -> bool:
        if image_env is not None:
            return image_env.get(name) == env[name] and name not in KEY_VARIABLES
        return shell_env.get(name) == env[name] and not FOR_AN_ENGINE.fullmatch(name)

    def is_noise(name: str) -> bool:
        is_a_moved_home = name == "HOME" and image_env is not None and env[name] not in ("/root", "/")
        return not re.fullmatch(r"[A-Za-z_][\w.]*", name) or bool(_OF_A_LOGIN.fullmatch(name) and not is_a_moved_home)

    return {name: env[name] for name in sorted(env) if not is_noise(name) and not is_inherited(name)}


def with_references(env: Mapping[str, str], words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Replace each secret with a reference: to the variable that has it, or to one that is named after its flag."""
    secret_names = [name for name, value in env.items() if keys.spelled_secrets({name: value}, ())]
    names = {env[name]: name for name in reversed(secret_names)}  # by value

    def referred(value: str, flag: str) -> str:
        name = re.sub(r"\W", "_", flag.lstrip("-")).upper() or "MODEL"
        if value and (name.endswith("API_KEY") or keys.spelled_secrets({name: value}, ())) and value not in names:
            candidates = [name, *(f"{name}_{number}" for number in range(2, len(names) + len(env) + 3))]
            names[value] = next(free for free in candidates if free not in env and free not in names.values())
        return Reference(names[value], is_set=True).mark if value in names else value

    flag = ""
    referring_words = []
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            referring_words.append(flag + equals + referred(value, flag))
        else:
            referring_words.append(referred(word, flag))
    marks = {value: Reference(name, is_set=True).mark for value, name in names.items()}
    referring_env = {name: marks.get(value, value) for name, value in env.items()}
    return referring_env | {name: Reference(name, is_set=True).mark for name in secret_names}, referring_words
