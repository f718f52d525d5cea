"""Run by an engine's interpreter, with a device and the names of cases. Small loaders with the habits of real ones go
through a first boot and a later one, on the agent's real holder. Prints a JSON line for each case."""

import contextlib
import functools
import json
import sys
import tempfile
import traceback
import types
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from tidegate.adapters.memory.meter import open_meter
from tidegate.adapters.protocol.settings import Settings
from tidegate.adapters.protocol.weights import KeepWeights, weights_shelf
from tidegate.adapters.weights import arena
from tidegate.adapters.weights.kept_weights import KeptWeights
from tidegate.adapters.weights.manifest import Unfit
from tidegate.workers.agent.holder import Holder

DEVICE, SIZE = sys.argv[1], 2048
WEIGHT_BYTES = SIZE * SIZE * 4
FILE = {name: torch.randn(SIZE, SIZE, generator=torch.Generator().manual_seed(len(name))) for name in ("a", "bb")}
OUTSIDE = {}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.bb = (nn.Parameter(make(SIZE, SIZE), requires_grad=False) for make in (torch.empty, torch.zeros))
        self.norm = nn.Parameter(torch.empty(SIZE), requires_grad=False)
        self.tied, self.shape_only = self.a, self.a.data.to("meta")
        self.workspace = torch.empty(SIZE, SIZE)
        self.slots = torch.full((SIZE, SIZE), -1.0)
        self.slots[0].fill_(2)
        angles = torch.arange(SIZE * SIZE).view(SIZE, SIZE) / SIZE
        self.rope = torch.polar(torch.ones(SIZE, SIZE), angles)
        self.extra = lambda x: x

    def forward(self):
        self.workspace.copy_(self.a * self.norm)
        self.slots[1] += 1
        return (
            self.extra(self.workspace + self.bb.float() + self.tied + self.slots + self.rope.real).sum(dim=0).tolist()
        )


def read(model, file):
    model.a.data.copy_(file["a"])
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda rows: model.bb.data[rows].copy_(file["bb"][rows]), (slice(0, 9), slice(9, SIZE))))
    model.norm.data.copy_(FILE["a"][0])


def plain(model):
    pass


def quantized(model):
    scale = model.bb.abs().amax() / 448
    rows = [(row / scale).to(torch.float8_e4m3fn).view(torch.uint8) for row in model.bb.split(8)]
    model.bb = nn.Parameter(torch.cat(rows).view(torch.float8_e4m3fn).t(), requires_grad=False)
    helper = types.SimpleNamespace(absorbed=model.a.t().contiguous(), scale=scale, locks=torch.zeros_like(model.a))
    model.host_scale = scale.cpu()
    model.extra = lambda x: x * helper.scale * model.host_scale + helper.absorbed + helper.locks.add_(1)


def quantized_in_inference_mode(model):
    with torch.inference_mode():
        absorbed = model.a.t().contiguous().to(torch.bfloat16)
    model.extra = lambda x: x + absorbed


def late_scratch(model):
    scratch = torch.empty_like(model.a).uniform_()  # in place of whatever the memory had
    OUTSIDE["buffer"] = torch.ones_like(model.a)
    model.extra = lambda x: scratch.copy_(x) + OUTSIDE["buffer"]


def number_from_content(model):
    model.largest = model.a.max().item()


def tensor_outside(model):
    OUTSIDE["doubled"] = model.a * 2


def small_tensor_outside(model):
    OUTSIDE["scale"] = model.a.amax().sqrt()


def address_in_python(model):
    model.address = model.a.data_ptr()


def address_in_a_tensor(model):
    model.table = torch.tensor([model.norm.data_ptr()], device=DEVICE)


def written_after_the_load(model):
    model.extra = lambda x: x + model.bb.mul_(2)


def replaced_after_the_load(model):
    def replace(x):
        model.bb = nn.Parameter(model.bb + 1, requires_grad=False)
        return x

    model.extra = replace


class Boot:
    """Without `adopts`, it is the engine alone."""

    def __init__(self, path, process, adopts=None, has_draft=False):
        keep = KeepWeights() if adopts is None else KeepWeights("", adopts)
        self.meter = open_meter(DEVICE, None)
        settings = Settings("none", DEVICE, path, (), None, 60, weights=keep)
        self.weights = weights = KeptWeights(settings, 0, lambda: self.meter, lambda: None)
        file = {name: torch.full_like(tensor, torch.nan) for name, tensor in FILE.items()} if adopts else FILE
        weights.open(str)
        weights.prepare(0)

        def load_model():
            with torch.device(DEVICE):
                model = weights.construct(Model)
            assert not adopts or not (model.a.untyped_storage().resizable() or model.bb.untyped_storage().resizable())
            read(model, file)
            process(model)
            return model

        self.meter.clean_up()
        before_bytes = self.meter.usage()[1]
        self.models = [weights.load(load_model) for _ in range(1 + has_draft)]
        self.meter.clean_up()
        self.taken_bytes = self.meter.usage()[1] - before_bytes
        if has_draft:
            self.models[1].a = self.models[1].tied = self.models[0].a
        self.outputs = self.run()
        weights.confirm()

    def run(self):
        return [model() for model in self.models]

    def sleep(self, holder):
        held_bytes = holder.size_bytes(weights_shelf(0))
        self.weights.move_to_host(floor_bytes=1 << 60)
        assert not self.weights.are_on_host and holder.size_bytes(weights_shelf(0)) == held_bytes
        self.weights.move_to_host(floor_bytes=0)
        assert self.weights.are_on_host and holder.size_bytes(weights_shelf(0)) == 0
        self.weights.move_back()


def run(case):
    has_draft = case == "draft"
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        holder = Holder()
        undo.callback(holder.clear)
        holder.listen(f"{folder}/link.holder")
        boot = functools.partial(Boot, f"{folder}/link", globals().get(case, plain), has_draft=has_draft)
        alone, first = boot(), boot(adopts=False)
        expected = [alone.outputs, alone.run()]
        result = {"why_not": first.weights.why_not, "first_is_right": [first.outputs, first.run()] == expected}
        result["held_weights"] = round(holder.size_bytes(weights_shelf(0)) / WEIGHT_BYTES, 1)
        if result["why_not"]:
            return result
        first.sleep(holder)
        if case == "damaged":
            first.models[0].bb.data[5, 7] += 1e-3
        try:
            later = boot(adopts=True)
        except Unfit as error:
            return result | {"refusal": str(error)}
        third = alone.run()
        result["later_is_right"] = [later.outputs, later.run()] == expected and first.run() == third
        later.sleep(holder)
        result["later_is_right"] &= later.run() == third and boot(adopts=True).outputs == alone.outputs
        return result | {"later_saves_weights": round((alone.taken_bytes - later.taken_bytes) / WEIGHT_BYTES, 1)}


arena.PIECE_BYTES = WEIGHT_BYTES // 3
for case in sys.argv[2:]:
    try:
        print(json.dumps({"case": case, **run(case)}), flush=True)
    except Exception:
        print(json.dumps({"case": case, "error": traceback.format_exc()}), flush=True)
    OUTSIDE.clear()
