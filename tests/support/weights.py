"""A real engine whose weights are kept, and what a client, an operator and the kernel can see of that."""

import contextlib
import json

from tests.support import scripts
from tests.support.kept import ServedWithKeptCache
from tests.support.serve import IN_ENGINE

MEMFD = "/memfd:tidegate-weights"
_HOOKED = {
    "sglang": ["sglang.srt.model_loader.loader"],
    "vllm": ["vllm.model_executor.model_loader.default_loader", "vllm._custom_ops"],
}

# For each case of `weight_cases`: the large tensors that the agent holds.
ADOPTED = {"plain": 2, "quantized": 2.25, "quantized_in_inference_mode": 2.5, "late_scratch": 3, "draft": 3}
NOT_KEPT = {
    "address_in_python": "address holds an address",
    "address_in_a_tensor": "table holds an address",
    "written_after_the_load": "the engine has written to bb after the load",
    "replaced_after_the_load": "the engine has replaced weights after the load, such as bb",
}
REFUSED = {
    "damaged": "bb no longer matches its checksum",
    "number_from_content": "largest was",
    "tensor_outside": "a tensor outside the model is made by aten.mul",
    "small_tensor_outside": "a tensor outside the model is made by aten.sqrt",
}


def check_small_loaders(python, device):
    names = [*ADOPTED, *NOT_KEPT, *REFUSED]
    lines = list(scripts.lines_of(python, "tests.support.in_engine.weight_cases", device, *names))
    print(*lines, sep="\n")
    cases = {case["case"]: case for case in map(json.loads, lines)}
    assert [name for name in names if not cases[name].get("first_is_right")] == []
    for name, held in ADOPTED.items():
        assert cases[name].get("later_is_right") and abs(cases[name]["held_weights"] - held) <= 0.3, name
        assert cases[name]["later_saves_weights"] >= held - 1.5, name
    for name, reason in NOT_KEPT.items():
        assert reason in cases[name]["why_not"] and cases[name]["held_weights"] == 0, name
    for name, reason in REFUSED.items():
        assert reason in cases[name].get("refusal", ""), name


def adapters(engine):
    """They need FAULT_FOLDER, for `ServedWithKeptWeights.unreadable_files`."""
    return [{"file": str(IN_ENGINE / "weight_files.py"), "module": module} for module in _HOOKED[engine]]


class ServedWithKeptWeights(ServedWithKeptCache):
    def weights(self):
        return self.json("status")["kept_weights"]

    def weight_events(self):
        return [event["message"] for event in self.json("events")["events"] if event["kind"] == "weights"]

    def logprobs(self, prompt):
        """Compute them anew, with nothing from the prefix cache."""
        self.flush()
        return self.complete(prompt, 8, logprobs=5)["choices"][0]["logprobs"]

    @contextlib.contextmanager
    def unreadable_files(self):
        (marker := self.folder / "unreadable").touch()
        try:
            yield
        finally:
            marker.unlink()
