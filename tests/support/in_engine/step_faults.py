"""An adapter for either engine. In FAULT_FOLDER, a file `slow` slows each step, by its seconds if it has any. `fatal`
holds a token that ends the rank that gets it in a prompt. FAULT_AT_BOOT ends the rank as it loads, and a file
`scrambled` has it shuffle a layer. A file `compiling` has the seconds for which rank 1 waits for a busy compiler, once.

A file `nan` has JSON: NaN goes into the `place` "logits", "cache" or "prompt" of a request whose length is in the range
`tokens`, so many `times` in each rank. Unless it `lasts`, a later generation is spared. In "prompt" it strikes a
chunk's first token, and the later ones stay finite, as they do under an attention kernel that leaves NaN out. On a
GPU, "keys" is an early token's keys alone, and "number" is one number of those.
"""

import collections
import contextlib
import importlib
import json
import os
import subprocess
import time
from pathlib import Path

import torch

FOLDER = Path(os.environ["FAULT_FOLDER"])
STARTED_NS = time.time_ns()
IN_CACHE = ("cache", "keys", "number")
injected = collections.Counter()  # by the time of the file


def due_nan(lengths, places=("logits", "prompt", *IN_CACHE)):
    """Return the place and the index of the request that is to get NaN now, or two Nones."""
    path = FOLDER / "nan"
    with contextlib.suppress(FileNotFoundError):
        fault, written_ns = json.loads(path.read_text()), path.stat().st_mtime_ns
        struck = [index for index, tokens in enumerate(lengths()) if tokens in range(*fault["tokens"])]
        is_due = injected[written_ns] < fault["times"] and (fault["lasts"] or written_ns > STARTED_NS)
        if struck and is_due and fault["place"] in places:
            injected[written_ns] += 1
            return fault["place"], struck[0]
    return None, None


@torch.inference_mode()
def poison_sglang(runner, batch, output):
    place, index = due_nan(lambda: () if runner.is_draft_worker else batch.seq_lens.tolist(), ("logits", *IN_CACHE))
    if place == "logits":
        logits = output.logits_output.next_token_logits
        logits[index * (len(logits) // len(batch.seq_lens)), 5] = float("nan")  # with drafts, each has several rows
    elif place and torch.distributed.get_rank() == 0:
        slot = int(runner.req_to_token_pool.req_to_token[batch.req_pool_indices[index], 3])
        keys, values = runner.token_to_kv_pool.get_kv_buffer(0)
        {"cache": values[slot], "keys": keys[slot], "number": keys[slot, -1, 37:38]}[place].fill_(float("nan"))


def poison_sglang_prompt(_, arguments):
    _, hidden_states, _, batch, *_ = arguments
    place, index = due_nan(lambda: batch.seq_lens.tolist() if batch.forward_mode.name == "EXTEND" else (), ("prompt",))
    if place:
        hidden_states[sum(batch.extend_seq_lens_cpu[:index])] = float("nan")


@torch.inference_mode()
def poison_vllm(worker):
    runner = worker.model_runner
    poison = poison_second_runner if hasattr(runner, "block_tables") else poison_first_runner
    poison(runner)


def poison_second_runner(runner):
    """It computes the logits only when it samples."""
    state = runner.execute_model_state
    batch = state and state.input_batch
    place, index = due_nan(lambda: batch.seq_lens[: batch.num_reqs].tolist() if batch else ())
    if place == "logits":
        state.hidden_states[batch.logits_indices[int(batch.cu_num_logits_np[index])], 5] = float("nan")
    elif place == "prompt":
        state.hidden_states[int(batch.query_start_loc_np[index])] = float("nan")
    elif place and torch.distributed.get_rank() == 0:
        block = runner.kv_caches[0][int(runner.block_tables.input_block_tables[0][index, 0])]
        keys, _ = block.chunk(2, dim=-1)
        {"cache": block, "keys": keys[:, 3], "number": keys[-1, 3, 37:38]}[place].fill_(float("nan"))


def poison_first_runner(runner):
    batch, state = runner.input_batch, runner.execute_model_state
    place, index = due_nan(lambda: batch.num_tokens_no_spec[: batch.num_reqs] if state else ())
    if place == "logits":
        drafts = state.spec_decode_metadata
        state.logits[index + (sum(drafts.num_draft_tokens[:index]) if drafts else 0), 5] = float("nan")
    elif place == "prompt":
        state.hidden_states[int(runner.query_start_loc.np[index])] = float("nan")
    elif place == "cache" and torch.distributed.get_rank() == 0:
        runner.kv_caches[0][runner.requests[batch.req_ids[index]].block_ids[0][0]] = float("nan")


def scramble(model):
    for name, weights in model.named_parameters():
        if ".layers.1." in name and weights.ndim == 2 and weights.numel():
            weights.data.copy_(weights.data.flatten()[torch.randperm(weights.numel())].view_as(weights))


def compile_for(seconds):
    (compiler := FOLDER / "cc1plus").unlink(missing_ok=True)
    compiler.symlink_to("/bin/sh")
    subprocess.run(["timeout", "--foreground", seconds, compiler, "-c", "while :; do :; done"], check=False)


def before_step(prompts):
    if (compiling := FOLDER / "compiling").exists() and torch.distributed.get_rank() == 1:
        compile_for(compiling.read_text())
        compiling.unlink()
    with contextlib.suppress(FileNotFoundError):
        time.sleep(float((FOLDER / "slow").read_text() or 0.1))
    fatal = FOLDER / "fatal"
    if fatal.exists() and any(int(fatal.read_text()) in prompt for prompt in prompts()):
        raise RuntimeError("the fatal token")


def install(module):
    is_sglang = module.__name__.startswith("sglang")
    owner, name = (module.ModelRunner, "forward") if is_sglang else (module.Worker, "execute_model")
    if is_sglang and torch.cuda.is_available():  # the tests' attention is Triton's, and the scan must run all the same
        importlib.import_module("tidegate.adapters.sglang.nans").hides_nan = lambda runner: True
    step, load_model = getattr(owner, name), owner.load_model

    def faulty_step(self, batch, *args, **kwargs):
        if is_sglang:
            before_step(lambda: [batch.input_ids.tolist()])
        else:
            before_step(lambda: [request.prompt_token_ids for request in batch.scheduled_new_reqs])
        output = step(self, batch, *args, **kwargs)
        poison_sglang(self, batch, output) if is_sglang else poison_vllm(self)
        return output

    def faulty_load(self, *args, **kwargs):
        if "FAULT_AT_BOOT" in os.environ:
            raise RuntimeError("no weights today")
        load_model(self, *args, **kwargs)
        if is_sglang and not self.is_draft_worker:
            self.model.logits_processor.register_forward_pre_hook(poison_sglang_prompt)
        if (FOLDER / "scrambled").exists():
            scramble(self.model if is_sglang else self.model_runner.model)

    setattr(owner, name, lambda *args, **kwargs: faulty_step(*args, **kwargs))
    owner.load_model = faulty_load
