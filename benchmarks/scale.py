"""The time of the agreement and of a knob change, by the number of ranks. It needs no GPU.

The ranks are simulated, eight to a worker. The controller's code, Ray, the workers and their sockets are real.
"""

import dataclasses
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

from benchmarks.harness import GIB, MIB, RUNS, publish
from tests.support.cluster import plain_cluster
from tests.support.samples import confirmation, offer, probed, reading
from tests.support.simulated_ranks import SimulatedWorker
from tidegate.adapters.messages import Agreement, Hello, Offer, Proceed
from tidegate.controller import cluster
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.fitting import Wishes
from tidegate.controller.budget.refit import late_bytes, refit
from tidegate.controller.config_file import parse_config
from tidegate.controller.deployment import Deployment
from tidegate.controller.events import EventLog
from tidegate.controller.hand_tuning import HandTuning
from tidegate.controller.learning import Learning
from tidegate.controller.recovery.journal import Booted
from tidegate.controller.steering import Steering

COUNTS = (16, 64, 256)
RANKS_PER_WORKER = 8
CONTEXT_TOKENS = 1 << 20
REPEATS = 9
WISHES = Wishes(2 * GIB)


def offers_of(count: int) -> dict[int, Offer]:
    """No two ranks measure the same, and each has a little less memory than the last. The context has to be found."""
    rng, offers = random.Random(0), {}
    ladder = probed(lambda chunk, prefix: 100_000 * chunk + min(4 * chunk * (chunk + prefix), 2 * GIB), CONTEXT_TOKENS)
    for rank in range(count):
        sizes = [step.live_bytes + rng.randrange(MIB) for step in ladder.measured]
        steps = (
            dataclasses.replace(m, live_bytes=n, reserved_bytes=n) for m, n in zip(ladder.measured, sizes, strict=True)
        )
        own = dataclasses.replace(ladder, measured=tuple(steps))
        offers[rank] = offer(reading(40 - rank / 256, pool=f"gpu:{rank}"), probed=own)
    return offers


def milliseconds(action: Callable[[], Any]) -> float:
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1000


def measure(count: int, folder: str) -> dict[str, float]:
    import ray

    from tidegate.controller.group import Group
    from tidegate.controller.rounds import Rounds

    config = parse_config({"model": "m", "parallel": {"tp": count, "nodes": (nodes := count // RANKS_PER_WORKER)}})
    offers, actor = offers_of(count), ray.remote(SimulatedWorker).options(num_cpus=0, max_concurrency=16)
    workers = [actor.remote() for _ in range(nodes)]
    shares = [{rank: offers[rank] for rank in config.layout.ranks_of(index)} for index in range(nodes)]
    ray.get([worker.simulate.remote(folder, n, nodes, shares[n]) for n, worker in enumerate(workers)])
    group = Group(workers, ["127.0.0.1"] * nodes, config.layout, 1)
    deployment = Deployment(config, EventLog(lambda event: None), group=group)
    deployment.journal.generation, rounds = 1, Rounds(deployment, group)

    def agreement() -> None:
        rounds.answer(Agreement(agree(rounds.gather(Offer), WISHES).kv_tokens, 0))

    agreeing = []
    for _ in range(REPEATS):
        deployment.hellos = rounds.gather(Hello)
        rounds.answer(Proceed())
        rounds.gather(Offer)  # the clock starts once all have offered
        agreeing.append(milliseconds(agreement))

    budget = agree(offers, WISHES)
    confirmations = {rank: confirmation(own, budget.kv_tokens) for rank, own in offers.items()}

    def settle() -> None:
        final = refit(offers, WISHES, budget, late_bytes(offers, confirmations, False))
        booted = Booted(deployment.hellos, offers, confirmations, final, 2 * GIB, final.context_tokens, None, "")
        deployment.steering = Steering(deployment, group, Learning(deployment, booted, group.steps), HandTuning())

    settling = [milliseconds(settle) for _ in range(3)]
    steering = deployment.steering
    assert steering is not None
    deployment.record(group.deliver(steering.knobs, 60))
    setting = [milliseconds(lambda n=n: steering.pin({"chunk_tokens": 256 + 16 * n}, [])) for n in range(REPEATS)]
    applied = [sample.knobs for sample, _ in deployment.samples().values()]
    assert applied == [steering.knobs] * count
    for worker in workers:
        ray.kill(worker)
    times = {"agreement": agreeing, "after_warm_up": settling, "knob_change": setting}
    return {f"{name}_ms": round(statistics.median(own)) for name, own in times.items()}


def main() -> None:
    RUNS.mkdir(parents=True, exist_ok=True)
    results = {}
    with plain_cluster(), cluster.connected(os.environ["RAY_ADDRESS"]):
        for count in COUNTS:
            with tempfile.TemporaryDirectory(dir="/tmp") as folder:
                results[f"{count} ranks"] = measure(count, folder)
    publish("scale", results)


if __name__ == "__main__":
    main()
