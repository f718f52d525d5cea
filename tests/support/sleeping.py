"""Two models whose pinned caches do not fit together, so that they take turns and sleep in between."""

import json

from tests.support.kept import ServedWithKeptCache
from tests.support.serve import eventually, prompt_of
from tests.support.served_models import ServedModels

PROMPTS = {"a": prompt_of(600, "first"), "b": prompt_of(1500, "second")}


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


def assert_turns_take_no_boot(served):
    """Return each model's answer, which is the same after a sleep as after its boot."""
    expected = {name: served.ready().answer_of(name) for name in PROMPTS}
    served.await_sleep("a")
    generations = served.generations()
    for name, other in ("ab", "ba", "ab"):
        assert served.answer_of(name) == expected[name]
        print(name, served.status_of(name)["boot_phases"], served.news_of(other)[-2:])
        served.await_sleep(other)
    assert served.generations() == generations and served.json("status")["restarts"] == 0
    return expected
