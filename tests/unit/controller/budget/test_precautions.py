"""What the next launch does after a boot that ran out of memory."""

import pytest

from tests.support.samples import GIB, MIB, launch_spec
from tidegate.adapters.domain.steps import Measurement, ProbeShape
from tidegate.adapters.memory.exhaustion import denied_bytes
from tidegate.controller.budget.precautions import (
    Precautions,
    Progress,
    Relaunch,
    after_running_out,
    require_state_blocks,
    with_doubled_margin,
)
from tidegate.controller.errors import Refusal
from tidegate.workers.engines import ENGINES


def at(shape=None, chunk_tokens=8192, **more):
    return Progress(10 * GIB, chunk_tokens, 256 * MIB, step=shape and Measurement(shape, GIB, GIB, 0), **more)


@pytest.mark.parametrize(
    ("progress", "description"),
    [
        (at(), "chunks of at most 2,048 tokens"),
        (at(ProbeShape(187, 0), 3000), "chunks of at most 512 tokens"),
        (at(chunk_tokens=4096, stated_requests=1500), "chunks of at most 1,500 tokens"),
        (at(ProbeShape(256, 0), 2048), "chunks of at most 512 tokens"),
        (at(ProbeShape(4096, 65536)), "no probe of a chunk of 4,096 tokens on a prefix of 65,536"),
        (at(ProbeShape(512, 0, 512), requests=1024), "at most 256 requests at once"),
        (at(ProbeShape(512, 0, 512)), "no probe of 512 requests"),
        (at(spare_kv_bytes=8 * GIB, requests=256), "256 MiB more margin"),
        (at(spare_kv_bytes=8 * GIB, denied_bytes=5 * GIB), "5.00 GiB more margin"),
        (at(spare_kv_bytes=MIB, requests=256), "chunks of at most 2,048 tokens, at most 64 requests at once"),
    ],
)
def test_it_gives_up_what_ran_out(progress, description):
    assert str(after_running_out(Precautions(), progress)) == description


def test_the_margin_doubles_until_the_cache_has_no_more_to_give():
    first = after_running_out(Precautions(), at(spare_kv_bytes=8 * GIB))
    assert after_running_out(first, at(spare_kv_bytes=7 * GIB)).added_margin_bytes == 768 * MIB
    assert after_running_out(first, at(chunk_tokens=256, spare_kv_bytes=0)) is None


@pytest.mark.parametrize(
    ("error", "spare_gib", "kept_mib"),
    [
        ("CUDA out of memory. Tried to allocate 5.75 GiB. GPU 0 has a total capacity of 139.81 GiB", 8, 5888),
        ("Tried to allocate 20.00 MiB.\nDuring handling of that:\nTried to allocate 1536.00 MiB.", 8, 1536),
        ("Tried to allocate 5.75 GiB", 4, 4096),
        ("Tried to allocate 512.00 KiB", 8, 256),
        ("CUDA error: out of memory", 8, 256),
    ],
)
def test_the_margin_covers_the_allocation_that_failed(error, spare_gib, kept_mib):
    progress = at(spare_kv_bytes=spare_gib * GIB, denied_bytes=denied_bytes(error))
    assert after_running_out(Precautions(), progress).added_margin_bytes == kept_mib * MIB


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
    assert "--max-num-seqs=205" in vllm.arguments(spec)


@pytest.mark.parametrize("memory_gib", [3, 80])
def test_deaths_in_service_add_no_more_than_an_eighth_of_the_memory(memory_gib):
    precautions = Precautions()
    for _ in range(20):
        precautions = with_doubled_margin(precautions, memory_gib * GIB)
    assert precautions.added_margin_bytes == memory_gib * GIB // 8
