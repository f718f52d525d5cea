"""Run by vLLM's interpreter: NaN in a token that DeepSeek-V4.1 leaves out of its late layers reaches their output."""

import torch
from vllm.models.deepseek_v41.decoder_replay_layers import DecoderReplayLayers, ReplayBatch

from tests.support.in_engine.cases import report
from tidegate.adapters.patching.hooks import hooked
from tidegate.adapters.vllm import nans, targets

TOKENS, TAIL = 10, [8, 9]


def outputs_with(hidden_token=None, residual_token=None, tail=TAIL):
    hidden_states, residual = torch.ones(TOKENS, 8), torch.ones(TOKENS, 4, 8)
    if hidden_token is not None:
        hidden_states[hidden_token, 3] = float("nan")
    if residual_token is not None:
        residual[residual_token, 2, 5] = float("nan")
    layers = DecoderReplayLayers(2, lambda _, positions, residual: (2 * residual,), lambda *_: None, set(), "")
    layers.replay_batch = tail and ReplayBatch(torch.tensor(tail), None)
    with hooked({targets.V41_LATE_LAYERS: nans.pass_nan_by_late_layers}):
        return layers._run(hidden_states, torch.arange(TOKENS), residual)[0]


def a_row_before_the_tail_keeps_its_nan():
    assert outputs_with(1, 6).flatten(1).isnan().any(dim=1).nonzero().flatten().tolist() == [1, 6]


def sound_rows_are_as_they_were():
    assert outputs_with()[:, 0, 0].tolist() == [0] * 8 + [2] * 2
    assert (outputs_with(tail=None) == 2).all()


if __name__ == "__main__":
    report([a_row_before_the_tail_keeps_its_nan, sound_rows_are_as_they_were])
