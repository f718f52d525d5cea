import pytest

from tidegate.controller.config.hand_tuning import CHUNKED, LOGITS, RELEASE, take_over
from tidegate.controller.config.loading import parse_config
from tidegate.controller.errors import Refusal
from tidegate.controller.tuning.knobs import UNBOUNDED_BYTES, knob_ranges, repin


def taken(env, **config):
    return take_over(parse_config({"model": "m", "env": env, **config}))


@pytest.mark.parametrize(
    ("env", "pins"),
    [
        ({RELEASE: 8192, "OTHER": 1}, {"empty_cache_tokens": 8192}),
        ({RELEASE: 0}, {"empty_cache_tokens": 0}),
        ({CHUNKED: 1, LOGITS: 268435456}, {"logits_budget_bytes": 256 << 20}),
        ({CHUNKED: True}, {"logits_budget_bytes": 2 << 30}),
        ({CHUNKED: 0, LOGITS: "1GiB"}, {"logits_budget_bytes": UNBOUNDED_BYTES}),
    ],
)
def test_the_variables_become_pins(env, pins):
    assert taken(env).pins == pins


@pytest.mark.parametrize("tokens", [0, 8192])
def test_a_patched_engines_own_release_is_switched_off_and_its_other_settings_stay(tokens):
    assert taken({RELEASE: tokens, LOGITS: "1g"}).engine_env == {RELEASE: "0", LOGITS: "1073741824"}
    assert taken({CHUNKED: "off"}).engine_env == {CHUNKED: "0"}


@pytest.mark.parametrize("config", [{"adapters": [{"file": "a.py", "module": "m"}]}, {"memory": {"mode": "observe"}}])
def test_they_are_left_alone_for_the_users_own_adapters_and_in_observe_mode(config):
    result = taken({RELEASE: "whatever", CHUNKED: 1}, **config)
    assert not result.pins and not result.engine_env


@pytest.mark.parametrize(
    ("env", "config", "message"),
    [
        ({RELEASE: "lots"}, {}, f"{RELEASE}: 'lots' is not a number of tokens"),
        ({CHUNKED: 2}, {}, "is not 0 or 1"),
        ({CHUNKED: 0}, {"engine": "vllm"}, "vllm always scores in tiles"),
        ({LOGITS: "1g"}, {"prefill": {"max_logits_bytes": "1g"}}, "both set the logits budget"),
        ({}, {"placement": [{"env": {LOGITS: "1g"}}]}, "move it to `env`"),
    ],
)
def test_a_bad_value_is_refused_by_name(env, config, message):
    with pytest.raises(Refusal, match=message):
        taken(env, **config)


def test_a_pin_that_has_no_hook_is_refused():
    with pytest.raises(Refusal, match="logits_budget_bytes needs a hook in the engine"):
        repin({}, {"logits_budget_bytes": 1 << 30}, [], knob_ranges(2048, None, 1, 1 << 40, None))
