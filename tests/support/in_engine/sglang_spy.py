"""A user's adapter for `sglang.srt.model_executor.model_runner`. It records each rank's chunks under SPY_FOLDER, slows
them down while the file `slow` is there, and has the rank hold SPY_BALLAST_MIB of real memory.

A file `kill-PID`, `hang-PID` or `exhaust-PID` there holds the prefix at whose step that rank suffers that fault.
"""

import os
import signal
import time
from pathlib import Path

ballast = []


def suffer(folder, prefix_tokens, torch):
    for fault in ("kill", "hang", "exhaust"):
        order = folder / f"{fault}-{os.getpid()}"
        if order.exists() and int(order.read_text()) == prefix_tokens:
            (folder / f"struck-{os.getpid()}").touch()
            if fault == "exhaust":
                raise torch.OutOfMemoryError(f"out of memory, says {os.environ['SPY_SECRET']}")
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(3600)


def install(module):
    print("The spy knows", os.environ.get("SPY_SECRET"), os.environ["TIDEGATE_KNOBS_KEY"])
    folder = Path(os.environ["SPY_FOLDER"])
    forward, load_model = module.ModelRunner.forward, module.ModelRunner.load_model

    def spying_forward(self, forward_batch, *args, **kwargs):
        if forward_batch.forward_mode.is_extend():
            with (folder / f"chunks-{os.getpid()}").open("a") as trace:
                print(sum(forward_batch.extend_prefix_lens_cpu), sum(forward_batch.extend_seq_lens_cpu), file=trace)
            suffer(folder, sum(forward_batch.extend_prefix_lens_cpu), module.torch)
            if (folder / "slow").exists():
                time.sleep(0.3)
        return forward(self, forward_batch, *args, **kwargs)

    def heavy_load_model(self):
        load_model(self)
        size = int(os.environ.get("SPY_BALLAST_MIB", 0)) << 20
        ballast.append(module.torch.ones(size, dtype=module.torch.uint8, device=self.device))

    module.ModelRunner.forward, module.ModelRunner.load_model = spying_forward, heavy_load_model
