"""A full batch's decoding time over stock's, on a cache that has shrunk and grown."""

from benchmarks.architectures.race import ratio
from benchmarks.resize_gpu.trial import Trial, seconds
from tests.support.gpu import MAX_REQUESTS
from tests.support.serve import prompt_of

PAIRS, OUTPUT_TOKENS = 10, 256


def decode(trial: Trial) -> None:
    for _ in range(PAIRS + (not trial.decoding_s)):  # the first does not count
        number = len(trial.decoding_s)
        prompts = [prompt_of(16, f"{number} {n}") for n in range(MAX_REQUESTS)]
        turns = (trial.served, trial.stock)[:: (-1) ** number]
        times = {engine: seconds(engine, prompts, OUTPUT_TOKENS) for engine in turns}
        trial.decoding_s.append((times[trial.served], times[trial.stock]))


def decoding_ratio(trial: Trial) -> str:
    return ratio(*map(list, zip(*trial.decoding_s[1:], strict=True)))
