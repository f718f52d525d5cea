import pytest

from tidegate.controller.config.resolved import examine_document


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"engine_args": "--served-model-name chat \u2014api-key open-sesame"}, "em dash"),
        ({"engine_args": "--api-key \u201copen-sesame\u201d"}, "straight quote"),
        ({"engine": "vllm", "env": {"VLLM_API_KEY": "\u2018open-sesame\u2019"}}, "straight quote"),
        ({"engine": "vllm", "env": {"VLLM_API_KEY": "open-sesame\r"}}, "line break"),
        ({"engine_args": "--api-key -open-sesame"}, "--api-key="),
        ({"engine_args": "--api-key sk-$TEAM"}, "variable's name"),
        ({"engine_args": "--api-key $team_key"}, "variable's name"),
        ({"container": {"image": "i", "args": "-e HF_TOKEN=${HF_TOKEN}"}}, "HF_TOKEN would be a variable's name"),
        ({"env": {"VLLM_API_KEY": "open-sesame"}}, "sglang does not read VLLM_API_KEY"),
    ],
)
def test_a_key_that_would_not_work_as_meant_is_refused_and_not_shown(model_folder, config, cause):
    problems = "\n".join(examine_document({"model": str(model_folder), **config}, model_folder).problems)
    assert cause in problems and "open-sesame" not in problems


@pytest.mark.parametrize("key", ["pa$$word", "x$Y7", "$2b$12$abc", "two words"])
def test_a_key_may_hold_signs(model_folder, key):
    document = {"model": str(model_folder), "engine_args": ["--api-key", key]}
    assert examine_document(document, model_folder).problems == ()
