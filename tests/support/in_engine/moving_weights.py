"""An adapter that has a CPU rank move its weights out in a sleep, as a GPU's does. That is an emulation: it frees
nothing here. A file `damage` in MOVING_FOLDER has one byte of the host's copy changed, once."""

import os
from pathlib import Path

from tidegate.adapters.weights.arena import Arena
from tidegate.adapters.weights.kept_weights import KeptWeights


def install(module):
    move_back = Arena.move_back

    def checked_move_back(arena):
        assert arena.size_bytes == 0
        if (damage := Path(os.environ["MOVING_FOLDER"], "damage")).exists():
            damage.unlink()
            next(iter(arena._on_host[0].values()))[7] ^= 1
        move_back(arena)
        print("the weights have moved back", flush=True)

    KeptWeights.can_be_moved = property(lambda weights: not weights.why_not)
    Arena.move_back = checked_move_back
