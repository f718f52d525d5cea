"""The parent's decisions, with scripted controllers."""

import os
import signal
import socket
from types import SimpleNamespace

import pytest

from tidegate.controller.processes import parent
from tidegate.controller.processes.family import Family


def supervise(tmp_path, monkeypatch, *lives):
    """A life is what a controller does before it ends. The last one repeats. Returns the status and the starts."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(parent, "FIRST_WAIT_S", 0)
    starts = []

    told, news = os.pipe()
    os.set_blocking(told, False)

    def start(family, name, facts):
        starts.append(life := lives[min(len(starts), len(lives) - 1)].split())
        if "takes-charge" in life:
            family.tell(name="chat", embedded="on-a-cluster" not in life)
        if "with-ray" in life:
            family.tell(ray_address=f"127.0.0.1:{ray.getsockname()[1]}")
        if "is-stopped" in life:
            family.tell(stopping=True)
        if "serves" in life:
            family.tell(served=True)
        if "ends-all" in life:
            family.tell(nothing_left=True)
        if life[-1].isdigit():
            family.tell(status=int(life[-1]))
        return SimpleNamespace(wait=lambda: 1)

    monkeypatch.setattr(Family, "start", start)
    with (
        os.fdopen(told, "rb", buffering=0) as lines,
        os.fdopen(news, "wb"),
        socket.create_server(("127.0.0.1", 0)) as ray,
    ):
        return parent.Parent(Family(tmp_path / "no-such-folder", 0, news), lines).supervise([]), len(starts)


@pytest.mark.parametrize(
    ("lives", "outcome"),
    [
        (["2"], (2, 1)),
        (["crashes"], (1, 1)),
        (["takes-charge ends-all 1"], (1, 1)),
        (["takes-charge crashes"], (1, 3)),
        (["takes-charge serves crashes"] * 20 + ["takes-charge ends-all 0"], (0, 21)),
        (["takes-charge serves crashes", "1", "2", "takes-charge ends-all 0"], (0, 4)),
        (["takes-charge serves crashes", "1"], (1, 8)),
        (["takes-charge serves is-stopped crashes"], (0, 1)),
        (["takes-charge with-ray serves crashes", *["2"] * 30, "takes-charge ends-all 0"], (0, 32)),
        (["takes-charge serves 1", "takes-charge ends-all 0"], (0, 2)),
        (["takes-charge on-a-cluster serves crashes", "1"], (1, 8)),
    ],
    ids=lambda value: ", ".join(dict.fromkeys(map(str, value))),
)
def test_a_controller_is_replaced_only_while_that_can_help(tmp_path, monkeypatch, lives, outcome):
    assert supervise(tmp_path, monkeypatch, *lives) == outcome
