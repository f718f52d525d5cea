import base64
import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from tidegate.controller.config.source import Source
from tidegate.controller.errors import Refusal
from tidegate.controller.processes.hosts import homes
from tidegate.controller.processes.hosts.inquiry import Inquiry
from tidegate.controller.processes.hosts.request import parse_hosts, read_request
from tidegate.controller.processes.hosts.ssh import Shell


def request(folder, hosts="a,b", **config):
    (folder / "chat.yaml").write_text(yaml.safe_dump({"model": "/only/on/the/hosts", **config}))
    return read_request(Source(str(folder / "chat.yaml")), hosts, print)


def test_hosts_are_what_ssh_takes():
    hosts = ["spark-1", "me@192.0.2.2", "first.last@corp@gate.example", "ssh://me@[2001:db8::1]:2222", "fe80::1%eth0"]
    assert parse_hosts(", ".join(hosts)) == hosts


@pytest.mark.parametrize("option", ["", "a,", "a,a", "-v", "a,-oPort=1", "me@-v", "a b", "a;b", "$(a)", "a\nb", "'a'"])
def test_what_is_not_a_host_is_refused(option):
    with pytest.raises(Refusal, match="--hosts: "):
        parse_hosts(option)


def test_a_commands_words_reach_the_host_as_they_are(tmp_path, monkeypatch):
    (tmp_path / "ssh").write_text(
        '#!/bin/sh\nwhile [ "$1" != -- ]; do shift; done\necho a banner\nexec /bin/sh -c "$3"\n'
    )
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    word = f"it's $HOME; `touch {shlex.quote(str(tmp_path / 'ran'))}`"
    session = Shell("a").start(["printf", "tidegate-says:%s\n", json.dumps(word)])
    assert session.answer() == word and session.close() and not (tmp_path / "ran").exists()


def test_a_recipe_that_names_no_node_count_is_spread_over_the_hosts(tmp_path):
    (tmp_path / "run.sh").write_text("vllm serve /only/on/the/hosts -tp 2 -pp 2")
    asked = read_request(Source(str(tmp_path / "run.sh")), "a,b", print)
    assert (asked.config.parallel.nodes, asked.config.layout.ranks_per_node, asked.problems) == (2, 2, [])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"parallel": {"tp": 4, "nodes": 4}}, "parallel.nodes is 4"),
        ({"parallel": {"tp": 2, "nodes": 1}}, "parallel.nodes is 1"),
        ({"parallel": {"tp": 2}, "placement": [{}] * 3}, "placement lists 3"),
        ({"parallel": {"tp": 3}}, "the layout's 3 ranks cannot be shared"),
        ({}, "the layout's 1 rank cannot be shared"),
    ],
)
def test_a_count_that_does_not_fit_is_refused(tmp_path, config, message):
    with pytest.raises(Refusal, match=f"--hosts names 2 hosts, and {message}"):
        request(tmp_path, **config)


def test_the_configs_own_problems_show_without_the_model(tmp_path):
    (problem,) = request(tmp_path, parallel={"tp": 2}, env={"SGLANG_HOST_IP": "192.0.2.1"}).problems
    assert "would give every node the same address" in problem


def test_adapters_and_the_token_travel_along_and_count_as_the_config(tmp_path):
    (tmp_path / "hook.py").write_text("def install(module): ...")
    (tmp_path / "token").write_text("0123456789abcdef")
    asked = request(tmp_path, "a", adapters=[{"file": "hook.py", "module": "m"}], admin={"token_file": "token"})
    (document, files), digest = asked.with_files("/run"), asked.digest()
    paths = (document["adapters"][0]["file"], document["admin"]["token_file"])
    sent = [base64.b64decode(files[path.removeprefix("/run/")]) for path in paths]
    assert sent == [b"def install(module): ...", b"0123456789abcdef"] and paths[0].endswith("/hook.py")
    (tmp_path / "hook.py").write_text("def install(module): pass")
    assert asked.digest() != digest


@pytest.mark.parametrize("source", ["~/models", f"{Path.home()}/models"])
def test_the_hosts_are_asked_for_a_mounted_model_in_the_home_folder(tmp_path, source):
    asked = request(tmp_path, "a", model="/m/x", container={"image": "i", "args": ["-v", f"{source}:/m"]})
    assert asked.questions(0).models[0].model_folder == f"{source}/x"


def test_this_machine_gets_no_more_of_the_terminals_variables_than_the_others(monkeypatch):
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    session = Shell("a", direct=True).start(["sh", "-c", 'echo "tidegate-says:[\\"$NCCL_IB_DISABLE\\", \\"$HOME\\"]"'])
    assert session.answer() == ["", str(Path.home())]
    session.close()


def test_hosts_that_took_different_pythons_are_asked_for_one_that_they_share(tmp_path):
    has = {"a": ["3.13", "3.12"], "b": ["3.12"]}

    def survey(hosts, version=None):
        return {host: {"platform": {"python": version if version in has[host] else has[host][0]}} for host in hosts}

    inquiry = Inquiry(request(tmp_path, parallel={"tp": 2}))
    inquiry._survey, inquiry._sessions = survey, dict.fromkeys(has, SimpleNamespace(close=lambda timeout_s: ""))
    assert inquiry._on_one_python(survey(has) | {"c": None}) == survey(has, "3.12") | {"c": None}


def test_a_containers_hub_folder_moves_with_the_home_and_its_own_paths_do_not(tmp_path):
    env = {"HF_HOME": "/home/me/hf", "HF_HUB_CACHE": "/home/me/in/hub", "PYTHONPATH": "/home/me/fork"}
    config = request(tmp_path, "a", container={"image": "i", "args": ["-v", "/data:/home/me/in"]}).config
    assert homes.host_env(config, env) == {"HF_HOME": "/home/me/hf"}
