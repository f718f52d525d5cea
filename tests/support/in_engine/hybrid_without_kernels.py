"""An adapter under which SGLang runs Qwen3-Next on a CPU: real pools and scheduling, and layers that compute nothing.

It also has the rank rehearse, as it does on a GPU.
"""

import torch


def install(module):
    if hasattr(module, "KvSizing"):
        module.KvSizing._rehearses = property(lambda self: True, lambda self, value: None)
        return
    module.Qwen3NextModel.forward = lambda self, ids, *args, **kwargs: torch.ones(len(ids), self.config.hidden_size)
    for name in (
        "fused_sigmoid_gating_delta_rule_update_cpu",
        "fused_gdn_gating_cpu",
        "causal_conv1d_fwd_cpu",
        "causal_conv1d_update_cpu",
    ):
        setattr(torch.ops.sgl_kernel, name, None)
