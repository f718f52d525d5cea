"""Greedy generation with a transformers model, decoding through `DecodeGraphCache`.

    python examples/decode_graphs.py [--model NAME] [--tokens N] [PROMPT ...]

It needs torch and transformers, and a model whose layers all attend to the whole prefix. Without a GPU it runs eagerly.
"""

import argparse
import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tidegate.adapters.decode_graphs import DecodeGraphCache

# Without cuDNN, which builds a plan for every new length.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Under this name transformers builds no mask. Some releases build one only during a capture, which then takes another
# kernel than an eager step does, and rounds differently.
AttentionInterface.register("unmasked", sdpa_attention_forward)


class InPlaceLayer(DynamicLayer):
    """Keys and values stay at one address, as graphs need, and attention reads only the part that is filled.

    So each position has its own kernels, and `length` is host-side state.
    """

    def __init__(self, max_tokens: int) -> None:
        super().__init__()
        self.max_tokens = max_tokens
        self.length = 0

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object) -> tuple[torch.Tensor, ...]:
        if not self.is_initialized:
            self.keys, self.values = (
                new.new_zeros(*new.shape[:2], self.max_tokens, new.shape[3]) for new in (keys, values)
            )
            self.is_initialized = True
        start = self.length
        self.length = self.length + keys.shape[2]
        self.keys[:, :, start : self.length] = keys
        self.values[:, :, start : self.length] = values
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]

    def get_seq_length(self) -> int:
        return self.length


class Generator:
    def __init__(
        self, model: PreTrainedModel, max_tokens: int, max_positions: int, max_bytes: int | None = None
    ) -> None:
        model.set_attn_implementation("unmasked")
        self.model = model
        self.max_tokens = max_tokens
        self.kv = Cache(layers=[InPlaceLayer(max_tokens) for _ in range(model.config.num_hidden_layers)])
        self.decode = DecodeGraphCache(self.forward, max_positions, max_bytes=max_bytes)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=tokens, past_key_values=self.kv, use_cache=True, logits_to_keep=1).logits[:, -1]

    @torch.inference_mode()
    def generate(self, prompt: list[int], new_tokens: int, eager: bool = False) -> list[int]:
        if len(prompt) + new_tokens > self.max_tokens:
            raise ValueError(f"the KV cache holds only {self.max_tokens} tokens")
        for layer in self.kv.layers:
            layer.length = 0
        with sdpa_kernel(ATTENTION):
            chosen = [self.forward(torch.tensor([prompt], device=self.model.device)).argmax(-1, keepdim=True)]
            self.decode.begin_sequence(None if eager else new_tokens - 1)  # the prefill has given the first token
            for _ in range(new_tokens - 1):
                chosen.append(self.decode(chosen[-1]).argmax(-1, keepdim=True))
        return torch.cat(chosen, dim=1)[0].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=["The capital of France is", "The capital of Japan is"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    prompts = [tokenizer.encode(text) for text in options.prompts]
    generator = Generator(model, max(map(len, prompts)) + options.tokens, options.tokens, max_bytes=1 << 30)
    for prompt in prompts:  # one of the same length as the last replays its graphs
        started = time.perf_counter()
        text = tokenizer.decode(prompt + generator.generate(prompt, options.tokens))
        print(f"{time.perf_counter() - started:.2f} s, {generator.decode.captured_positions} graphs: {text!r}")
    generator.decode.invalidate()


if __name__ == "__main__":
    main()
