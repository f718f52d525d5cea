"""Run by SGLang's interpreter: prints the GiB that a guarded rank takes its margin from, with a daemon's 30 GiB of
weights, a limit of 42 and a floor of 2. The daemon needs a GPU, so only SGLang's sum runs."""

import json
from types import SimpleNamespace

from tidegate.adapters.protocol.messages import Capabilities
from tidegate.adapters.sglang import ceiling, targets, without_kernels

without_kernels.install()
rank = SimpleNamespace(settings=SimpleNamespace(limit_bytes=42 << 30), capabilities=Capabilities(floor_bytes=2 << 30))
ceiling.install(rank, None)
runners = [SimpleNamespace(pre_model_load_memory=room_gib) for room_gib in (40, 6)]
for runner in runners:
    targets.ADD_PRELOADED.load()(runner, 30 << 30)
print(json.dumps([runner.pre_model_load_memory for runner in runners]))
