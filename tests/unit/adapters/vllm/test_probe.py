import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidegate.adapters.domain.steps import ProbeShape
from tidegate.adapters.memory.probe import prompts_of
from tidegate.adapters.vllm.probe import prompts_within


@given(st.integers(256, 8192), st.integers(1, 50), st.integers(0, 100), st.integers(0, 2), st.integers(200, 20_000))
def test_a_step_holds_its_prompts_with_a_draft_models_slots(step_tokens, requests, taken_tokens, slots, context_tokens):
    free_tokens = step_tokens - taken_tokens
    prompts = prompts_within(ProbeShape(step_tokens, 0, requests), context_tokens, free_tokens, slots)
    assert len(prompts) >= requests and min(new for _, new in prompts) >= 1
    assert free_tokens - 2 * slots <= sum(new + slots for _, new in prompts) <= free_tokens


@pytest.mark.parametrize("shape", [ProbeShape(512, 0, 32), ProbeShape(256, 1024), ProbeShape(0, 64, decodes=8)])
def test_a_shape_that_fits_stays_as_it_is(shape):
    assert prompts_within(shape, 2048, 1024, 1) == prompts_of(shape, 2048)
