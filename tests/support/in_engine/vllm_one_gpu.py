"""A user's adapter for `vllm.v1.worker.gpu_worker`. It stands in for a second GPU by putting both ranks on the first,
and records under SPY_FOLDER each all-gather of the DCP group that happens inside Tidegate's probe."""

import os
import traceback
from pathlib import Path


def install(module):
    init_device = module.Worker.init_device

    def init_first_device(self):
        from vllm.distributed import get_dcp_group

        type(module.current_platform).dist_backend = "gloo"  # NCCL refuses two ranks on one GPU
        self.local_rank = 0
        init_device(self)
        group = get_dcp_group()
        gather = group.all_gather

        def spying_gather(tensor, *args, **kwargs):
            if any(frame.f_code.co_filename.endswith("vllm/probe.py") for frame, _ in traceback.walk_stack(None)):
                with Path(os.environ["SPY_FOLDER"], f"probe-gathers-{self.rank}").open("a") as trace:
                    print(*tensor.shape, file=trace)
            return gather(tensor, *args, **kwargs)

        group.all_gather = spying_gather

    module.Worker.init_device = init_first_device
