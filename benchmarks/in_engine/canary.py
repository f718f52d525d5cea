"""Answer the canary's prompts in float32, then with other rounding, and then with each layer scrambled in turn."""

import copy
import json
import sys

sys.modules["torchvision"] = None  # its CUDA wheel does not load beside a CPU torch

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

NAME, PROMPTS, ANSWER_TOKENS, TOP_TOKENS = json.loads(sys.argv[1])
tokenizer = AutoTokenizer.from_pretrained(NAME)


@torch.no_grad()
def answer(model, prompt):
    tokens, cache, positions = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt, None, []
    for _ in range(ANSWER_TOKENS):
        step = model(torch.tensor([tokens]), past_key_values=cache, use_cache=True, logits_to_keep=1)
        logprobs, ids = step.logits[0, -1].float().log_softmax(-1).topk(TOP_TOKENS)
        positions.append(dict(zip(ids.tolist(), logprobs.tolist(), strict=True)))
        tokens, cache = [int(ids[0])], step.past_key_values
    return positions


def report(kind, model):
    print(json.dumps([kind, [answer(model, prompt) for prompt in PROMPTS]]), flush=True)


sound = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
report("reference", sound)
for attention in ("sdpa", "eager"):
    report("bfloat16", AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16, attn_implementation=attention))
torch.manual_seed(0)
for index, layer in enumerate(list(sound.model.layers)):
    sound.model.layers[index] = damaged = copy.deepcopy(layer)
    for weights in (weights.data for weights in damaged.parameters() if weights.ndim == 2):
        weights.copy_(weights.flatten()[torch.randperm(weights.numel())].view_as(weights))
    report("a scrambled layer", sound)
    sound.model.layers[index] = layer
