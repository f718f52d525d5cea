"""Run by vLLM's interpreter, with Triton's: the scan of keys on both model runners, the first with its own tables."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu_input_batch import CachedRequestState, InputBatch

from tests.support.in_engine.cases import report
from tidegate.adapters.patching.sources import Sources
from tidegate.adapters.vllm import nans, targets

sys.path.append(os.environ["TRITON_FOLDER"])  # vLLM's build for a CPU has none
from tidegate.adapters.nans import keys
from tidegate.adapters.vllm.keys import FirstRunnerKeyCheck, KeyCheck

BLOCKS, HEADS, HEAD_SIZE, BLOCK_TOKENS, DRAFTS = 12, 2, 64, 16, 2
TABLE, PROMPT_TOKENS = [[3, 7, 1], [5, 2, 11]], 36
CPU = torch.device("cpu")
keys.PROGRAMS, keys.LAYERS_PER_LOAD, keys.SLIVERS_PER_LOAD = 2, 2, 64  # the interpreter runs one after another


class Attention(torch.nn.Module):
    layer_name, kv_cache_dtype, num_kv_heads, head_size = "layer", "auto", HEADS, HEAD_SIZE
    impl = type("FlashAttentionImpl", (), {"vllm_flash_attn_version": 3})()

    def __init__(self, damaged_token):
        """One number of the second request's keys is NaN, which the samples of a first step miss."""
        super().__init__()
        self.kv_cache = torch.zeros(BLOCKS, HEADS, BLOCK_TOKENS, 2 * HEAD_SIZE, dtype=torch.bfloat16)
        block, place = divmod(damaged_token, BLOCK_TOKENS)
        self.kv_cache[TABLE[1][block], 1, place, HEAD_SIZE - 1] = float("nan")


def runner_with(damaged_token, **attributes):
    groups = [SimpleNamespace(layer_names=["layer"]), SimpleNamespace(layer_names=["an encoder's"])]
    config = SimpleNamespace(kv_cache_groups=groups)
    return SimpleNamespace(model=Attention(damaged_token), kv_cache_config=config, device=CPU, **attributes)


def found_by_first_runner(damaged_token, computed, scheduled, output_tokens=0, other_ranks_marks=(0, 0)):
    """Return the requests that get NaN from a step in which both have so many tokens."""
    inputs = InputBatch(4, 64, 64, CPU, 32, [BLOCK_TOKENS], [4])
    for number, blocks in enumerate(TABLE):
        prompt, output = [1] * PROMPT_TOKENS, [1] * output_tokens
        inputs.add_request(
            CachedRequestState(str(number), prompt, [], SamplingParams(), None, (blocks,), computed, output)
        )
    inputs.block_table.commit_block_table(len(TABLE))
    runner = runner_with(
        damaged_token,
        input_batch=inputs,
        dcp_world_size=1,
        num_spec_tokens=DRAFTS,
        seq_lens=torch.tensor([computed + scheduled] * 2 + [0, 0], dtype=torch.int32),
        query_start_loc=SimpleNamespace(np=np.arange(5) * scheduled),
        discard_request_mask=SimpleNamespace(np=np.full(4, computed + scheduled < PROMPT_TOKENS + output_tokens)),
    )
    tp_group = SimpleNamespace(all_reduce=lambda marks: marks + torch.tensor(other_ranks_marks))
    runner.tidegate_keys = FirstRunnerKeyCheck(runner, tp_group)
    output = nans._sample_on_first_runner(lambda *_: SimpleNamespace(), runner, torch.zeros(2, 32), None)
    return output.tidegate_has_nan.nonzero().flatten().tolist()


def the_first_runner_has_what_is_read():
    assert Sources.of("vllm").first_problem(targets.FIRST_RUNNER_KEYS) == ""


def the_first_runner_reads_all_keys_before_a_first_token():
    assert found_by_first_runner(5, computed=PROMPT_TOKENS - 1, scheduled=1) == [1]
    assert found_by_first_runner(5, computed=PROMPT_TOKENS, scheduled=8, output_tokens=8) == [1]
    assert found_by_first_runner(5, computed=16, scheduled=16) == []


def the_first_runner_reads_new_keys_and_no_drafts():
    decoding = {"computed": 40, "scheduled": 1 + DRAFTS, "output_tokens": 5}
    assert [found_by_first_runner(token, **decoding) for token in (5, 40, 41)] == [[], [1], []]


def the_first_runner_learns_of_another_ranks_find():
    assert found_by_first_runner(47, PROMPT_TOKENS - 1, 1, other_ranks_marks=(float("nan"), 0)) == [0]


def the_second_runner_marks_a_requests_first_logits():
    tables = SimpleNamespace(block_sizes=[BLOCK_TOKENS], input_block_tables=[torch.tensor(TABLE, dtype=torch.int32)])
    runner = runner_with(5, block_tables=tables, num_speculative_steps=0, dcp_size=1, dtype=torch.bfloat16)
    computed = np.full(2, PROMPT_TOKENS - 4)
    step = SimpleNamespace(
        num_reqs=2,
        logits_indices=torch.tensor([3, 7]),
        num_computed_prefill_tokens_np=computed,
        num_computed_tokens_np=computed,
        num_scheduled_tokens=np.full(2, 4),
        is_prefilling_np=np.full(2, True),
        prefill_len_np=computed + 4,
        seq_lens=torch.full((2,), PROMPT_TOKENS, dtype=torch.int32),
    )
    hidden_states = torch.zeros(8, 4)
    KeyCheck(runner).mark(hidden_states, step)
    assert hidden_states.isnan().any(dim=1).nonzero().flatten().tolist() == [7]


CASES = (
    the_first_runner_has_what_is_read,
    the_first_runner_reads_all_keys_before_a_first_token,
    the_first_runner_reads_new_keys_and_no_drafts,
    the_first_runner_learns_of_another_ranks_find,
    the_second_runner_marks_a_requests_first_logits,
)

if __name__ == "__main__":
    report(CASES)
