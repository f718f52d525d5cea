"""What the next launch does after a boot that ran out of memory."""

import pytest

from tests.support.samples import GIB, MIB, launch_spec, own_gpus
from tidegate.adapters.memory.exhaustion import denied_bytes
from tidegate.adapters.protocol.messages import Measurement, ProbeShape
from tidegate.controller.budget.after_oom import smaller_requests
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.budget.precautions import (
    Precautions,
    Progress,
    Relaunch,
    after_running_out,
    require_state_blocks,
)
from tidegate.controller.errors import Refusal
from tidegate.workers.engines import ENGINES


def at(shape=None, chunk_tokens=8192, **more):
    return Progress(10 * GIB, chunk_tokens, step=shape and Measurement(shape, GIB, GIB, 0), **more)


@pytest.mark.parametrize(
    ("progress", "late_bytes", "said"),
    [
        (at(), 0, "chunks of at most 2,048 tokens"),
        (at(ProbeShape(187, 0), 3000), 0, "chunks of at most 512 tokens"),
        (at(chunk_tokens=4096, stated_requests=1500), 0, "chunks of at most 1,500 tokens"),
        (at(ProbeShape(256, 0), 2048), 0, "chunks of at most 1,024 tokens"),
        (at(ProbeShape(4096, 65536)), 0, "no probe of a chunk of 4,096 tokens on a prefix of 65,536"),
        (at(ProbeShape(512, 0, 512), requests=1024), 0, "at most 256 requests at once"),
        (at(ProbeShape(512, 0, 512)), 0, "no probe of 512 requests"),
        (at(spare_kv_bytes=8 * GIB, requests=256), 0, "1.00 GiB more for graphs and warm-up"),
        (at(spare_kv_bytes=8 * GIB), 5 * GIB, "5.00 GiB more for graphs and warm-up"),
        (at(spare_kv_bytes=MIB, requests=256), 0, "chunks of at most 2,048 tokens, at most 64 requests at once"),
    ],
)
def test_it_gives_up_what_ran_out(progress, late_bytes, said):
    assert str(after_running_out(Precautions(), progress, late_bytes)) == said


def test_the_reserve_for_graphs_grows_until_the_cache_has_no_more_to_give():
    first = after_running_out(Precautions(), at(spare_kv_bytes=8 * GIB))
    assert after_running_out(first, at(spare_kv_bytes=7 * GIB)).warm_up_bytes == 3 * GIB
    assert after_running_out(first, at(chunk_tokens=256, spare_kv_bytes=0)) is None


@pytest.mark.parametrize(
    ("error", "spare_gib", "kept_mib"),
    [
        ("CUDA out of memory. Tried to allocate 5.75 GiB. GPU 0 has a total capacity of 139.81 GiB", 8, 6400),
        ("Tried to allocate 20.00 MiB.\nDuring handling of that:\nTried to allocate 1536.00 MiB.", 8, 2048),
        ("Tried to allocate 5.75 GiB", 4, 4096),
        ("Tried to allocate 512.00 KiB", 8, 1024),
        ("CUDA error: out of memory", 8, 1024),
    ],
)
def test_the_reserve_for_graphs_covers_the_allocation_that_failed(error, spare_gib, kept_mib):
    progress = at(spare_kv_bytes=spare_gib * GIB, denied_bytes=denied_bytes(error))
    assert after_running_out(Precautions(), progress).warm_up_bytes == kept_mib * MIB


def test_too_few_state_blocks_lower_the_default_of_requests_and_refuse_a_stated_one():
    vllm = ENGINES["vllm"]

    def require(blocks, *engine_args):
        stated = bool(vllm.stated_requests(engine_args))
        require_state_blocks(Precautions(), at(requests=1024), blocks, vllm.requests_flag, stated)

    require(1024)
    with pytest.raises(Refusal, match="leaves 235 for 1,024; lower --max-num-seqs"):
        require(235, "--max_num_seqs", "1024")
    with pytest.raises(Relaunch, match="leaves 235 for 1,024, the default of --max-num-seqs") as relaunch:
        require(235, "--enforce-eager")
    spec = launch_spec(max_requests=relaunch.value.precautions.max_requests)
    assert "--max-num-seqs=220" in vllm.arguments(spec)


def test_a_death_for_memory_halves_an_unpinned_chunk_and_gives_its_margin_up_step_by_step():
    def tries(oom_deaths, pinned=False, page_tokens=16):
        found = smaller_requests(BudgetRequest(2 * GIB), own_gpus(9, page_tokens=page_tokens), oom_deaths, pinned)
        return [(request.max_chunk_tokens, round(request.floor_bytes / GIB, 1)) for request in found]

    assert tries(0) == [(2048, 2)] and tries(2) == [(512, 5.2), (512, 3.6), (512, 2)]
    assert tries(1, pinned=True)[0] == (2048, 3.6) and tries(3, page_tokens=768)[0][0] == 768
