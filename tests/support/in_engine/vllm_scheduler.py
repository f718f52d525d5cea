"""vLLM's real scheduler with Tidegate in front of it, and no model behind. Prints a JSON line for each case."""

import dataclasses
import itertools
import json
import os
import random
import traceback
import types

import torch
from vllm.config import LoRAConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from tidegate.adapters.domain.steps import Gap, Split
from tidegate.adapters.protocol.levers import SCHEDULING, Lever
from tidegate.adapters.protocol.messages import ChunkLimit, Knobs
from tidegate.adapters.scheduling.pacer import Pacer
from tidegate.adapters.vllm.scheduling import Scheduling

LAUNCH_TOKENS = 16384
KNOBS = Knobs(2, 2048, 0, 0, 0, 0)
LIMITS = dataclasses.replace(KNOBS, limits=(ChunkLimit(2048, 5000), ChunkLimit(512, 10_000)))
PACED = dataclasses.replace(KNOBS, max_pause_s=0.03, prefill_share=0.5, chunk_sizes=(2048, 1024, 512, 256))
STEP_S, TOKEN_S = 0.005, 4e-5  # of an emulated clock, by which that pause has room for 512 tokens
type(current_platform).check_and_update_config = lambda *_: None  # that is for the workers, and wants their kernels
CONFIG = EngineArgs(
    os.environ["MODEL"], max_num_batched_tokens=LAUNCH_TOKENS, max_num_seqs=256, max_model_len=16384, dtype="float32"
).create_engine_config()


def cache_groups(block, hybrid, window):
    attention = {"block_size": block, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    states = {"block_size": block, "shapes": ((1,),), "dtypes": (torch.float32,), "page_size_padded": block * 8}
    CONFIG.cache_config.mamba_block_size = block if hybrid else None
    if hasattr(specs, "KVCacheGroupSpec"):  # the CPU build
        CONFIG.cache_config.mamba_cache_mode = "align" if hybrid else "none"
        kinds = [specs.FullAttentionSpec(**attention)]
        if hybrid:
            kinds.append(specs.MambaSpec(**states, mamba_cache_mode="align"))
        if window:
            kinds.append(specs.SlidingWindowSpec(**attention, sliding_window=window))
        return [specs.KVCacheGroupSpec([str(n)], spec) for n, spec in enumerate(kinds)]
    layers = [
        managers.FullAttentionManager.layer_config(specs.AttentionSpec(**attention)),
        managers.MambaManager.layer_config(specs.MambaSpec(**states), enable_prefix_caching=True),
    ][: 1 + hybrid]
    if window:
        layers.append(
            managers.SlidingWindowManager.layer_config(specs.AttentionSpec(**attention), sliding_window=window)
        )
    return [specs.KVCacheGroup.from_layers({str(n): layer}) for n, layer in enumerate(layers)]


class Engine:
    def __init__(self, kind, knobs, block=16, hybrid=False, loras=0, blocks=20_000, window=0):
        cache, CONFIG.lora_config = CONFIG.cache_config, LoRAConfig(max_loras=loras) if loras else None
        cache.block_size, cache.num_gpu_blocks, cache.enable_prefix_caching = block, blocks, True
        groups = cache_groups(block, hybrid, window)
        caches = specs.KVCacheConfig(num_blocks=cache.num_gpu_blocks, kv_cache_tensors=[], kv_cache_groups=groups)
        self.scheduler = kind(CONFIG, caches, StructuredOutputManager(CONFIG), block)
        self.scheduling, self._hasher = self.new_scheduling(knobs), get_request_block_hasher(block, sha256)

    def new_scheduling(self, knobs):
        return Scheduling(self.scheduler, knobs)

    def add(self, name, length, outputs=1, text=None, logprobs=None, **more):
        """Requests with the same `text` have the same prompt."""
        prompt = [3 + ord(letter) for letter in f"{text or name:8}"] * (length // 8 + 1)
        sampling = SamplingParams(max_tokens=outputs, ignore_eos=True, prompt_logprobs=logprobs)
        self.scheduler.add_request(Request(name, prompt[:length], sampling, None, block_hasher=self._hasher, **more))

    def decoding(self, count):
        knobs, self.scheduling.knobs = self.scheduling.knobs, dataclasses.replace(KNOBS, chunk_tokens=LAUNCH_TOKENS)
        for number in range(count):
            self.add(f"d{number}", 8, 5000)
        assert len(self.step()) == count
        self.scheduling.knobs = knobs

    def step(self):
        """Run a step, and return the tokens that each request ran."""
        step = self.scheduling.schedule()
        names = list(step.num_scheduled_tokens)
        sampled = [[] if self.scheduler.requests[name].is_prefill_chunk else [5] for name in names]
        answer = {"sampled_token_ids": sampled}
        if "req_id_to_index" in {field.name for field in dataclasses.fields(ModelRunnerOutput)}:
            answer["req_id_to_index"] = {name: index for index, name in enumerate(names)}
        self.scheduler.update_from_output(step, ModelRunnerOutput(names, **answer))
        return dict(step.num_scheduled_tokens)

    def chunks_of(self, name):
        """Return the request's chunks until it has ended. It must advance in every step."""
        chunks = []
        while name in self.scheduler.requests:
            chunks.append(self.step().get(name, 0))
            assert chunks[-1], f"{name} starves after {chunks}"
        return chunks


class PacedEngine(Engine):
    levers, now = SCHEDULING, 0

    def new_scheduling(self, knobs):
        scheduling = Scheduling(self.scheduler, knobs, levers=self.levers)
        scheduling.pacing.pacer = Pacer(self.levers, scheduling.pacing._look_up, clock=lambda: self.now)
        update = self.scheduler.update_from_output

        def update_later(step, output):
            self.now += STEP_S + TOKEN_S * step.total_num_scheduled_tokens
            return update(step, output)

        self.scheduler.update_from_output = update_later
        return scheduling

    def decoding(self, count):
        for number in range(count):
            self.add(f"d{number}", 8, 5000)
        while self.scheduler.waiting:
            self.step()

    def steps_until_ended(self, *names):
        steps = []
        while any(name in self.scheduler.requests for name in names):
            steps.append(self.step())
            assert len(steps) < 3000, f"one of {names} starves"
        return steps


def a_small_chunk_does_not_throttle_decoding(kind):
    engine = Engine(kind, dataclasses.replace(KNOBS, chunk_tokens=128))
    engine.decoding(200)
    assert len(engine.step()) == 200
    engine.add("long", 1000)
    for _ in range(3):
        ran = engine.step()
        assert (len(ran), ran["long"]) == (201, 128), ran


def row_23_no_prefill_of_a_hybrid_starves_beside_decodes(kind):
    for block, chunk, decodes in (
        (8320, 2048, 0),
        (8320, 2048, 200),
        (1056, 1056, 1),
        (1056, 1100, 200),
        (1056, 900, 200),
    ):
        engine = Engine(kind, dataclasses.replace(KNOBS, chunk_tokens=chunk), block, hybrid=True)
        engine.decoding(decodes)
        engine.add("long", 16_000)
        chunks = engine.chunks_of("long")
        assert sum(chunks) == 16_000 and max(chunks) <= chunk and len(chunks) <= 2.5 * 16_000 / chunk, chunks


def a_held_prefill_keeps_its_lora_and_goes_on_later(kind):
    engine = Engine(kind, KNOBS, loras=1)
    engine.add("long", 9000, lora_request=LoRARequest("a", 1, "a"))
    assert engine.step() == {"long": 2048}
    engine.scheduling.knobs = dataclasses.replace(KNOBS, limits=(ChunkLimit(2048, 1000),), hold=True)
    engine.add("short", 100, 3, lora_request=LoRARequest("b", 2, "b"))
    assert all("long" not in engine.step() for _ in range(2))
    engine.scheduling.knobs = KNOBS
    for _ in range(12):
        assert len(engine.step()) <= 1
    assert not engine.scheduler.requests


def row_21_an_image_that_cannot_be_split_gets_a_step_of_its_size(kind):
    engine = Engine(kind, KNOBS)
    scheduler = engine.scheduler
    scheduler.max_num_encoder_input_tokens, scheduler.encoder_cache_manager = 4096, EncoderCacheManager(4096)
    scheduler.scheduler_config.disable_chunked_mm_input = True
    try:
        image = MultiModalFeatureSpec(None, "image", "picture", PlaceholderRange(offset=3000, length=2496))
        engine.add("long", 12_000, mm_features=[image])
        chunks = engine.chunks_of("long")
        engine.decoding(20)
        engine.scheduling._ceiling_tokens = 2500
        engine.add("crowded", 12_000, mm_features=[dataclasses.replace(image, identifier="another")])
        assert sum(engine.chunks_of("crowded")) == 12_000
    finally:
        scheduler.scheduler_config.disable_chunked_mm_input = False
    assert sum(chunks) == 12_000 and max(chunks) == 2496 and chunks[-2] == 2048, chunks


def a_first_chunk_is_sized_for_the_real_cache_hit(kind):
    engine = Engine(kind, LIMITS)
    engine.add("cold", 9000, text="shared")
    chunks = engine.chunks_of("cold")
    assert chunks[0] == 2048, chunks
    assert chunks[-2] == 512, chunks
    engine.add("warm", 10_000, text="shared")
    assert engine.step() == {"warm": 512}


def a_short_prompt_passes_one_that_is_held(kind):
    engine = Engine(kind, dataclasses.replace(LIMITS, hold=True))
    engine.add("long", 13_000)
    engine.add("short", 20)
    assert engine.step() == {"short": 20} and engine.step() == {}


def prompt_logprobs_have_chunks_of_their_own(kind):
    engine = Engine(kind, dataclasses.replace(KNOBS, logprobs_limits=(ChunkLimit(256, 1 << 20),)))
    engine.add("scored", 1000, logprobs=1)
    assert engine.chunks_of("scored") == [256, 256, 256, 232]
    engine.add("plain", 3000)
    assert engine.chunks_of("plain") == [2048, 952]


def no_step_has_a_size_in_the_gap_and_most_stay_large(kind):
    rng, gap = random.Random(0), Gap(864, 1024)
    engine, sizes = Engine(kind, dataclasses.replace(KNOBS, gap=gap)), []
    for number in range(150):
        length = rng.choice([rng.randint(2, 1100), rng.randint(860, 1030), rng.randint(1000, 7000)])
        engine.add(f"r{number}", length, rng.randint(1, 30), text=f"text{rng.randrange(100)}")
        sizes += [sum(engine.step().values()) for _ in range(rng.choice([0, 1, 3]))]
    while engine.scheduler.requests:
        sizes.append(sum(engine.step().values()))
    assert all(gap.cut(size) == size for size in sizes), sorted(sizes)
    engine.add("first", 2048 + 900)
    engine.add("second", 5000)
    assert [sum(engine.step().values()) for _ in range(2)][1] == 2048
    engine.chunks_of("second")
    engine.add("long", 5 * 2048 + 900)
    chunks = engine.chunks_of("long")
    assert chunks[1:-2] == [2048] * 4 and gap.cut(chunks[-2]) == chunks[-2], chunks


def a_step_of_short_and_long_prompts_takes_no_more_than_one_of_either_kind(kind):
    rng, split = random.Random(0), Split(256, 1023, 13)
    for gap, most_tokens in ((None, 13 * 1023), (Gap(512, 1024), 8192)):
        engine, mixed = Engine(kind, dataclasses.replace(KNOBS, chunk_tokens=8192, gap=gap, split=split)), []
        for burst in range(12):
            for number in range(rng.randint(5, 20)):
                engine.add(f"r{burst}-{number}", rng.choice([rng.randint(20, 250), rng.randint(300, 2000)]), 3)
            while engine.scheduler.requests:
                sizes = engine.step().values()
                assert gap is None or gap.cut(sum(sizes)) == sum(sizes)
                if len(sizes) > 2 and max(sizes) > 256:
                    mixed.append(sum(size if size > 256 else 13 * size for size in sizes))
        assert 0.9 * most_tokens < max(mixed) <= 1.02 * most_tokens, sorted(mixed)
    engine = Engine(kind, dataclasses.replace(KNOBS, chunk_tokens=8192, split=split))
    for number in range(40):
        engine.add(f"short{number}", 200)
    assert len(engine.step()) == 40


def prompts_that_are_each_under_the_gap_share_a_step_above_it(kind):
    gap = Gap(512, 1025)
    for texts, least_tokens in (("abcdefgh", 4000), ("aaaaaaaa", 500), ("aabbccdd", 2000)):
        engine = Engine(kind, dataclasses.replace(KNOBS, chunk_tokens=8192, gap=gap))
        for number, text in enumerate(texts):
            engine.add(f"r{number}", 500, text=text)
        size = sum(engine.step().values())
        assert size >= least_tokens and gap.cut(size) == size, (texts, size)


def a_prompt_goes_on_when_decoding_alone_reaches_the_gap(kind):
    engine = Engine(kind, dataclasses.replace(KNOBS, gap=Gap(128, 1024)))
    engine.decoding(200)
    engine.add("short", 300)
    assert len(engine.chunks_of("short")) == 10


def a_prompt_that_runs_alone_has_larger_chunks(kind):
    limits = {"limits": (ChunkLimit(512, 1 << 20),), "lone_limits": (ChunkLimit(2048, 1 << 20),)}
    engine = Engine(kind, dataclasses.replace(KNOBS, **limits))
    engine.add("long", 9000)
    assert engine.step() == {"long": 2048}
    engine.add("short", 100)
    assert sum(engine.step().values()) == 512


def row_42_a_short_prompt_behind_a_long_one_runs_within_two_steps(kind):
    class WithThreshold(PacedEngine):
        levers = (Lever.SHARING, Lever.ORDERING)

    for chunk, threshold, decodes in itertools.product((2048, 1024, 512), (0, 1024), (0, 4)):
        CONFIG.scheduler_config.long_prefill_token_threshold = threshold
        try:
            knobs = dataclasses.replace(PACED, chunk_tokens=chunk, max_pause_s=0)
            engine = (WithThreshold if threshold else PacedEngine)(kind, knobs)
            engine.decoding(decodes)
            engine.add("long", 16_000)
            engine.step()
            for number in range(6):
                engine.add(f"short{number}", 64)
                assert len(engine.steps_until_ended(f"short{number}")) <= 2, (chunk, threshold, decodes)
            assert engine.scheduler.requests["long"].is_prefill_chunk
        finally:
            CONFIG.scheduler_config.long_prefill_token_threshold = 0


def short_prompts_fill_their_steps_and_the_filler_takes_nothing_from_a_shorter_one(kind):
    engine = PacedEngine(kind, dataclasses.replace(PACED, max_pause_s=100))
    for number in range(12):
        engine.add(f"r{number}", 2040)
    engine.add("turn", 50)
    assert engine.step()["turn"] == 50
    engine = PacedEngine(kind, dataclasses.replace(PACED, max_pause_s=100))
    for number in range(12):
        engine.add(f"r{number}", 1200)
    assert [sum(engine.step().values()) for _ in range(3)] == [2048] * 3


def decoding_has_steps_of_its_own_for_half_of_the_time(kind):
    engine = PacedEngine(kind, PACED)
    engine.decoding(4)
    engine.add("long", 15_872)
    started_at, steps = engine.now, engine.steps_until_ended("long")
    chunks = [step["long"] for step in steps if "long" in step]
    assert all(len(step) >= 4 for step in steps) and set(chunks) <= {256, 512} and 512 in chunks, chunks
    assert 0.45 < sum(STEP_S + TOKEN_S * chunk for chunk in chunks) / (engine.now - started_at) < 0.55


def a_cached_turn_passes_a_cold_prompt_even_while_its_grammar_is_compiled(kind):
    engine = PacedEngine(kind, PACED)
    engine.add("first", 8000, text="agent")
    engine.steps_until_ended("first")
    engine.add("cold", 15_000)
    engine.step()
    engine.add("turn", 9500, text="agent")
    turn = engine.scheduler.requests["turn"]
    turn.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
    assert list(engine.step()) == ["cold"]
    turn.structured_output_request = types.SimpleNamespace(grammar=object())
    assert list(engine.step()) == ["turn"]
    turn.structured_output_request = None
    assert len(engine.steps_until_ended("turn")) < 9 and "cold" in engine.scheduler.requests


def two_long_prompts_that_do_not_fit_together_preempt_nobody(kind):
    engine = PacedEngine(kind, PACED, blocks=1050)
    engine.add("long", 16_000)
    engine.step()
    engine.add("medium", 5000)
    steps = engine.steps_until_ended("long", "medium")
    assert sum(sum(step.values()) for step in steps) == 21_000 - 2048


def no_request_starves_beside_images_loras_holds_and_a_hybrids_blocks(kind):
    for seed in range(8):
        rng, hybrid = random.Random(seed), seed % 2
        knobs = dataclasses.replace(PACED, limits=LIMITS.limits, gap=None if hybrid else Gap(864, 1024))
        engine = PacedEngine(kind, knobs, 528 if hybrid else 16, hybrid, loras=2, blocks=100 if hybrid else 2000)
        scheduler = engine.scheduler
        scheduler.max_num_encoder_input_tokens, scheduler.encoder_cache_manager = 4096, EncoderCacheManager(4096)
        scheduler.scheduler_config.disable_chunked_mm_input = not hybrid
        try:
            for number in range(30):
                length, more = int(14_000 ** rng.uniform(0.4, 1)), {}
                if lora := rng.randrange(4):
                    more["lora_request"] = LoRARequest(str(lora), lora, "path")
                if length > 3000 and not hybrid and rng.random() < 0.5:
                    place = PlaceholderRange(offset=300, length=2496)
                    more["mm_features"] = [MultiModalFeatureSpec(None, "image", f"image{number}", place)]
                engine.add(f"r{number}", length, rng.randint(1, 20), text=f"text{rng.randrange(10)}", **more)
                engine.scheduling.knobs = dataclasses.replace(knobs, hold=rng.random() < 0.3)
                for _ in range(rng.randrange(6)):
                    engine.step()
            engine.scheduling.knobs = knobs
            engine.steps_until_ended(*scheduler.requests)
        finally:
            scheduler.scheduler_config.disable_chunked_mm_input = False


def main():
    init_none_hash(sha256)
    for case in (
        a_small_chunk_does_not_throttle_decoding,
        row_23_no_prefill_of_a_hybrid_starves_beside_decodes,
        a_held_prefill_keeps_its_lora_and_goes_on_later,
        row_21_an_image_that_cannot_be_split_gets_a_step_of_its_size,
        a_first_chunk_is_sized_for_the_real_cache_hit,
        a_short_prompt_passes_one_that_is_held,
        prompt_logprobs_have_chunks_of_their_own,
        no_step_has_a_size_in_the_gap_and_most_stay_large,
        a_step_of_short_and_long_prompts_takes_no_more_than_one_of_either_kind,
        a_prompt_that_runs_alone_has_larger_chunks,
        prompts_that_are_each_under_the_gap_share_a_step_above_it,
        a_prompt_goes_on_when_decoding_alone_reaches_the_gap,
        row_42_a_short_prompt_behind_a_long_one_runs_within_two_steps,
        decoding_has_steps_of_its_own_for_half_of_the_time,
        a_cached_turn_passes_a_cold_prompt_even_while_its_grammar_is_compiled,
        two_long_prompts_that_do_not_fit_together_preempt_nobody,
        no_request_starves_beside_images_loras_holds_and_a_hybrids_blocks,
    ):
        problems = []
        for kind in (Scheduler, AsyncScheduler):
            try:
                case(kind)
            except Exception:
                problems.append(f"{kind.__name__}: {traceback.format_exc(limit=-2)}")
        print(json.dumps({"case": case.__name__, "problems": problems}), flush=True)


if __name__ == "__main__":
    main()
