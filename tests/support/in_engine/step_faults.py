"""An adapter for either engine. In FAULT_FOLDER, a file `slow` slows each step, and `fatal` holds a token that ends the
rank that gets it in a prompt. FAULT_AT_BOOT ends the rank as it loads."""

import os
import time
from pathlib import Path

FOLDER = Path(os.environ["FAULT_FOLDER"])


def before_step(prompts):
    if (FOLDER / "slow").exists():
        time.sleep(0.1)
    fatal = FOLDER / "fatal"
    if fatal.exists() and any(int(fatal.read_text()) in prompt for prompt in prompts()):
        raise RuntimeError("the fatal token")


def install(module):
    is_sglang = module.__name__.startswith("sglang")
    owner, name = (module.ModelRunner, "forward") if is_sglang else (module.Worker, "execute_model")
    step, load_model = getattr(owner, name), owner.load_model

    def faulty_step(self, batch, *args, **kwargs):
        if is_sglang:
            before_step(lambda: [batch.input_ids.tolist()])
        else:
            before_step(lambda: [request.prompt_token_ids for request in batch.scheduled_new_reqs])
        return step(self, batch, *args, **kwargs)

    def faulty_load(self, *args, **kwargs):
        if "FAULT_AT_BOOT" in os.environ:
            raise RuntimeError("no weights today")
        return load_model(self, *args, **kwargs)

    setattr(owner, name, lambda *args, **kwargs: faulty_step(*args, **kwargs))
    owner.load_model = faulty_load
