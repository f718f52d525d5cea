"""Answer the canary's prompts in float32, with each layer scrambled in turn, and then with other rounding."""

import copy
import itertools
import json
import sys
from collections.abc import Callable
from typing import Any

sys.modules["torchvision"] = None  # its CUDA wheel does not load beside a CPU torch

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

NAME, PROMPTS, ANSWER_TOKENS, TOP_TOKENS, CHUNK_TOKENS = json.loads(sys.argv[1])
KERNELS = ("sdpa", "eager")
CHUNKINGS = (None, CHUNK_TOKENS, CHUNK_TOKENS // 8)  # the last one also splits the short prompt
tokenizer = AutoTokenizer.from_pretrained(NAME)


@torch.no_grad()
def answer(model: torch.nn.Module, prompt: str | list[int], chunk_tokens: int | None) -> list[dict[int, float]]:
    tokens, cache, positions = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt, None, []
    for _ in range(ANSWER_TOKENS):
        for chunk in torch.tensor([tokens]).split(chunk_tokens or len(tokens), dim=1):
            step = model(chunk, past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache = step.past_key_values
        logprobs, ids = step.logits[0, -1].float().log_softmax(-1).topk(TOP_TOKENS)
        positions.append(dict(zip(ids.tolist(), logprobs.tolist(), strict=True)))
        tokens = [int(ids[0])]
    return positions


def report(kind: str, model: torch.nn.Module, chunk_tokens: int | None = None) -> None:
    print(json.dumps([kind, [answer(model, prompt, chunk_tokens) for prompt in PROMPTS]]), flush=True)


def as_fp8(activations: torch.Tensor) -> torch.Tensor:
    scale = activations.abs().amax(-1, keepdim=True).clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
    return (activations / scale).to(torch.float8_e4m3fn).float() * scale


def as_int8(activations: torch.Tensor) -> torch.Tensor:
    scale = activations.abs().amax(-1, keepdim=True).clamp(min=1e-12) / torch.iinfo(torch.int8).max
    return (activations / scale).round() * scale


ROUNDINGS = {"bfloat16": None, "fp8 activations": as_fp8, "int8 activations": as_int8}


class QuantizedActivations(torch.overrides.TorchFunctionMode):
    """Emulate 8-bit kernels: round the input of each linear layer, with a scale for each token.

    The weights stay as they are. The routers and the head are spared, as they are in quantized checkpoints.
    """

    def __init__(self, model: torch.nn.Module, kind: str) -> None:
        super().__init__()
        self._quantize = ROUNDINGS[kind]
        self._spared = {id(weights) for name, weights in model.named_parameters() if ".router." in name}
        self._spared.add(id(model.lm_head.weight))

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self._quantize and function is torch.nn.functional.linear and id(args[1]) not in self._spared:
            args = (self._quantize(args[0].float()).to(args[0].dtype), *args[1:])
        return function(*args, **(kwargs or {}))


def report_damage() -> None:
    sound = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    report("float32", sound)
    torch.manual_seed(0)
    for index, layer in enumerate(list(sound.model.layers)):
        sound.model.layers[index] = damaged = copy.deepcopy(layer)
        for weights in (weights.data for weights in damaged.parameters() if weights.ndim >= 2):
            weights.copy_(weights.flatten()[torch.randperm(weights.numel())].view_as(weights))
        report("a scrambled layer", sound)
        sound.model.layers[index] = layer


def report_rounding() -> None:
    for kernel in KERNELS:
        # Only eager experts go through `linear`, where their activations can be rounded.
        options = {"attn_implementation": kernel, "experts_implementation": "eager"}
        model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16, **options)
        for kind, chunk_tokens in itertools.product(ROUNDINGS, CHUNKINGS):
            with QuantizedActivations(model, kind):
                report(kind, model, chunk_tokens)


report_damage()
report_rounding()
