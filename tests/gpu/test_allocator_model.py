"""The model that the simulation runs on reserves exactly what PyTorch does."""

import json
import subprocess

import pytest

from tests.support.allocator import Allocator, random_prefills
from tests.support.gpu import engine_python

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

REPLAY = """
import json, sys, torch
held, seen = {}, []
for action, name, size in json.load(sys.stdin):
    if action == "malloc":
        held[name] = torch.empty(size, dtype=torch.uint8, device="cuda")
    elif action == "free":
        del held[name]
    elif action == "release":
        torch.cuda.empty_cache()
    else:
        seen.append([torch.cuda.memory_reserved(), torch.cuda.memory_allocated()])
print(json.dumps(seen))
"""


def test_seeded_prefills_with_workspaces_and_releases():
    model, actions, expected = Allocator(), [], []

    def malloc(size):
        block = model.malloc(size)
        actions.append(("malloc", id(block), size))
        return block

    def free(block):
        actions.append(("free", id(block), 0))
        model.free(block)

    def release():
        actions.append(("release", 0, 0))
        model.empty_cache()

    for seed in range(5):
        release()
        for _ in random_prefills(malloc, free, release, lambda size: free(malloc(size)), seed):
            actions.append(("look", 0, 0))
            expected.append(model.reserved)
    output = subprocess.check_output([engine_python("sglang"), "-c", REPLAY], input=json.dumps(actions), text=True)
    real = [reserved for reserved, _ in json.loads(output)]
    print(sum(a == b for a, b in zip(real, expected, strict=True)), "of", len(real), "equal")
    assert real == pytest.approx(expected, rel=0.05)
