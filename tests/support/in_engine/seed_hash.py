"""Prints the hashes that SGLang gets for its seeded draws where it has no kernels."""

import json
import sys

from tidegate.adapters.sglang import without_kernels

without_kernels.install()

import torch  # noqa: E402

seeds, positions, columns = (torch.tensor(values) for values in json.loads(sys.argv[1]))
print(json.dumps(torch.ops.sgl_kernel.murmur_hash32_cpu.default(seeds.to(torch.uint64), positions, columns).tolist()))
