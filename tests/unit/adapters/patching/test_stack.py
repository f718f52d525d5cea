"""The stack in a real child interpreter, around a small stand-in for an engine's module."""

import ast
import os
import subprocess
import sys
import textwrap

import pytest

from tidegate.adapters.patching.hooks import AdapterError, Target
from tidegate.adapters.protocol.messages import AppliedAdapter, Hello
from tidegate.adapters.protocol.settings import Settings
from tidegate.controller.boot.adapter_check import require_alike, stack_digest
from tidegate.controller.errors import Refusal
from tidegate.workers.runtimes.staging import stage
from tidegate.workers.spec import AdapterSource

ENGINE = "def step(batch):\n    return [batch]\n"
WRAPPER = b"def install(module):\n    step = module.step\n    module.step = lambda *a: [*step(*a), 'user']\n"
RANK = """
    import sys
    from tidegate.adapters.patching.hooks import Need, Target
    from tidegate.adapters.protocol.settings import Settings
    from tidegate.adapters.patching.stack import Stack

    stack = Stack(Settings.from_env())
    stack.watch({})
    target = Target("toy", "step", ("batch",))
    hooks = {target: lambda step, batch: [*step(batch), "builtin"]}
    try:
        names = [adapter.name for adapter in stack.complete([Need("boot", (target,))])[0]]
        stack.apply(hooks)
    except Exception as error:
        sys.exit(stack.failure(3, error).cause)
    import toy
    print([names, toy.step(0)])
"""


@pytest.fixture
def run(tmp_path):
    def in_child(code, source=WRAPPER, module="toy", engine=ENGINE, automatic=False):
        site, operator_folder = tmp_path / "site", tmp_path / "own"
        operator_folder.mkdir()
        (operator_folder / "toy.py").write_text(engine)
        (operator_folder / "sitecustomize.py").write_text("import os; os.environ['OWN_PATCH'] = 'ran'")
        adapters = stage(site, [AdapterSource("mine.py", module, source)])
        if not automatic:
            (site / "sitecustomize.py").unlink()
        env = Settings("sglang", "cuda", "unused", adapters, None, 1).as_env()
        env |= {"PYTHONPATH": f"{site}{os.pathsep}{operator_folder}", "TIDEGATE_LAUNCHER_PID": "1"}
        python = os.path.realpath(sys.executable)  # outside the virtual environment, so it has no Tidegate
        return subprocess.run([python, "-c", textwrap.dedent(code)], env=env, capture_output=True, text=True)

    return in_child


def test_an_adapter_runs_before_names_are_copied_from_its_module_and_own_sitecustomize_still_runs(run):
    done = run("import os; from toy import step; print(step(0), os.environ['OWN_PATCH'])", automatic=True)
    assert (done.stdout, done.stderr) == ("[0, 'user'] ran\n", "")


def test_built_in_hooks_go_on_top_of_the_users_and_both_are_reported(run):
    assert ast.literal_eval(run(RANK).stdout) == [["mine.py", "boot"], [0, "user", "builtin"]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"source": b"def install(module): 1 / 0"}, "adapter mine.py failed on toy: ZeroDivisionError"),
        ({"source": b"raise SystemExit('no')"}, "adapter mine.py failed on toy: SystemExit: no"),
        ({"source": b"installed = 1"}, "has no attribute 'install'"),
        ({"module": "toy_typo"}, "adapter mine.py: cannot import toy_typo"),
        ({"source": b"def install(module): del module.step"}, "toy.step is missing"),
        (
            {"module": "colorsys", "source": b"install = id", "engine": "def step(a, batch): ..."},
            "toy.step has changed",
        ),
    ],
)
def test_a_misfit_names_the_symbol_and_the_engine(run, change, cause):
    last_line = run(RANK, **change).stderr.splitlines()[-1]
    assert cause in last_line and "(sglang " in last_line


def test_a_signature_may_grow_at_its_end_or_be_hidden_by_a_wrapper():
    target = Target("m", "f", ("self", "batch"))
    for parameters in (["self", "batch", "extra"], ["*"], ["self", "*"]):
        target.check_parameters(parameters)
    for parameters in (["self"], ["self", "other", "*"], []):
        with pytest.raises(AdapterError, match="has changed"):
            target.check_parameters(parameters)


def test_ranks_that_differ_are_named_with_the_symbol_and_the_versions():
    kv, mine = AppliedAdapter("kv", "engine.size", "aa"), AppliedAdapter("mine.py", "engine.runner", "bb")
    first, same = Hello(0, 10, "1.0.1", (kv, mine)), Hello(1, 11, "1.0.1", (mine, kv))
    require_alike({0: first, 1: same}, "sglang")
    assert stack_digest(first) == stack_digest(same)
    with pytest.raises(Refusal, match=r"rank 2 \(sglang 1.0.1\) lacks adapter mine.py \(bb\) on engine.runner"):
        require_alike({0: first, 1: same, 2: Hello(2, 12, "1.0.1", (kv,))}, "sglang")
    with pytest.raises(Refusal, match=r"rank 1 \(sglang 0.5.23\) runs another engine version than rank 0"):
        require_alike({0: first, 1: Hello(1, 11, "0.5.23", (kv, mine))}, "sglang")
