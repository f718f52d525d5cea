"""From the variables that a launch has to those that belong in a config."""

import os
import re
from pathlib import PurePath

from tidegate.controller.config.key_checks import KEY_VARIABLES
from tidegate.controller.config.recipes import keys
from tidegate.controller.config.recipes.findings import Findings, Launch
from tidegate.controller.config.recipes.pasting import refuse_typesetting
from tidegate.controller.config.recipes.text import (
    OVER_THERE,
    gap_in,
    is_unknown,
    refer_to_unset,
    refuse_gaps,
    without_unset,
)

# What each node finds for itself, or needs only for a download. An empty one would hide the node's.
_DISPENSABLE = re.compile(
    r"\w+_HOST_IP|\w+_SOCKET_IFNAME|NCCL_IB_HCA|NCCL_IB_GID_INDEX|UCX_NET_DEVICES|(MASTER|HEAD|NODE|HOST)_\w+|"
    r"OMP_NUM_THREADS|HF_TOKEN|HUGGING_FACE_HUB_TOKEN"
)
_OF_FOLDERS = re.compile(r"HF_HOME|H\w+_HUB_CACHE|\w+_CACHE_(DIR|ROOT|HOME)|PYTHONPATH|LD_LIBRARY_PATH")


def settle(launch: Launch, findings: Findings) -> dict[str, str]:
    env = {}
    refuse_typesetting(launch.env.values(), launch.place)
    for name, text in launch.env.items():
        is_dispensable = bool(_DISPENSABLE.fullmatch(name))
        is_a_key = name in KEY_VARIABLES
        if not is_dispensable:
            text = with_references(text, name)
        reason = gap_in(text, name)
        is_a_list = name.endswith("PATH")
        if not text and (is_dispensable or is_a_key):
            outcome = "no key is asked for, as in the recipe" if is_a_key else "the node's own counts"
            findings.note(f"{name} is empty, so it is left out of `env` and {outcome}")
        elif reason is None:
            env[name] = str(text)
        elif is_a_key or (is_unknown(text) and not (is_dispensable or OVER_THERE in reason)):
            refuse_gaps(text, name)
        elif is_a_list and not is_unknown(text) and f"${name}," in reason and without_unset(text).strip(":"):
            env[name] = without_unset(text).strip(":")
        else:
            findings.note(f"{reason}; it is left out of `env`")
    if findings.starts_elsewhere(launch):
        env |= {name: _anchored(text, launch.folder) for name, text in env.items() if _OF_FOLDERS.fullmatch(name)}
    return env


def _anchored(folders: str, start: str) -> str:
    """Give each relative folder of the list its whole path."""
    return ":".join(
        os.path.normpath(PurePath(start, folder)) if re.match(r"[\w.]", folder) else folder
        for folder in folders.split(":")
    )


def with_references(text: str, name: str) -> str:
    """Refer to the unset variables in the value of a variable or a flag, if they are meant for a secret."""
    return refer_to_unset(text, lambda variable: keys.has_secret_name(name) or keys.has_secret_name(variable))
