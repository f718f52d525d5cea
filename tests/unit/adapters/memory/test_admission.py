import pytest

from tidegate.adapters.domain.steps import Gap, Split
from tidegate.adapters.memory.admission import mixed_step
from tidegate.adapters.protocol.messages import Knobs

GLM = Split(prompt_tokens=319, step_tokens=1023, weight=13)


@pytest.mark.parametrize(
    ("gap", "decode_tokens", "prompts", "step"),
    [
        (Gap(768, 1024), 3, [250, 250, 250, 1900, 1900, 1900], (3, 8192)),  # all six ran an H100 out of memory
        (None, 3, [250, 250, 250, 1900, 1900, 1900], (5, 753 + 1900 + 1610)),
        (None, 0, [1900, 1900, 1900, 250, 250, 250], (5, 8192)),
        (None, 0, [8000, 5000], (None, 8192)),
        (None, 300, [8000, 5000], (None, 8192)),
        (None, 0, [200] * 50, (None, 8192)),
        (Gap(512, 1024), 0, [7000, 1000, 5000], (2, 8192)),  # what is left for the third would be short
        (Gap(128, 1024), 768, [5000, 5000], (1, 8192)),  # the first always goes on
        (None, 96, [], (None, 8192)),
    ],
)
def test_short_prompts_share_a_step_with_long_ones_as_far_as_its_room_goes(gap, decode_tokens, prompts, step):
    assert mixed_step(Knobs(2, 8192, 0, 0, 0, 0, gap=gap, split=GLM), 8192, decode_tokens, prompts) == step


def test_a_model_whose_short_prompts_cost_no_more_has_no_prompt_looked_up():
    prompts = iter([250, 250, 250, 1900, 1900, 1900])
    assert mixed_step(Knobs(2, 8192, 0, 0, 0, 0), 8192, 3, prompts) == (None, 8192)
    assert len(list(prompts)) == 6
