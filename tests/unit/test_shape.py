"""The packages, and the order in which they may import each other."""

import ast
import functools
import subprocess
import sys

import pytest

from tests.support.scripts import ROOT

# From the top down. A module imports from its own package and from those after it.
ORDER = [
    "controller.cli",
    "controller.processes",
    "controller.admin",
    "controller.fleet",
    "controller.replica",
    "controller.boot",
    "controller.tuning",
    "controller.cluster",
    "controller.state",
    "controller.budget",
    "controller.config",
    "controller.storage",
    "controller.errors",
    "controller.version",
    "workers.agent",
    "workers.launch",
    "workers.inspection",
    "workers.gateway",
    "workers.engines",
    "workers.runtimes",
    "workers.node",
    "workers.spec",
    "adapters.bootstrap",
    "adapters.doctor",
    "adapters.decode_graphs",
    "adapters.sglang",
    "adapters.vllm",
    "adapters.rank",
    "adapters.scheduling",
    "adapters.activity",
    "adapters.weights",
    "adapters.keeping",
    "adapters.resizing",
    "adapters.disk",
    "adapters.resuming",
    "adapters.aborting",
    "adapters.nans",
    "adapters.access",
    "adapters.waiting",
    "adapters.spawning",
    "adapters.compiling",
    "adapters.graphs",
    "adapters.memory",
    "adapters.patching",
    "adapters.protocol",
    "adapters.domain",
]
TOP_FOLDERS = ("controller", "workers", "adapters")


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@functools.cache
def imports_of(folder):
    return {name for path in (ROOT / folder).rglob("*.py") for name in imports_in(path)}


@pytest.mark.parametrize("own", ORDER)
def test_imports_run_down_the_order(own):
    folder = ROOT / own.replace(".", "/")
    paths = list(folder.rglob("*.py")) or [folder.with_suffix(".py")]
    ours = (name.split(".")[1:3] for path in paths for name in imports_in(path) if name.startswith("tidegate."))
    assert {".".join(parts) for parts in ours if len(parts) == 2} <= set(ORDER[ORDER.index(own) :])


@pytest.mark.parametrize("top", TOP_FOLDERS)
def test_everything_has_a_place_in_the_order_and_few_modules_lie_loose(top):
    loose = list((ROOT / top).glob("*.py"))
    names = {path.stem for path in loose} | {path.parent.name for path in (ROOT / top).glob("*/__init__.py")}
    assert len(loose) <= 6 and {f"{top}.{name}" for name in names - {"__init__"}} <= set(ORDER)


def test_only_the_cluster_package_knows_ray():
    knowing = [
        path for path in (ROOT / "controller").rglob("*.py") if any(n.split(".")[0] == "ray" for n in imports_in(path))
    ]
    assert {path.parent.name for path in knowing} == {"cluster"}


def test_adapters_import_only_the_standard_library_torch_triton_and_the_engines():
    outside = {name for name in imports_of("adapters") if not name.startswith("tidegate.adapters")}
    engines = {"sglang", "deep_gemm", "vllm"}  # DeepGEMM holds SGLang's scoring kernel
    assert {name.split(".")[0] for name in outside} - sys.stdlib_module_names <= {"torch", "triton", *engines}


def test_workers_need_neither_the_controller_nor_ray():
    assert not [name for name in imports_of("workers") if name.startswith(("tidegate.controller", "ray"))]


def test_decisions_import_no_ray_torch_or_grpc():
    modules = "budget.probe_plan budget.warm_up config.layout cluster.node_checks cluster.placement cluster.causes "
    modules += "tuning.chunk_schedule tuning.control replica.supervisor replica.stalls boot.adapter_check"
    modules += " fleet.step fleet.roster"
    code = f"import sys, {', '.join(f'tidegate.controller.{name}' for name in modules.split())}; print(*sys.modules)"
    assert not {"ray", "torch", "grpc"} & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_an_agent_imports_no_large_library():
    agents = "tidegate.controller.processes.agent, tidegate.controller.processes.hosts.agent"
    modules = subprocess.check_output([sys.executable, "-c", f"import sys, {agents}; print(*sys.modules)"], text=True)
    assert not {"ray", "grpc", "pydantic", "aiohttp"} & set(modules.split())
