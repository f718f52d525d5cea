"""Run by SGLang's interpreter: NaN in a token that a model leaves out of its last layers reaches the logits."""

from types import SimpleNamespace

import torch

from tests.support.in_engine.cases import report
from tidegate.adapters.patching.hooks import hooked
from tidegate.adapters.sglang import chunk_check, targets, without_kernels

LENGTHS, WIDTH = [5, 1, 7], 64
ALONE = SimpleNamespace(world_size=1)


def step_of(mode="EXTEND"):
    lengths = {"extend_seq_lens": torch.tensor(LENGTHS), "extend_seq_lens_cpu": LENGTHS}
    return SimpleNamespace(forward_mode=SimpleNamespace(name=mode), **lengths)


def states_with(*tokens, rows=13, width=WIDTH):
    states = torch.ones(rows, width)
    states[list(tokens)] = float("nan")
    return states


def marked(check, inputs, mode="EXTEND", group=ALONE):
    written, logits = [], torch.zeros(len(LENGTHS), 9)
    backend = SimpleNamespace(forward_low_ratio_sources=lambda **arguments: written.append(arguments["x"]))
    with hooked(check.hooks()):
        write = targets.V41_LAST_WRITE.load()
        write(backend, layer=SimpleNamespace(layer_id=3), x=inputs, positions=None, forward_batch=None)
    assert written[0] is inputs and backend.tail_source_kv_layer_id == 3
    check.mark(logits, step_of(mode), group)
    return logits.isnan().any(dim=1).tolist()


def v41_marks_the_request_of_any_token_and_forgets_it_with_the_step():
    check = chunk_check.TailCheck()
    for token, request in {0: 0, 4: 0, 5: 1, 6: 2, 12: 2}.items():
        assert marked(check, states_with(token)) == [number == request for number in range(3)]
    assert marked(check, states_with()) == [False] * 3


def v41_takes_no_padding_and_no_decode_step_for_a_prompt():
    check = chunk_check.TailCheck()
    assert marked(check, states_with(13, 15, rows=16)) == [False] * 3
    assert marked(check, states_with(0), "DECODE") == [False] * 3


def v41_marks_what_only_another_rank_has_found():
    group = SimpleNamespace(world_size=2, all_reduce=lambda finds: finds + torch.tensor([0, 1, 0]))
    assert marked(chunk_check.TailCheck(), states_with(), group=group) == [False, True, False]


def v41_keeps_one_buffer_in_and_out_of_inference_mode():
    check = chunk_check.TailCheck()
    with torch.inference_mode():
        marked(check, states_with())
    address = check._has_nan.data_ptr()
    assert marked(check, states_with(5, rows=300)) == [False, True, False] and check._has_nan.data_ptr() == address


def rows_that_only_a_draft_gets_are_read():
    def found(before_norm, captured):
        states = chunk_check.pass_nan_to_last_rows(
            lambda _, states, *rest: states, None, torch.zeros(13, WIDTH), before_norm, captured, step_of()
        )
        return states[[4, 5, 12], 0].isnan().tolist()

    assert found(None, None) == found(None, []) == found(states_with(0, rows=3), None) == [False] * 3
    assert found(states_with(2, width=4 * WIDTH), None) == [True, False, False]
    assert found(None, [states_with(), states_with(7)]) == [False, False, True]
    assert found(None, torch.cat([states_with(), states_with(7)], dim=1)) == [False, False, True]


if __name__ == "__main__":
    without_kernels.install()
    report(
        [
            v41_marks_the_request_of_any_token_and_forgets_it_with_the_step,
            v41_takes_no_padding_and_no_decode_step_for_a_prompt,
            v41_marks_what_only_another_rank_has_found,
            v41_keeps_one_buffer_in_and_out_of_inference_mode,
            rows_that_only_a_draft_gets_are_read,
        ]
    )
