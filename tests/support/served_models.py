"""A real deployment with `models`."""

import json

import yaml

from tests.support.serve import BOOT_TIMEOUT_S, Endpoint, Served, eventually, run_tidegate


class ModelClient(Endpoint):
    def __init__(self, served, model):
        self.listen, self.model = served.listen, model


class ServedModels(Served):
    def __getitem__(self, model):
        return ModelClient(self, model)

    def models(self):
        return {model["name"]: model for model in self.json("status")["models"]}

    def states(self):
        return {name: model["state"] for name, model in self.models().items()}

    def await_states(self, **states):
        eventually(lambda: self.states().items() >= states.items(), BOOT_TIMEOUT_S, every_s=1)

    def status_of(self, model):
        done = self.cli("status", "--json", "--model", model)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def pid_of(self, model):
        return self.status_of(model)["ranks"][0]["pid"]

    def apply(self, models):
        running, new = self.folder / "tidegate.yaml", self.folder / "new.yaml"
        new.write_text(yaml.safe_dump(yaml.safe_load(running.read_text()) | {"models": models}))
        return run_tidegate("apply", new, "--admin", self.admin)
