"""vLLM's real scheduler and offloading connector, with two ranks that have real files and a cache that resizes.

In place of a model, each slot gets a sum of all tokens up to it, and every step checks the slots that it would read.
Seeded runs mix requests with aborts, resizes, flushes, NaN, damage, a slow disk and restarts. Prints a JSON line each.
"""

import collections
import dataclasses
import itertools
import json
import os
import random
import tempfile
import time
import traceback
import types
from pathlib import Path

import torch
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import KVCacheTensor
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from tests.support.allocator import ModelGpu
from tests.support.in_engine.vllm_scheduler import CONFIG, PACED, Engine
from tidegate.adapters.disk import block_file
from tidegate.adapters.memory.governor import Governor
from tidegate.adapters.nans.ladder import Ladder
from tidegate.adapters.protocol.levers import SCHEDULING
from tidegate.adapters.protocol.messages import Claim
from tidegate.adapters.protocol.settings import DiskSettings, Settings
from tidegate.adapters.resizing.backing import Backing, Segment
from tidegate.adapters.resizing.rank_cache import RankCache
from tidegate.adapters.vllm import block_pool, builds
from tidegate.adapters.vllm.disk import rank as disk_rank
from tidegate.adapters.vllm.disk.connector import DiskConnector
from tidegate.adapters.vllm.disk.limits import TRANSFER_CONFIG
from tidegate.adapters.vllm.disk.tier import DiskTier
from tidegate.adapters.vllm.nans import NanCheck
from tidegate.adapters.vllm.scheduling import Scheduling

BLOCK, WINDOW, PAGE_BYTES = 16, 40, 128
LEAST, BOOT, MOST = 60, 100, 200  # blocks
DISK_BYTES = 2 * 250 * block_file.ALIGNMENT_BYTES
ACTIONS = 900
FIRST = dataclasses.replace(PACED, chunk_tokens=64, chunk_sizes=(64, 32), kv_tokens=(BOOT - 1) * BLOCK)
WRONG = -1  # what is computed from NaN that a kernel has hidden


class Rank:
    """Like vLLM's extensible cache, it tells its connector of fewer blocks than the views have."""

    def __init__(self, number, cache_config):
        backing, gpu = Backing(MOST), ModelGpu(1 << 30)
        whole = backing.add(MOST * PAGE_BYTES, [Segment(0, PAGE_BYTES)])
        self.slots = whole.view(torch.float32).view(MOST, BLOCK, 2)
        self.cache = RankCache(number, gpu, backing, BOOT, lambda blocks: (blocks - 1) * BLOCK)
        self.cache.serve(Governor(gpu, FIRST, Claim(1 << 30)), lambda: None, (BOOT - 1) * BLOCK)
        layers = [name for group in cache_config.kv_cache_groups for name in group.layer_names]
        tensors = [KVCacheTensor(BOOT * PAGE_BYTES, [name], BOOT * PAGE_BYTES, PAGE_BYTES) for name in layers]
        CONFIG.parallel_config.rank = number
        config = dataclasses.replace(cache_config, kv_cache_tensors=tensors)
        self.connector = DiskConnector(CONFIG, KVConnectorRole.WORKER, config)
        self.connector.register_kv_caches(dict.fromkeys(layers, self.slots.unsqueeze(1)))

    def call(self, method, arguments):
        disk_rank._connector = lambda: self.connector
        if method == "tidegate_disk":
            return disk_rank.answer(*arguments)
        if method == "tidegate_blocks_for":
            return arguments[0] // BLOCK + 1
        if method == "tidegate_on_nan":
            return self.cache.zero([0, *arguments[2]])
        with disk_rank.during_resize(arguments[0]):
            return getattr(self.cache, arguments[0])(*arguments[1:])

    def after_forward(self, step):
        connector = self.connector
        connector.bind_connector_metadata(step.kv_connector_metadata)
        connector.start_load_kv(None)
        connector.wait_for_save()
        results = connector.get_transfer_results(step.finished_req_ids)
        return KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )


class Generation(Engine):
    def __init__(self, kind, cache_kind, counts):
        CONFIG.scheduler_config.async_scheduling = kind is AsyncScheduler
        self.cache_kind, self.counts = cache_kind, counts
        self.steps_in_flight, self.depth = collections.deque(), 2 if kind is AsyncScheduler else 1
        self.introduced = set()
        self.aggregator = KVOutputAggregator(2)
        self.nan_is_due = False
        self.has_unhandled_nan = False  # until its result is in, other steps may read what it has left in the cache
        window = WINDOW if cache_kind == "window" else 0
        super().__init__(kind, FIRST, hybrid=cache_kind == "states", blocks=BOOT, window=window)

    def new_scheduling(self, knobs):
        self.ranks = [Rank(number, self.scheduler.kv_cache_config) for number in range(2)]
        core = types.SimpleNamespace(scheduler=self.scheduler, collective_rpc=self.collective_rpc)
        tier = DiskTier(core)
        self.resizer = block_pool.resizer(core, knobs)
        scheduling = Scheduling(self.scheduler, knobs, self.resizer, SCHEDULING, tier)
        self.scheduler.update_from_output = NanCheck(core, Ladder(follows_restart=True)).update_from_output
        tier.open()
        return scheduling

    def collective_rpc(self, method, timeout=None, args=()):
        return [rank.call(method, args) for rank in self.ranks]

    def resize(self, blocks):
        knobs = self.scheduling.knobs
        self.scheduling.knobs = dataclasses.replace(knobs, version=knobs.version + 2, kv_tokens=(blocks - 1) * BLOCK)
        self.resizer.apply(self.scheduling.knobs)

    def step(self):
        if self.scheduler.has_requests():
            step = self.scheduling.schedule()
            self.steps_in_flight.append((step, self.execute(step)))
        if self.steps_in_flight and (len(self.steps_in_flight) == self.depth or not self.scheduler.has_requests()):
            self.scheduler.update_from_output(*self.steps_in_flight.popleft())

    def execute(self, step):
        self.counts["loads"] += len(step.kv_connector_metadata.load_jobs)
        for rank in self.ranks:
            rank.connector.handle_preemptions(step.kv_connector_metadata)
            for copy in step.kv_cache_block_copies or ():
                rank.slots[copy.dst_block_id] = rank.slots[copy.src_block_id]
        names = list(step.num_scheduled_tokens)
        self.introduced.update(request.req_id for request in step.scheduled_new_reqs)
        assert self.introduced.issuperset(names), "the ranks get a request that they have never seen"
        nans = {name: self.forward(name, tokens) for name, tokens in step.num_scheduled_tokens.items()}
        sampled = [[] if self.scheduler.requests[name].is_prefill_chunk else [5] for name in names]
        answer = {"sampled_token_ids": sampled, "num_nans_in_logits": nans}
        if "req_id_to_index" in {field.name for field in dataclasses.fields(ModelRunnerOutput)}:
            answer["req_id_to_index"] = {name: index for index, name in enumerate(names)}
        outputs = [rank.after_forward(step) for rank in self.ranks]
        self.counts["failed loads"] += any(output.failed_recving for output in outputs)
        return self.aggregator.aggregate([ModelRunnerOutput(names, **answer, kv_connector_output=o) for o in outputs])

    def forward(self, name, tokens):
        """Check and write a request's slots, and return whether the step reports NaN for it."""
        request, tables = self.scheduler.requests[name], self.scheduler.kv_cache_manager.get_block_ids(name)
        end = request.num_computed_tokens
        start = end - tokens
        text = [*request.prompt_token_ids, *[5] * end][:end]
        sums = torch.tensor([*itertools.accumulate(text, lambda a, b: (a * 31 + b) % 99991)], dtype=torch.float32) + 1
        has_nan = self.nan_is_due and tokens > 1
        self.nan_is_due &= not has_nan
        self.counts["NaN"] += has_nan
        for number, rank in enumerate(self.ranks):
            for group, table in enumerate(tables):
                kind = self.cache_kind if group else "full"
                first = {"full": 0, "window": max(0, start - WINDOW + 1), "states": max(0, start - 1)}[kind]
                read = torch.arange(first, start)
                written = torch.arange(end - 1 if kind == "states" else start, end)
                wanted = sums + 100_000 * (2 * group + number)
                values = rank.slots[(*self.places(table, read, kind), 0)]
                if self.has_unhandled_nan and WRONG in values:
                    has_nan = True
                else:
                    assert values.equal(wanted[read]), f"{name} reads wrong KV in group {group} on rank {number}"
                rank.slots[(*self.places(table, written, kind), 0)] = WRONG if has_nan else wanted[written]
        self.has_unhandled_nan |= has_nan
        return has_nan

    @staticmethod
    def places(table, positions, kind):
        """A state is that of the last token so far in its block."""
        return torch.tensor(table)[positions // BLOCK], positions % BLOCK * (kind != "states")

    def settle_nan(self):
        while self.steps_in_flight:
            self.scheduler.update_from_output(*self.steps_in_flight.popleft())
        self.has_unhandled_nan = False

    def drain(self):
        deadline = time.monotonic() + 30
        while self.scheduler.has_requests() or self.steps_in_flight:
            self.step()
            assert time.monotonic() < deadline, f"{list(self.scheduler.requests)} starve"

    def crash(self):
        """Its threads live on, so they must be done with the files."""
        for rank in self.ranks:
            transfers = rank.connector.worker.transfers
            transfers.let_go(list(transfers._jobs))
            transfers._change(lambda: None).result()


class Run:
    def __init__(self, kind, cache_kind, seed, root):
        self.random, self.root = random.Random(seed), Path(root)
        self.counts, self.names = collections.Counter(), map(str, itertools.count())
        disk = DiskSettings(root, DISK_BYTES, "fingerprint", (0, 1))
        os.environ.update(Settings("vllm", "cpu", "", (), None, 0, disk=disk).as_env())
        self.boot = lambda: Generation(kind, cache_kind, self.counts)
        self.engine = self.boot()

    def request(self):
        """Six conversations, cut at any length."""
        rng = self.random
        prompt = random.Random(rng.randrange(6)).choices(range(3, 500), k=rng.choice([100, 200, rng.randrange(1, 300)]))
        sampling = SamplingParams(max_tokens=rng.randrange(1, 12), ignore_eos=True)
        request = Request(next(self.names), prompt, sampling, None, block_hasher=self.engine._hasher)
        request.num_preemptions = rng.choice([0, 0, 1])  # as a stream that the gateway resumes has
        self.engine.scheduler.add_request(request)

    def damage(self):
        for path in self.random.sample(files := self.files(), min(3, len(files))):
            with open(path, "r+b") as file:  # noqa: PTH123
                file.write(b"junk")

    def files(self):
        for rank in self.engine.ranks:
            rank.connector.worker.transfers._change(lambda: None).result()
        return sorted(self.root.glob("*/*"))

    def act(self):
        rng, engine = self.random, self.engine
        dice, unfinished = rng.random(), [r for r in engine.scheduler.requests.values() if not r.is_finished()]
        if dice < 0.14 and len(unfinished) < 8:
            self.request()
        elif 0.14 <= dice < 0.15 and unfinished:
            engine.scheduler.finish_requests([rng.choice(unfinished).request_id], RequestStatus.FINISHED_ABORTED)
        elif 0.15 <= dice < 0.17:
            engine.resize(rng.choice([LEAST, rng.randrange(LEAST, MOST)]))
        elif 0.17 <= dice < 0.172:
            engine.scheduler.reset_prefix_cache()
        elif 0.172 <= dice < 0.18:
            engine.nan_is_due = True
            for _ in range(4):
                engine.step()
            engine.nan_is_due = False
            engine.settle_nan()
        elif 0.18 <= dice < 0.19:
            self.damage()
        elif 0.19 <= dice < 0.2:
            rng.choice(engine.ranks).connector.worker.transfers._change(lambda: time.sleep(0.03))
        elif 0.2 <= dice < 0.205:
            engine.crash()
            self.engine = self.boot()
        else:
            engine.step()

    def play(self):
        for _ in range(ACTIONS):
            self.act()
        self.engine.resize(LEAST)
        self.engine.drain()
        self.engine.resize(LEAST)  # the controller repeats its knobs to an idle engine
        files = self.files()
        assert sum(path.stat().st_size for path in files) <= DISK_BYTES
        assert not [path for path in files if path.suffix == ".draft"]
        assert self.engine.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == LEAST - 1


def after_a_restart(run, lengths):
    """Put a prompt of each length on the disk, and return each one's files. The KV cache is empty afterwards."""
    files = {}
    for text, length in lengths.items():
        before = set(run.files())
        run.engine.add(text, length)
        run.engine.drain()
        files[text] = set(run.files()) - before
    run.engine.crash()
    run.engine = run.boot()
    return files


def begin_loads(run, lengths):
    """The loads are still in flight at the end, for all that the scheduler knows."""
    with run.engine.ranks[0].connector.worker.transfers.paused():
        for text, length in lengths.items():
            run.engine.add(text, length)
        for _ in range(2 * len(lengths)):
            run.engine.step()
        assert builds.awaits_only_loads(run.engine.scheduler)
    assert run.counts["loads"] == len(lengths)


def failed_loads_keep_no_other_load_waiting(run):
    files = after_a_restart(run, {"a": 410, "b": 410, "short": 200})
    run.engine.resize(LEAST)
    for path in files["a"] | files["b"]:
        path.unlink()
    begin_loads(run, {"a": 410, "b": 410})
    time.sleep(0.2)
    run.engine.add("short", 200)
    run.engine.drain()
    assert run.counts["loads"] == 3


def a_shrink_lets_the_prompts_that_are_being_loaded_finish(run):
    after_a_restart(run, {"a": 600, "b": 600})
    begin_loads(run, {"a": 700, "b": 700})
    run.engine.resize(LEAST)
    run.engine.drain()
    assert not run.counts["failed loads"] and run.engine.scheduler.kv_cache_manager.block_pool.num_gpu_blocks == LEAST


def a_prompt_on_disk_does_not_wait_for_a_cold_one(run):
    after_a_restart(run, {"on disk": 700})
    run.engine.add("cold", 600)
    run.engine.step()
    run.engine.add("on disk", 700)
    for _ in range(3):
        run.engine.step()
    assert run.counts["loads"] == 1 and run.engine.scheduler.requests["cold"].is_prefill_chunk


def a_prompt_that_is_aborted_before_its_token_leaves_no_file(run):
    run.engine.add("aborted", 600)
    for _ in range(5):
        run.engine.step()
    assert run.files()
    run.engine.scheduler.finish_requests(["aborted"], RequestStatus.FINISHED_ABORTED)
    run.engine.drain()
    assert not run.files()


def a_prompt_that_is_being_loaded_gives_up_the_blocks_of_a_step_with_nan(run):
    """The second prompt hits what the first computes in that step, and loads the rest."""
    after_a_restart(run, {"shared": 400})
    engine = run.engine
    engine.add("first", 17, text="shared", logprobs=1)  # for which it reads no cache
    engine.add("second", 400, text="shared")
    engine.nan_is_due = True
    engine.step()
    assert run.counts["loads"] == run.counts["NaN"] == 1
    engine.settle_nan()
    engine.drain()


def a_request_that_nan_has_preempted_may_load_at_once(run):
    after_a_restart(run, {"bystander": 400})
    engine = run.engine
    engine.add("bystander", 400, outputs=50)
    while not engine.scheduler.running:
        engine.step()
    engine.settle_nan()
    NanCheck(types.SimpleNamespace(scheduler=engine.scheduler), None)._drop_blocks(engine.scheduler.running, False)
    engine.drain()
    assert run.counts["loads"] == 2


def report(name, play, cache_kind, seeds, events=()):
    problems, counts = [], collections.Counter()
    for kind, seed in itertools.product((Scheduler, AsyncScheduler), range(seeds)):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
            try:
                play(run := Run(kind, cache_kind, seed, root))
                counts += run.counts
            except Exception:
                problems.append(f"{kind.__name__}, seed {seed}: {traceback.format_exc(limit=-4)}")
    problems += [f"it had no {event}" for event in events if not counts[event]]
    print(json.dumps({"case": name, "problems": problems, "counts": counts}), flush=True)


def main():
    init_none_hash(sha256)
    CONFIG.kv_transfer_config = KVTransferConfig(**TRANSFER_CONFIG)
    CONFIG.parallel_config.tensor_parallel_size = CONFIG.parallel_config.world_size = 2
    for case in (
        failed_loads_keep_no_other_load_waiting,
        a_shrink_lets_the_prompts_that_are_being_loaded_finish,
        a_prompt_on_disk_does_not_wait_for_a_cold_one,
        a_request_that_nan_has_preempted_may_load_at_once,
        a_prompt_that_is_being_loaded_gives_up_the_blocks_of_a_step_with_nan,
        a_prompt_that_is_aborted_before_its_token_leaves_no_file,
    ):
        report(case.__name__, case, "full", seeds=1)
    for cache_kind in ("full", "window", "states"):
        report(cache_kind, Run.play, cache_kind, int(os.environ.get("SEEDS", 4)), ("loads", "failed loads", "NaN"))


if __name__ == "__main__":
    main()
