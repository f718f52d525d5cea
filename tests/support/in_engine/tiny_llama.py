"""Run by an engine's interpreter. `make FOLDER [wide]` saves a random Llama of two layers; `greedy FOLDER N`
continues the prompt on standard input with transformers in float32."""

import json
import sys

sys.modules["torchvision"] = None  # its CUDA wheel does not load beside a CPU torch

import torch  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast  # noqa: E402

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
TINY = {
    **dict(zip(SIZES, (512, 256, 512, 4, 2), strict=True)),
    "max_position_embeddings": 16384,
    "initializer_range": 0.15,  # sharp attention, so that the tokens depend on the whole prompt
}
# For a GPU: as wide as an 8B model, with one KV head so that two ranks can run DCP.
WIDE = {
    **dict(zip(SIZES, (32000, 4096, 14336, 32, 1), strict=True)),
    "max_position_embeddings": 131072,
    "initializer_range": 0.03,
}


def make(folder, size="tiny"):
    torch.manual_seed(7)
    config = LlamaConfig(**(TINY if size == "tiny" else WIDE), num_hidden_layers=2, bos_token_id=0, eos_token_id=1)
    with torch.device("cpu" if size == "tiny" else "cuda"):
        LlamaForCausalLM(config).to(torch.float32 if size == "tiny" else torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(config.vocab_size)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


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
