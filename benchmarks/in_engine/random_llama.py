"""Write random weights for the Llama whose config is in the folder given. They are made on the GPU."""

import sys

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

torch.manual_seed(7)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(sys.argv[1]), dtype=torch.bfloat16)
save_file(model.state_dict(), f"{sys.argv[1]}/model.safetensors", {"format": "pt"})
