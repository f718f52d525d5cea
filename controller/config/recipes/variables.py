"""From the variables that a launch has to those that belong in a config."""

import re

from tidegate.controller.config.recipes.findings import Findings, Launch
from tidegate.controller.config.recipes.text import OVER_THERE, gap_in, is_unknown, known, without_unset
from tidegate.workers.runtimes.secrecy import Secrets

# What each node finds for itself, or needs only for a download.
_DISPENSABLE = re.compile(
    r"\w+_HOST_IP|\w+_SOCKET_IFNAME|NCCL_IB_HCA|NCCL_IB_GID_INDEX|UCX_NET_DEVICES|(MASTER|HEAD|NODE|HOST)_\w+|"
    r"OMP_NUM_THREADS|HF_TOKEN|HUGGING_FACE_HUB_TOKEN"
)


def settle(launch: Launch, findings: Findings, for_print: bool) -> dict[str, str]:
    withheld = Secrets.among(findings.borrowed).values if for_print else frozenset()
    env = {}
    for name, text in launch.env.items():
        reason, is_a_list = gap_in(text, name), name.endswith("PATH")
        if any(secret in text for secret in withheld):
            findings.note(f"{name} is left out, as it holds a secret of this shell; `serve` on the recipe passes it on")
        elif reason is None:
            env[name] = str(text)
        elif is_unknown(text) and not (_DISPENSABLE.fullmatch(name) or OVER_THERE in reason):
            known(text, name)
        elif is_a_list and not is_unknown(text) and f"${name}," in reason and without_unset(text).strip(":"):
            env[name] = without_unset(text).strip(":")
        else:
            findings.note(f"{reason}; it is left out of `env`")
    return env
