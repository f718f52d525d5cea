"""Which keys a launch gives its engine, and how they get there."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.samples import launch_spec
from tidegate.adapters.access import keys
from tidegate.workers.engines import ENGINES
from tidegate.workers.runtimes import staging
from tidegate.workers.runtimes.rank_server import RankServer
from tidegate.workers.runtimes.secrecy import Secrets

each_engine = pytest.mark.parametrize("engine", ENGINES.values(), ids=list(ENGINES))


def env_of(engine, spec):
    return engine.default_env(spec, Path("/scratch")) | spec.env


@each_engine
def test_an_engine_is_open_unless_someone_asks_for_a_key(engine):
    assert engine.api_keys((), env_of(engine, launch_spec())) == ()


@each_engine
@pytest.mark.parametrize("env", [{}, {"VLLM_API_KEY": ""}])
def test_a_gateway_with_named_keys_gets_an_engine_with_a_new_secret_key(engine, env):
    spec = launch_spec(needs_key=True, env=env)
    first, second = env_of(engine, spec), env_of(engine, spec)
    (key,) = engine.api_keys((), first)
    assert len(key) >= 32 and engine.api_keys((), second) != (key,)
    assert key not in Secrets.among(first).scrub(f"api_key='{key}'") and key not in str(engine.arguments(spec))


@each_engine
@pytest.mark.parametrize(
    "flag", [("--api-key", "sk-ours"), ("--api_key=sk-ours",), ("--api-key", "sk-old", "--api-k", "sk-ours")]
)
def test_the_operators_key_comes_first_and_is_on_no_command_line(engine, flag):
    spec = launch_spec(needs_key=True, engine_args=("--seed", "-1", *flag, "--dtype", "half"))
    assert engine.api_keys(spec.engine_args, env_of(engine, spec)) == ("sk-ours",)
    assert engine.arguments(spec)[-4:] == ["--seed", "-1", "--dtype", "half"]
    assert "sk-" not in str(engine.arguments(spec))


def test_vllm_takes_several_keys_from_its_flag_and_else_one_from_its_variable():
    vllm, env = ENGINES["vllm"], {"VLLM_API_KEY": "sk-env", keys.GENERATED_VARIABLE: "generated"}
    assert vllm.api_keys(("--api-key", "sk-a", "sk-b", "--seed", "1"), env) == ("sk-a", "sk-b")
    assert vllm.api_keys((), env) == ("sk-env",)
    assert ENGINES["sglang"].api_keys((), env) == ("generated",)


def test_sglang_has_an_admin_key_only_if_the_operator_sets_one():
    sglang = ENGINES["sglang"]
    assert sglang.admin_keys(env_of(sglang, launch_spec(needs_key=True))) == ()
    assert sglang.admin_keys({"SGLANG_ADMIN_API_KEY": "admin"}) == ("admin",)


def run_launcher(tmp_path, spec):
    """Starts an interpreter with the adapters, beside an empty package that has the engine's name."""
    (package := tmp_path / spec.engine).mkdir()
    (package / "__init__.py").touch()
    with staging.Scratch() as scratch:
        server = RankServer(scratch.run / staging.LINK, spec.ranks)
        env = env_of(ENGINES[spec.engine], spec) | staging.stage_for(spec, scratch).as_env()
        env["PYTHONPATH"] = os.pathsep.join([str(scratch.site), str(tmp_path)])
        command = [sys.executable, "-P", "-c", "import sys; print(*sys.argv[1:])"]
        try:
            return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
        finally:
            server.close()


@pytest.mark.parametrize(
    ("engine", "stated", "added"),
    [("sglang", ("--api-key", "sk-a"), "--api-key=sk-a"), ("vllm", ("--api-key", "a", "b"), "--api-key a b")],
)
def test_the_launcher_reads_the_keys_as_if_they_were_on_its_command_line(tmp_path, engine, stated, added):
    assert run_launcher(tmp_path, launch_spec(engine=engine, engine_args=stated)).stdout.strip() == added


@pytest.mark.parametrize(
    ("engine", "variable", "needs_key", "starts"),
    [
        ("sglang", "SGLANG_RUST_SERVER", False, False),
        ("vllm", "VLLM_USE_RUST_FRONTEND", True, False),
        ("vllm", "VLLM_USE_RUST_FRONTEND", False, True),
    ],
)
def test_a_rust_front_end_starts_only_where_tidegate_needs_nothing_of_the_server(
    tmp_path, engine, variable, needs_key, starts
):
    done = run_launcher(tmp_path, launch_spec(engine=engine, env={variable: "1"}, needs_key=needs_key))
    assert (done.returncode == 0) == starts
    assert (f"{variable} clashes" in done.stderr) != starts
