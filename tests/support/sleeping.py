"""Two models whose pinned caches do not fit together, so that they take turns and sleep in between."""

import json

import pytest

from tests.support.kept import ServedWithKeptCache
from tests.support.serve import eventually
from tests.support.served_models import ServedModels
from tidegate.workers.engines.canary import long_prompt

PROMPTS = {"a": long_prompt(600), "b": [200, *long_prompt(1500)]}  # a trained model is sure how they go on


class TakingTurns(ServedModels):
    def __init__(self, folder, config, kv_bytes):
        models = [{"name": name, "model": config["model"], "start": "on_demand"} for name in PROMPTS]
        defaults = {key: value for key, value in config.items() if key != "model"}
        super().__init__(folder, defaults | {"memory": config["memory"] | {"kv": kv_bytes}, "models": models})

    def answer_of(self, name):
        return ServedWithKeptCache.answer(self[name], PROMPTS[name]).logprobs

    def generations(self):
        return [self.status_of(name)["generation"] for name in PROMPTS]

    def news_of(self, name):
        return [
            event["message"] for event in json.loads(self.cli("events", "--json", "--model", name).stdout)["events"]
        ]

    def await_sleep(self, name):
        eventually(lambda: "it sleeps" in self.models()[name]["detail"], every_s=0.5)


def assert_turns_take_no_boot(served, tolerance=1e-3):
    """Return each model's answer after its boot. A later one may round otherwise, after a cache hit."""
    expected = {name: served.ready().answer_of(name) for name in PROMPTS}
    served.await_sleep("a")
    generations = served.generations()
    for name, other in ("ab", "ba", "ab"):
        answer = served.answer_of(name)
        print(name, answer["token_logprobs"], expected[name]["token_logprobs"], served.status_of(name)["boot_phases"])
        assert answer["tokens"] == expected[name]["tokens"]
        assert answer["token_logprobs"] == pytest.approx(expected[name]["token_logprobs"], abs=tolerance)
        served.await_sleep(other)
    assert served.generations() == generations and served.json("status")["restarts"] == 0
    return expected
