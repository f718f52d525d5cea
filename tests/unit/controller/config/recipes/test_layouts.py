"""The nodes that a recipe implies, and what its guarded layouts lose."""

import re
import shlex

import pytest

from tidegate.controller.config.loading import parse_config
from tidegate.workers.engines import ENGINES

MEETING = "--data-parallel-address 198.51.100.1 --data-parallel-rpc-port 7000"


@pytest.mark.parametrize(
    ("shared", "commands", "nodes"),
    [
        ("-dp 8 -dpl 4", ["--port 81", "--headless -dpr 4"], 2),
        ("-dp 16 -dpl 4", ["--headless -dpr 4", "--port 81"], 4),
        ("-dp 8 -dpl 4 --data-parallel-hybrid-lb", ["--port 81", "-dpr 4"], 2),
        ("-dp 8 --nnodes 2", ["--port 81 -r 0 -dpr 0", "--headless -r 1 -dpr 0"], 2),
        ("-dp 8", ["--port 81 -dpl 0", "--headless -dpl 8 --port 82"], 1),
        ("-dp 8", ["--port 81 -dpl 0", "--headless -dpl 4", "--headless -dpl 4 -dpr 4"], 2),
        ("-dp 2", ["--port 81 --data-parallel-rank 0", "--data-parallel-rank 1"], 2),
    ],
)
def test_data_parallel_commands_give_the_nodes_that_have_ranks(imported, shared, commands, nodes):
    config = parse_config(imported("\n".join(f"vllm serve m -ep {MEETING} {shared} {flags}" for flags in commands)))
    assert (config.parallel.nodes, config.listen.port, config.engine_args) == (nodes, 81, ["-ep"])
    assert len(config.placement) in (0, nodes)


def test_a_node_that_runs_no_rank_is_not_placed(imported):
    config = imported(f"""\
        vllm serve m -dp 2 -dpl 0 {MEETING}
        VLLM_HOST_IP=198.51.100.2 vllm serve m -dp 2 -dpl 1 {MEETING} --headless
        VLLM_HOST_IP=198.51.100.3 vllm serve m -dp 2 -dpl 1 {MEETING} --headless -dpr 1""")
    assert config["placement"] == [{"address": "198.51.100.2"}, {"address": "198.51.100.3"}]


def test_data_parallel_groups_that_meet_on_loopback_are_one_node(imported):
    config = imported("for n in 0 1; do CUDA_VISIBLE_DEVICES=$((n + 4)) vllm serve m -dp 2 -dpn $n --port 8$n & done")
    assert (config["parallel"], config["env"]) == ({"dp": 2}, {"CUDA_VISIBLE_DEVICES": "4,5"})
    assert config["listen"] == "0.0.0.0:80" and "behind the one endpoint" in imported.notes


@pytest.mark.parametrize("flags", ["-tp 8 -pp 2", "-dp 4 --data-parallel-backend=ray", "-dp 3 -dpl 2"])
def test_a_doubt_about_the_number_of_nodes_is_a_note(imported, flags):
    assert "nodes" not in imported(f"vllm serve m {flags}")["parallel"]
    assert "set parallel.nodes" in imported.notes


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("vllm serve m", "--scheduler-cls lab.Scheduler"),
        ("vllm serve m -dp 2 --block-size 16", "--num-gpu-blocks-override 900"),
    ],
)
def test_the_note_on_a_sizing_flag_says_how_to_get_it_back(imported, command, flag):
    document = imported(f"{command} {flag}")
    assert flag.split()[0] not in document.get("engine_args", [])
    mode, typed = re.search("set `memory.mode: (.*)` and put `(.*)` in `engine_args`", imported.notes).groups()
    config = parse_config(document | {"memory": {"mode": mode}, "engine_args": shlex.split(typed)})
    assert typed == flag
    assert not list(ENGINES[config.engine].clashes(config.engine_args, config.layout, "kv" in config.levers))
