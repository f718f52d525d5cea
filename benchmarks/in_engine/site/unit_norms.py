"""SGLang's dummy weights are all within 1e-3, the norms' too. Attention then adds less than bfloat16 can hold, and a
wrong KV cache gives the right output. This sets the norms to 1, as vLLM does."""

from typing import Any

from after_import import after_import


def install(module: Any) -> None:
    randomize = module.initialize_dummy_weights

    def initialize(model: Any, *args: Any, **kwargs: Any) -> None:
        randomize(model, *args, **kwargs)
        for name, weight in model.state_dict().items():
            if "norm" in name and name.endswith("weight") and weight.dim() == 1:
                weight.fill_(1)

    module.initialize_dummy_weights = initialize


after_import("sglang.srt.model_loader.weight_utils", install)
