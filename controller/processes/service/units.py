"""The text of a service's unit. Pure."""

import math
import os
import string
from collections.abc import Sequence
from dataclasses import dataclass

DAY_S = 24 * 3600
STOP_S = 120  # beyond the drain
_PLAIN_BYTES = frozenset(f"{string.ascii_letters}{string.digits} /._-:=@+,".encode())


@dataclass(frozen=True)
class Timeouts:
    boot_s: float
    drain_s: float


def name_of(label: str) -> str:
    """No deployment's own unit can have the name of another host's, and `systemd-analyze` trips over a colon."""
    name, _, host_number = label.partition(":")
    return f"tidegate_host{host_number}-{name}.service" if host_number else f"tidegate-{name}.service"


def text(label: str, command: Sequence[str], is_first: bool, timeouts: Timeouts, machine_id: str) -> str:
    """Write the unit of a single machine or a first host, or else of another host."""
    if is_first:
        # `tidegate stop` ends the agent with status 0. Ten tries span the minutes that a mount or a driver may need.
        restart, wait_s, starts = "on-failure", 30, 10
    else:
        # It goes back to waiting for the first host, so each start of that one takes a start of this.
        restart, wait_s, starts = "always", 2, 100
    # Ten boots that each run into their timeout must fall within this, or they would go on for ever.
    limit_s = max(DAY_S, math.ceil(24 * timeouts.boot_s))
    # systemd refuses some characters in a program's path that it takes in an argument.
    words = ["/bin/sh", "-c", 'exec "$@"', "sh", *command]
    lines = [
        "# Written by `tidegate service install`. `tidegate service remove` takes it away.",
        "[Unit]",
        f"Description=Tidegate: {label}",
        *([f"ConditionHost={machine_id}"] if machine_id else []),  # other machines may share this home
        f"StartLimitIntervalSec={limit_s}",
        f"StartLimitBurst={starts}",
        "",
        "[Service]",
        f"ExecStart={' '.join(map(quoted, words))}",
        f"Restart={restart}",
        f"RestartSec={wait_s}",
        "# The agent lets requests finish and ends its children. If it is killed, their guards clear up.",
        "KillMode=process",
        f"TimeoutStopSec={math.ceil(timeouts.drain_s) + STOP_S}",
        "# A rank that the kernel kills for memory must not take the agent along.",
        "OOMPolicy=continue",
        "LimitNOFILE=65536:524288",
        "LimitMEMLOCK=infinity",
        "",
        "[Install]",
        "WantedBy=default.target",
    ]
    return "\n".join(lines) + "\n"


def quoted(word: str) -> str:
    """Spell one word of a command so that systemd finds no specifier, variable or line break in it."""

    def spelled(byte: int) -> str:
        if chr(byte) in "%$":  # these are replaced after the escapes are
            return chr(byte) * 2
        return chr(byte) if byte in _PLAIN_BYTES else f"\\x{byte:02x}"

    return '"' + "".join(map(spelled, os.fsencode(word))) + '"'
