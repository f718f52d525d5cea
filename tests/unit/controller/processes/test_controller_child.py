"""The agent's rule for the controller, with scripted controllers."""

from types import SimpleNamespace

import pytest

from tidegate.controller.processes import controller_child
from tidegate.controller.processes.controller_child import ControllerChild
from tidegate.controller.processes.family import Family
from tidegate.controller.state.run_folder import RunFolder

FACTS = {
    "takes-charge": {"name": "chat"},
    "is-stopped": {"stopping": True},
    "serves": {"served": True},
    "ends-all": {"nothing_left": True},
}


def supervise(tmp_path, monkeypatch, *lives):
    """A life is what a controller does before it ends. The last one repeats. Returns the status and the starts."""
    monkeypatch.setattr(controller_child, "FIRST_WAIT_S", 0)
    starts = []

    def start(command, pass_fds, **options):
        starts.append(life := lives[min(len(starts), len(lives) - 1)].split())
        family = Family(tmp_path, pass_fds[0])
        for word in life:
            family.tell(**({"status": int(word)} if word.isdigit() else FACTS.get(word, {})))
        return SimpleNamespace(ending=lambda: "exited with status 1", kill=lambda: True)

    monkeypatch.setattr(controller_child, "Guarded", start)
    child = ControllerChild(RunFolder(tmp_path), "tidegate", {}, stops=lambda: 0)
    if "with-ray" in lives[0]:
        child.depend_on(SimpleNamespace(endings=0, failure=""), "127.0.0.1:1")
    while child.final is None:
        child.tend()
    return child.final.status, len(starts), "finished" if not child.final.is_unfinished else "to be swept"


@pytest.mark.parametrize(
    ("lives", "outcome"),
    [
        (["2"], (2, 1, "finished")),
        (["crashes"], (1, 1, "to be swept")),
        (["takes-charge ends-all 1"], (1, 1, "finished")),
        (["takes-charge crashes"], (1, 3, "to be swept")),
        (["takes-charge serves crashes"] * 20 + ["takes-charge ends-all 0"], (0, 21, "finished")),
        (["takes-charge serves crashes", "1", "2", "takes-charge ends-all 0"], (0, 4, "finished")),
        (["takes-charge serves crashes", "1"], (1, 8, "finished")),
        (["takes-charge serves is-stopped crashes"], (0, 1, "to be swept")),
        (["takes-charge with-ray serves crashes", *["2"] * 30, "takes-charge ends-all 0"], (0, 32, "finished")),
        (["takes-charge serves 1", "takes-charge ends-all 0"], (0, 2, "finished")),
    ],
    ids=lambda value: ", ".join(dict.fromkeys(map(str, value))),
)
def test_a_controller_is_replaced_only_while_that_can_help(tmp_path, monkeypatch, lives, outcome):
    assert supervise(tmp_path, monkeypatch, *lives) == outcome
