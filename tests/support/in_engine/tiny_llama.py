"""Run by an engine's interpreter. `make FOLDER [wide|chat|heads|windows|hybrid]` saves a random model of two layers;
`greedy FOLDER N` continues the prompt on standard input with transformers in float32."""

import itertools
import json
import string
import sys

sys.modules["torchvision"] = None  # its CUDA wheel does not load beside a CPU torch

import torch  # noqa: E402
from tokenizers import Tokenizer, decoders, models, pre_tokenizers  # noqa: E402
from transformers import (  # noqa: E402
    Cohere2Config,
    Cohere2ForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Qwen3NextConfig,
    Qwen3NextForCausalLM,
)

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
TINY = {
    **dict(zip(SIZES, (512, 256, 512, 4, 2), strict=True)),
    "max_position_embeddings": 16384,
    "initializer_range": 0.15,  # sharp attention, so that the tokens depend on the whole prompt
}
# A token takes 16 KiB of KV cache.
HEADS = TINY | {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128, "initializer_range": 0.1}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("head_dim", "moe_intermediate_size", "shared_expert_intermediate_size"), 64),
    "num_experts": 2,
}
# For a GPU: as wide as an 8B model, with one KV head so that two ranks can run DCP.
WIDE = {
    **dict(zip(SIZES, (32000, 4096, 14336, 32, 1), strict=True)),
    "max_position_embeddings": 131072,
    "initializer_range": 0.03,
}


CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% else %}<think>{% endif %}"
)


def make_chat(folder):
    """Its tokens are bytes and pairs of letters. It writes ASCII unless a grammar makes it write more."""
    marks, alphabet = (
        ["<think>", "</think>", "<tool_call>", "</tool_call>"],
        sorted(pre_tokenizers.ByteLevel.alphabet()),
    )
    pairs = list(itertools.product(string.ascii_lowercase, repeat=2))[:250]
    names = ["<s>", "</s>", *alphabet, *map("".join, pairs)]
    tokens = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, pairs))
    tokens.pre_tokenizer, tokens.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokens, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(marks)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    torch.manual_seed(7)
    model = LlamaForCausalLM(LlamaConfig(**TINY, num_hidden_layers=2, bos_token_id=0, eos_token_id=1))
    rare = [n for n, name in enumerate([*names, *marks]) if not (name.isascii() and name.isalnum())]
    model.lm_head.weight.data[rare] *= 0.1
    model.save_pretrained(folder)


def make(folder, size="tiny"):
    if size == "chat":
        return make_chat(folder)
    torch.manual_seed(7)
    common = {"num_hidden_layers": 2, "bos_token_id": 0, "eos_token_id": 1}
    if size == "windows":  # no Llama has one
        layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
        kind, config = Cohere2ForCausalLM, Cohere2Config(**TINY, **common, **layers, logit_scale=1.0)
    elif size == "hybrid":
        kind, config = Qwen3NextForCausalLM, Qwen3NextConfig(**TINY, **common, **HYBRID)
    else:
        kind, config = LlamaForCausalLM, LlamaConfig(**{"tiny": TINY, "heads": HEADS, "wide": WIDE}[size], **common)
    with torch.device("cuda" if size == "wide" else "cpu"):
        kind(config).to(torch.bfloat16 if size in ("wide", "hybrid") else torch.float32).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(config.vocab_size)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def greedy(folder, count):
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens, cache, chosen = json.load(sys.stdin), None, []
    with torch.no_grad():
        for _ in range(int(count)):
            step = model(torch.tensor([tokens]), past_key_values=cache, use_cache=True)
            tokens, cache = [int(step.logits[0, -1].argmax())], step.past_key_values
            chosen += tokens
    print(json.dumps(chosen))


{"make": make, "greedy": greedy}[sys.argv[1]](*sys.argv[2:])
