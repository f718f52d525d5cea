"""Run by an engine's interpreter with PROMPT_TOKENS REPEATS STEPS...: times the example, its prefill included."""

import json
import random
import statistics
import sys
import time

sys.modules["torchvision"] = None  # transformers would import it, and it need not match this torch

import torch  # noqa: E402
from transformers import LlamaConfig, LlamaForCausalLM  # noqa: E402

from examples.decode_graphs import Generator  # noqa: E402
from tidegate.adapters.memory import pools  # noqa: E402

MIB = 1 << 20
SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "initializer_range": 0.1,  # so that the tokens depend on the whole prefix
}


def timed(generator, prompt, steps, eager):
    torch.cuda.synchronize()
    started = time.perf_counter()
    tokens = generator.generate(prompt, steps + 1, eager)
    return time.perf_counter() - started, tokens


def held_bytes():
    """Return the memory that is taken, by the allocator and on the whole device."""
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return torch.cuda.memory_reserved(), total_bytes - free_bytes


def growth(before):
    return {
        name: (now - then) / MIB for name, now, then in zip(("allocator", "device"), held_bytes(), before, strict=True)
    }


def main(prompt_tokens, repeats, *lengths):
    torch.manual_seed(7)
    with torch.device(torch.cuda.current_stream().device):
        model = LlamaForCausalLM(LlamaConfig(**SHAPE)).to(torch.bfloat16).eval()
    most = max(lengths)
    generator = Generator(model, prompt_tokens + most + 1, most)
    prompts = [random.Random(seed).choices(range(SHAPE["vocab_size"]), k=prompt_tokens) for seed in range(repeats)]
    timed(generator, prompts[0], most, eager=True)  # loads the kernels
    resting = held_bytes()
    result = {"prompt_tokens": prompt_tokens, "capture_s": round(timed(generator, prompts[0], most, eager=False)[0], 3)}
    usage = pools.usage()
    result |= {
        "graphs": generator.decode.captured_positions,
        "pool_mib": usage.reserved_bytes / MIB,
        "driver_mib": usage.driver_bytes / MIB,
        "growth_mib": growth(resting),
        "sequences": [],
    }
    for steps in lengths:
        runs = [[timed(generator, prompt, steps, eager) for prompt in prompts] for eager in (True, False)]
        eager_s, replayed_s = (statistics.median(seconds for seconds, _ in run) for run in runs)
        row = {"steps": steps, "eager_s": round(eager_s, 4), "replayed_s": round(replayed_s, 4)}
        same = all(first[1] == second[1] for first, second in zip(*runs, strict=True))
        result["sequences"].append(row | {"ratio": round(eager_s / replayed_s, 2), "same_tokens": same})
    generator.decode.invalidate()
    print(json.dumps(result | {"growth_after_invalidate_mib": growth(resting)}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
