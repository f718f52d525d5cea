"""`tiny_lora.py MODEL FOLDER...` saves a random LoRA of that Llama in each folder. An engine's interpreter runs it."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

RANK = 8

model = json.loads(Path(sys.argv[1], "config.json").read_text())
torch.manual_seed(7)
for folder in map(Path, sys.argv[2:]):
    folder.mkdir()
    shapes = {"A": (RANK, model["hidden_size"]), "B": (model["hidden_size"], RANK)}
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{side}.weight": 0.2 * torch.randn(shape)
        for layer in range(model["num_hidden_layers"])
        for side, shape in shapes.items()
    }
    save_file(weights, folder / "adapter_model.safetensors")
    adapter = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(adapter))
