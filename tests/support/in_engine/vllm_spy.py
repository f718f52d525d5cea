"""A user's adapter for `vllm.v1.worker.gpu_worker`, which the CPU worker builds on too. It records each rank's chunks
under SPY_FOLDER, and slows them down while the file `slow` is there."""

import os
import time
from pathlib import Path


def install(module):
    folder = Path(os.environ["SPY_FOLDER"])
    execute = module.Worker.execute_model

    def spying_execute(self, scheduler_output):
        if scheduler_output.total_num_scheduled_tokens > len(scheduler_output.num_scheduled_tokens):
            with (folder / f"chunks-{os.getpid()}").open("a") as trace:
                print("-", scheduler_output.total_num_scheduled_tokens, file=trace)
            if (folder / "slow").exists():
                time.sleep(0.3)
        return execute(self, scheduler_output)

    module.Worker.execute_model = spying_execute
