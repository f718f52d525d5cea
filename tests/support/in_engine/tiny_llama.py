"""Run by an engine's interpreter. `make FOLDER` saves a small random Llama; `greedy FOLDER N` continues the prompt on
standard input with transformers in float32."""

import json
import sys

sys.modules["torchvision"] = None  # its CUDA wheel does not load beside a CPU torch

import torch  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast  # noqa: E402

VOCAB = 512


def make(folder):
    torch.manual_seed(7)
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=16384,
        initializer_range=0.15,  # sharp attention, so that the tokens depend on the whole prompt
        bos_token_id=0,
        eos_token_id=1,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCAB)}, unk_token="w2"))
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
