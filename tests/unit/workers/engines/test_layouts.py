"""Pipeline and data parallel layouts: their ranks, their command lines and their log tags."""

from types import SimpleNamespace

import pytest

from tests.support.samples import launch_spec
from tidegate.controller.config.loading import parse_config
from tidegate.workers.agent.worker import Worker
from tidegate.workers.engines import ENGINES


def config(engine, args="", **parallel):
    return parse_config({"model": "m", "engine": engine, "parallel": parallel, "engine_args": args})


@pytest.mark.parametrize(
    ("configured", "ranks", "leading_nodes", "flags"),
    [
        (config("vllm", tp=2, dp=4, nodes=2), 8, [0, 0, 1, 1], {"--data-parallel-size=4"}),
        (config("vllm", tp=2, pp=3, nodes=3), 6, [0], {"--pipeline-parallel-size=3"}),
        (config("vllm", tp=2, dp=2, nodes=4), 4, [0, 2], {"--data-parallel-size=2"}),
        (config("sglang", tp=2, dp=2), 4, [0, 0], {"--dp-size=2"}),
        (config("sglang", "--enable-dp-attention", tp=8, dp=8, nodes=2), 8, [0], {"--dp-size=8"}),
        (config("sglang", "--attn-dp-size 4", tp=8, pp=2), 16, [0], {"--pp-size=2"}),
        (config("sglang", "--enable-dp-attention", tp=2), 2, [0], set()),
    ],
)
def test_pp_and_dp_mean_what_the_engines_flags_mean(configured, ranks, leading_nodes, flags):
    assert (configured.layout.world_size, configured.layout.leading_nodes) == (ranks, leading_nodes)
    spec = launch_spec(engine=configured.engine, layout=configured.layout, engine_args=tuple(configured.engine_args))
    named = ("--pp-", "--dp-", "--pipeline-", "--data-")
    assert {word for word in ENGINES[configured.engine].arguments(spec) if word.startswith(named)} == flags


@pytest.mark.parametrize(
    ("configured", "line", "rank"),
    [
        (config("vllm", tp=2), "(Worker_TP1_DCP1 pid=7) loaded", 1),
        (config("vllm", tp=2, pp=2, dp=2), "(Worker_DP1_PP1_TP0_EP2 pid=7) loaded", 6),
        (config("vllm", tp=2), "(EngineCore pid=7) waits for TP1", None),
        (config("sglang", pp=2), "[2026-01-01 00:00:00 PP1 PID7] Prefill", 1),
        (config("sglang", tp=2, dp=2), "[2026-01-01 00:00:00 DP1 MOE_DP0 TP1] Prefill", 3),
        (config("sglang", "--enable-dp-attention", tp=4, dp=2), "[2026-01-01 00:00:00 DP1 TP3 EP3] Prefill", 3),
        (config("sglang", tp=2), "[2026-01-01 00:00:00] waits for TP1", None),
    ],
)
def test_a_log_line_is_its_ranks(configured, line, rank):
    assert ENGINES[configured.engine].rank_of(line, configured.layout) == rank


def test_a_data_parallel_group_on_a_node_with_no_endpoint_is_asked_for_its_pulse_too():
    def delivered(node_rank):
        worker, got = Worker.__new__(Worker), []
        spec, deliver = launch_spec(node_rank=node_rank), lambda *args: got.append(args)
        worker._current = lambda _: SimpleNamespace(spec=spec, answers=lambda _: False, deliver=deliver)
        worker.nudge(1, "knobs", 5)
        return got

    assert (delivered(0), delivered(1)) == ([], [("knobs", 5)])
