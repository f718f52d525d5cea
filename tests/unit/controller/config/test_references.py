import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidegate.controller.config.loading import bind, parse_config
from tidegate.controller.config.resolved import examine
from tidegate.controller.config.source import Source
from tidegate.controller.errors import Refusal


def bound(environment, **keys):
    return parse_config(bind({"model": "m", **keys}, environment))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("${KEY}", "k-123"),
        ("a${KEY}b${KEY}", "ak-123bk-123"),
        ("${KEY:-other}", "k-123"),
        ("${UNSET:-other}", "other"),
        ("${EMPTY:-other}", "other"),
        ("${UNSET:-}", ""),
        ("$${KEY}", "${KEY}"),
        ("$KEY and 5$", "$KEY and 5$"),
    ],
)
def test_a_reference_is_taken_from_the_environment(typed, meant):
    keys = {"env": {"A": typed}, "engine_args": ["--a", typed], "placement": [{"env": {"B": typed}}]}
    config = bound({"KEY": "k-123", "EMPTY": ""}, **keys)
    assert [config.env["A"], config.engine_args[1], config.placement[0].env["B"]] == [meant] * 3


@settings(derandomize=True, max_examples=300)
@given(st.text("${}:-'\"\\ \n\rA=é#"))
def test_a_value_stays_one_literal_word_however_often_the_config_is_passed_on(value):
    document = {"model": "m", "env": {"A": "${A}"}, "engine_args": "--a ${A} --b=${A} --c 1"}
    passed_on = json.loads(json.dumps(bind(document, {"A": value})))
    config = parse_config(bind(passed_on, {"A": "another machine's"}))
    assert (config.env, config.engine_args) == ({"A": value}, ["--a", value, f"--b={value}", "--c", "1"])


def test_every_unset_or_malformed_reference_is_listed_with_its_key():
    with pytest.raises(Refusal) as refused:
        bound({}, env={"A": "${ONE}", "B": "${TWO:?}", "C": "${A:-${B}}"}, engine_args="--api-key ${TEAM_KEY}")
    assert [problem.partition(";")[0] for problem in refused.value.problems] == [
        "env.A: ONE is not set in the environment",
        "env.B: a reference is ${NAME} or ${NAME:-default}",
        "env.C: a reference is ${NAME} or ${NAME:-default}",
        "engine_args: TEAM_KEY is not set in the environment",
    ]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("engine_args: --api-key ${EMPTY}", "engine_args: --api-key is empty"),
        ("engine_args: --api_key=${EMPTY} --dtype half", "engine_args: --api-key is empty"),
        ("engine_args: --api-key good-key ${UNSET:-}", "engine_args: --api-key is empty"),
        ("engine_args: --api-key", "engine_args: --api-key is empty"),
        ("env: {VLLM_API_KEY: '${EMPTY}'}", "env: VLLM_API_KEY is empty"),
        ("placement: [{env: {VLLM_API_KEY: ' '}}]", "placement[0].env: VLLM_API_KEY is empty"),
        ("engine_args: --api-key $TEAM_KEY", "engine_args: --api-key would be a variable's name"),
        ("container: {image: i, args: '-e VLLM_API_KEY=${KEY}'}", "container.args: VLLM_API_KEY would be a variable's"),
    ],
)
def test_a_key_that_is_empty_or_only_a_variables_name_is_refused(model_folder, monkeypatch, line, problem):
    monkeypatch.setenv("EMPTY", "")
    (path := model_folder / "chat.yaml").write_text(f"model: {model_folder}\nengine: vllm\n{line}")
    (only,) = examine(Source(str(path))).problems
    assert only.startswith(problem)
