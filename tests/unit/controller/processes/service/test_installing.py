"""`service install` beside a deployment that runs, which starts nothing, and `service remove`. systemd is emulated."""

import dataclasses
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support import systemd
from tests.support.scripts import ROOT
from tests.support.serve import eventually, run_tidegate
from tidegate.controller.config.loading import bind
from tidegate.controller.config.resolved import examine_document
from tidegate.controller.errors import TidegateError
from tidegate.controller.processes.service import record
from tidegate.controller.processes.service.record import Service
from tidegate.controller.state.leases import service_file

SECRET = "a %h $HOME 'b\" \\\nsecond line"
KEYS = {"env": {"TEAM": "${TEAM_KEY}"}}
LLAMA = {"num_attention_heads": 8, "intermediate_size": 128}


@pytest.fixture
def home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("PATH", f"{systemd.stand_ins(tmp_path / 'bin')}:{os.environ['PATH']}")
    monkeypatch.setenv("TEAM_KEY", SECRET)
    (home / "emulated-systemd").mkdir()
    return home


def install(machine, name, **keys):
    (file := machine.folder / f"{name}.yaml").write_text(yaml.safe_dump(machine.document(name, **keys)))
    return run_tidegate("service", "install", file)


def files_of(home):
    return [*home.glob(".config/systemd"), *service_file("").parent.parent.glob(".services")]


def test_it_keeps_the_running_config_and_variables_in_private_and_remove_leaves_nothing(machine, home):
    machine.start("chat", {"VLLM_API_KEY": "inherited", "BANK_PASSWORD": "unrelated"}, env={"TEAM": SECRET})
    for _ in range(2):
        done = install(machine, "chat", **KEYS)
        assert done.returncode == 0 and "runs on undisturbed" in done.stdout, done.stderr
    (unit,) = systemd.units_in(home)
    service = Service.read(service_file("chat"))
    assert service.document["env"] == {"TEAM": SECRET} and service.env["VLLM_API_KEY"] == "inherited"
    assert service_file("chat").stat().st_mode & 0o777 == 0o600 and "unrelated" not in service_file("chat").read_text()
    assert systemd.verify(unit) == "" and "inherited" not in unit.read_text() and "second" not in unit.read_text()

    subprocess.run(["systemctl", "boot"], check=True)
    eventually(lambda: "chat is running already.\ntidegate-chat.service has ended with 0" in systemd.journal(home))
    assert "runs on" in run_tidegate("service", "remove").stdout
    assert files_of(home) == [] and not systemd.lingers(home)
    assert "no service is installed" in run_tidegate("service", "remove").stderr


def test_another_config_than_the_one_that_runs_is_refused(machine, home):
    machine.start("chat")
    done = install(machine, "chat", max_context_tokens=4096)
    assert done.returncode == 2 and "max_context_tokens: auto -> 4096" in done.stderr and "apply" in done.stderr
    assert files_of(home) == [] and not systemd.lingers(home)


def test_it_refuses_where_lingering_is_denied_and_leaves_on_what_was_on(machine, home):
    machine.start("chat")
    (home / "emulated-systemd/denies").touch()
    done = install(machine, "chat")
    assert done.returncode == 2 and "Access denied" in done.stderr and "sudo loginctl enable-linger" in done.stderr
    assert files_of(home) == []
    (home / "emulated-systemd/lingers").touch()
    assert install(machine, "chat").returncode == run_tidegate("service", "remove").returncode == 0
    assert files_of(home) == [] and systemd.lingers(home)


def test_of_two_services_remove_takes_only_the_one_that_is_named_even_if_its_file_is_damaged(machine, home):
    for name in ("chat", "code"):
        machine.start(name)
        assert install(machine, name).returncode == 0
    assert "choose with --name: chat, code" in run_tidegate("service", "remove").stderr
    service_file("chat").write_text("{")
    assert run_tidegate("service", "remove", "--name", "chat").returncode == 0
    assert [unit.name for unit in systemd.units_in(home)] == ["tidegate-code.service"] and systemd.lingers(home)


def test_an_apply_reaches_only_its_own_service_with_its_adapters(machine, home):
    machine.start("chat")
    install(machine, "chat")
    document = machine.document("chat", adapters=[{"file": "sent.py", "module": "sglang"}])
    applied = examine_document(document, machine.folder, {"sent.py": b"def install(module): pass"})
    record.keep_config(dataclasses.replace(applied, document=document | {"state_dir": "other"}), machine.folder)
    assert Service.read(service_file("chat")).adapters == {}
    record.keep_config(applied, machine.folder)
    service = Service.read(service_file("chat"))
    assert examine_document(service.document, Path(service.folder), service.adapter_sources) == applied
    service_file("chat").write_text("{")
    with pytest.raises(TidegateError, match="cannot read the service's file"):
        record.keep_config(applied, machine.folder)


def test_models_come_back_as_they_were_last_applied_even_if_the_folder_of_one_is_gone(tmp_path, home):
    def entry(name, **keys):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(LLAMA))
        return {"model": name, **keys}

    installed = examine_document({"models": [entry("first")]}, tmp_path)
    service_file("models").parent.mkdir(parents=True)
    Service("models", str(installed.state_folder / "serve.log")).with_config(installed).save()
    adapters = [{"file": "sent.py", "module": "sglang"}]
    second = entry("second", start="on_demand", idle_stop_s=5, aliases=["other"], adapters=adapters, **KEYS)
    document = bind({"engine_args": "--api-key ${KEY}", "models": [entry("first"), second]}, os.environ | {"KEY": "k"})
    applied = examine_document(document, tmp_path, {"sent.py": b"def install(module): pass"}).require_sound()
    record.keep_config(applied, tmp_path)
    shutil.rmtree(tmp_path / "second")
    restored = Service.read(service_file("models")).examine(tmp_path)
    assert restored == applied and restored.entries[1].config.env == {"TEAM": SECRET}


def test_a_service_of_version_1_finds_its_files_in_a_run_folder_of_another_name():
    service = Service.read(ROOT / "tests/unit/stored/service-v1.json")
    assert service.document_in(Path("/tmp/new"))["gateway"] == {"api_keys_file": "/tmp/new/files/a/keys.yaml"}
    assert service.adapter_sources == {"mine.py": b"pass"} and service.orders.ray_port == 40000
