"""Each engine boots through the probe and serves the longest prompt that it advertises. Each test is one boot.

Every rank has a limit, so that the tests can share a card.
"""

import shutil

import pytest

from tests.support.gpu import gpu_config
from tests.support.serve import IN_ENGINE, Served, eventually, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.gpu]
MIB = 1 << 20
OUTPUT_TOKENS = 8


def serves_its_whole_context(served, limit_bytes):
    """Returns the budget."""
    print(served.cli("budget").stdout)
    budget = served.json("budget")
    context_tokens = budget["context_tokens"]
    assert served.request("/v1/models")["data"][0]["max_model_len"] == context_tokens
    assert budget["probe"]["chunk_tokens"] == 2048
    usage = served.complete(prompt_of(context_tokens - OUTPUT_TOKENS, seed=1), OUTPUT_TOKENS)["usage"]
    assert usage["total_tokens"] == context_tokens
    assert served.refusal(prompt_of(context_tokens + 1, seed=2))[0] == 400

    eventually(lambda: min(served.metric("tidegate_prefill_tokens_total").values()) >= usage["prompt_tokens"])
    reserved, allocated, peak = (
        served.metric(f"tidegate_memory_{figure}_bytes") for figure in ("reserved", "allocated", "allocated_peak")
    )
    print(served.cli("status").stdout, peak)
    for rank in served.json("status")["ranks"]:
        number = rank["rank"]
        assert rank["memory"]["source"] == "cuda"
        assert budget["ranks"][number]["offered_bytes"] < allocated[number] <= reserved[number]
        assert allocated[number] < peak[number] <= limit_bytes
    assert served.moves() == []
    assert not any(served.metric("tidegate_governor_faults_total").values())
    return budget


def origins(budget):
    return {item["name"]: item["origin"] for item in budget["ranks"][0]["items"]}


def test_sglang(tmp_path):
    config = gpu_config("sglang", "--attention-backend=triton", memory={"limit": "6GiB", "floor": "1GiB"})
    with Served(tmp_path, config) as served:
        budget = serves_its_whole_context(served.ready(), 5120 * MIB)
    assert (budget["context_tokens"], budget["native"], origins(budget)["transient"]) == (131072, [], "measured")


def test_sglang_lowers_the_context_to_what_a_growing_buffer_allows(tmp_path):
    config = gpu_config("sglang", "--attention-backend=torch_native", memory={"limit": "3GiB", "floor": "512MiB"})
    with Served(tmp_path, config) as served:
        budget = serves_its_whole_context(served.ready(), 2560 * MIB)
    assert 16384 < budget["context_tokens"] < 131072


def test_vllm_keeps_its_extensible_kv_cache(tmp_path):
    with Served(tmp_path, gpu_config("vllm", memory={"limit": "6GiB", "floor": "1GiB"})) as served:
        budget = serves_its_whole_context(served.ready(), 5120 * MIB)
    assert "extensible KV" in budget["native"]


def test_vllm_with_dcp_gathers_in_the_probe(tmp_path):
    shutil.copy(IN_ENGINE / "vllm_one_gpu.py", tmp_path)
    config = gpu_config(
        "vllm",
        "--no-enable-extensible-kv-cache",
        "--disable-custom-all-reduce",
        parallel={"tp": 2, "dcp": 2},
        memory={"limit": "4GiB", "floor": "1GiB"},
        env={
            "SPY_FOLDER": str(tmp_path),
            "CUDA_VISIBLE_DEVICES": "0,1",  # Ray lists them in any order
            "VLLM_DISABLE_PYNCCL": 1,
            "VLLM_ALLREDUCE_USE_SYMM_MEM": 0,
        },
        adapters=[{"file": "vllm_one_gpu.py", "module": "vllm.v1.worker.gpu_worker"}],
    )
    with Served(
        tmp_path, config, env={"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}', "CUDA_VISIBLE_DEVICES": "0,1"}
    ) as served:
        budget = serves_its_whole_context(served.ready(), 3072 * MIB)
    assert budget["context_tokens"] == 131072 and "extensible KV" not in budget["native"]
    for rank in (0, 1):  # a full chunk's queries: tokens, this rank's heads, their size
        assert "2048 16 128" in (tmp_path / f"probe-gathers-{rank}").read_text().splitlines()
