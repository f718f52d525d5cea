import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.serve import run_tidegate
from tidegate.controller.cli.importing import as_yaml
from tidegate.controller.config.documents import parse_document
from tidegate.controller.config.loading import bind, load_config, load_recipe, parse_config
from tidegate.controller.config.source import Source
from tidegate.controller.errors import Refusal

SCRIPT = "#!/bin/bash\n# Two GPUs\nexport A=no\nvllm serve ./model \\\n  -tp 2 \\\n  --gpu-memory-utilization 0.9\n"


def test_import_prints_a_config_that_check_takes_as_it_takes_the_recipe(model_folder, tmp_path):
    (script := tmp_path / "run").write_text(SCRIPT)
    printed = run_tidegate("import", "-", input=SCRIPT)
    as_json = json.loads(run_tidegate("import", script, "--json").stdout)
    assert yaml.safe_load(printed.stdout) == as_json["config"]
    assert printed.stderr.splitlines() == [f"Note: {note}" for note in as_json["notes"]]

    (config := tmp_path / "chat.yaml").write_text(printed.stdout)
    of_config, of_script = (json.loads(run_tidegate("check", path, "--json").stdout) for path in (config, script))
    assert of_config["ok"] and of_script == of_config | {"notes": as_json["notes"] + of_config["notes"]}


@pytest.mark.parametrize("command", ["import", "check"])
def test_a_recipe_that_cannot_be_read_exits_2_and_names_the_line(tmp_path, command):
    (script := tmp_path / "run.sh").write_text(SCRIPT.replace("-tp 2", "-tp $(nproc)"))
    done = run_tidegate(command, script)
    assert (done.returncode, done.stdout) == (2, "") and done.stderr.startswith(f"error: {script}: line 5: -tp depends")


@pytest.mark.parametrize("text", [SCRIPT, "services:\n  a:\n    image: vllm\n    command: >\n      --model m\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_that_windows_has_saved_means_the_same(tmp_path, text, encoding):
    (plain := tmp_path / "plain").write_text(text)
    (saved := tmp_path / "saved").write_text(text, encoding, newline="\r\n")
    assert load_config(Source(str(saved))) == load_config(Source(str(plain)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: m\nport: 81", "port: unknown key"),
        ("model: m\nengine: vllm\nmax-model-len: 8k", "max-model-len: unknown key"),
        ("model: m\ncontainer: lab/vllm", "container: it must be a mapping"),
        ("model: m\ncontainer: {image: i}\ncommand: vllm serve m", "command: unknown key"),
    ],
)
def test_a_config_with_a_mistake_is_not_taken_for_a_recipe(tmp_path, text, message):
    (config := tmp_path / "chat.yaml").write_text(text)
    with pytest.raises(Refusal, match=message):
        load_config(Source(str(config)))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.text(st.sampled_from("a1.-=:#~ \n\t'\"\\{[,$é\x85\u2028"), max_size=8))
@example("-x y")
@example("null")
@example("$${a}${")
@example("0o17")
def test_any_value_reads_back_from_the_printed_config(value):
    script = f"A={shlex.quote(value)} vllm serve m --x {shlex.quote('--y=' + value)} --z {shlex.quote(value)}"
    document, _ = load_recipe(script, Path("recipe"), Source("recipe"))
    config = parse_config(bind(parse_document(as_yaml(document), "printed"), {}))
    assert (config.env, config.engine_args) == ({"A": value}, ["--x", f"--y={value}", "--z", value])


def test_the_command_line_loads_no_recipe_reader_until_it_is_asked():
    code = "import sys, tidegate.controller.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tidegate.controller.cli.importing" in loaded and "tidegate.controller.config.recipes" not in loaded
