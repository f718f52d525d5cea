"""The time of the agreement and of a knob change, by the number of ranks. It needs no GPU.

The ranks are simulated, eight to a worker. The controller's code, Ray, the workers and their sockets are real.
"""

import dataclasses
import functools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

from benchmarks.harness import GIB, MIB, RUNS, publish
from tests.support.cluster import plain_cluster
from tests.support.samples import board, confirmation, offer, probed, reading
from tests.support.simulated_ranks import SimulatedWorker
from tidegate.adapters.protocol.messages import Agreement, Hello, Offer, Proceed
from tidegate.controller.budget import warm_up
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.cluster import connection
from tidegate.controller.state.checkpoint import Booted, History
from tidegate.controller.state.profiles import Profiles
from tidegate.controller.state.snapshot import Engine
from tidegate.controller.tuning.pins import Pins
from tidegate.controller.tuning.service import TuningService
from tidegate.controller.tuning.settings import TuningSettings
from tidegate.workers.spec import Layout

COUNTS = (16, 64, 256)
RANKS_PER_WORKER = 8
CONTEXT_TOKENS = 1 << 20
REPEATS = 9
REQUEST = BudgetRequest(2 * GIB)


def offers_of(count: int) -> dict[int, Offer]:
    """No two ranks measure the same, and each has a little less memory than the last. The context has to be found."""
    rng, offers = random.Random(0), {}
    plan = probed(lambda chunk, prefix: 100_000 * chunk + min(4 * chunk * (chunk + prefix), 2 * GIB), CONTEXT_TOKENS)
    for rank in range(count):
        sizes = [step.live_bytes + rng.randrange(MIB) for step in plan.measured]
        steps = (
            dataclasses.replace(m, live_bytes=n, reserved_bytes=n) for m, n in zip(plan.measured, sizes, strict=True)
        )
        probed_plan = dataclasses.replace(plan, measured=tuple(steps))
        offers[rank] = offer(reading(40 - rank / 256, pool=f"gpu:{rank}"), probed=probed_plan)
    return offers


def milliseconds(action: Callable[[], Any]) -> float:
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1000


def measure(count: int, folder: str) -> dict[str, float]:
    import ray

    from tidegate.controller.boot.barrier import BootBarrier
    from tidegate.controller.cluster.group import Group

    layout = Layout(tp=count, nodes=(nodes := count // RANKS_PER_WORKER))
    offers, actor = offers_of(count), ray.remote(SimulatedWorker).options(num_cpus=0, max_concurrency=16)
    workers = [actor.remote() for _ in range(nodes)]
    shares = [{rank: offers[rank] for rank in layout.ranks_of(index)} for index in range(nodes)]
    ray.get([worker.simulate.remote(folder, n, nodes, shares[n]) for n, worker in enumerate(workers)])
    group = Group(dict(enumerate(workers)), ["127.0.0.1"] * nodes, layout, 1, lambda cut_off: None)
    (posted := board(layout)).post(state="ready", history=History("cuda", 1))
    barrier = BootBarrier(posted, group, 600, lambda: None)
    tuning = TuningService(TuningSettings(2 * GIB), posted, Pins(), Profiles())
    loops = []

    def agreement() -> None:
        barrier.answer(Agreement(agree(barrier.gather(Offer), REQUEST).kv_tokens, 0))

    agreeing = []
    for _ in range(REPEATS):
        posted.post(engine=Engine(barrier.gather(Hello)))
        barrier.answer(Proceed())
        barrier.gather(Offer)  # the clock starts once all have offered
        agreeing.append(milliseconds(agreement))

    budget = agree(offers, REQUEST)
    confirmations = {rank: confirmation(rank_offer, budget.kv_tokens) for rank, rank_offer in offers.items()}

    def settle() -> None:
        final = warm_up.settle(offers, REQUEST, budget, confirmations, budget.chunk_tokens)
        hellos = posted.snapshot.engine.hellos
        loops.append(
            tuning.open(group, Booted(hellos, offers, confirmations, final, 2 * GIB, final.context_tokens, None, ""))
        )

    def pin(chunk_tokens: int) -> None:
        tuning.submit({"chunk_tokens": chunk_tokens}, []).result()

    settling = [milliseconds(settle) for _ in range(3)]
    posted.record(group.deliver(loops[-1].control.knobs, 60))
    tuning.start()
    setting = [milliseconds(functools.partial(pin, 256 + 16 * n)) for n in range(REPEATS)]
    assert [sample.knobs for sample, _ in posted.snapshot.samples().values()] == [loops[-1].control.knobs] * count
    tuning.close()
    for worker in workers:
        ray.kill(worker)
    times = {"agreement": agreeing, "after_warm_up": settling, "knob_change": setting}
    return {f"{name}_ms": round(statistics.median(samples_ms)) for name, samples_ms in times.items()}


def main() -> None:
    RUNS.mkdir(parents=True, exist_ok=True)
    results = {}
    with plain_cluster(), connection.connected(os.environ["RAY_ADDRESS"]):
        for count in COUNTS:
            with tempfile.TemporaryDirectory(dir="/tmp") as folder:
                results[f"{count} ranks"] = measure(count, folder)
    publish("scale", results)


if __name__ == "__main__":
    main()
