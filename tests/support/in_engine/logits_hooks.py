"""Run by SGLang's interpreter: prints the budgets that its indexers ask their kernels for, before and after ours."""

import importlib
import json

from tidegate.adapters.sglang import targets, without_kernels
from tidegate.adapters.sglang.logits import LogitsBudget

without_kernels.install()
budget = LogitsBudget()
for target in (targets.V41_LOGITS, targets.SHARED_LOGITS):
    target.wrap(budget.hooks()[target])
scoring, shared = (importlib.import_module(target.module) for target in (targets.V41_LOGITS, targets.SHARED_LOGITS))
scoring.flat_index_logits_tiles = lambda budget_bytes, **operands: [budget_bytes]


class Operands:
    def __getattr__(self, name):
        return None


seen = list(scoring.score_tiles(Operands(), None))
budget.set(256 << 20)
seen += [*scoring.score_tiles(Operands(), None), shared.mqa_logits_budget_bytes(device_index=0, allow_sync=True)]
print(json.dumps(seen))
