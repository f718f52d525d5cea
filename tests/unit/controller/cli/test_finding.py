"""Which controller a command calls."""

import pytest

from tests.support.serve import run_tidegate
from tidegate.controller.cli import finding
from tidegate.controller.cli.finding import admin_address
from tidegate.controller.errors import Refusal

USUAL, SECOND = "127.0.0.1:50051", "127.0.0.1:50052"


@pytest.fixture
def two(machine, monkeypatch):
    monkeypatch.setattr(finding, "busy_ports", lambda: machine.busy_ports)
    machine.start("chat")
    machine.start("code")
    return machine


def test_with_none_known_it_is_the_usual_address():
    assert admin_address(None, None) == USUAL and admin_address("192.0.2.1:1", None) == "192.0.2.1:1"


@pytest.mark.parametrize("command", ["stop", "set chunk_tokens=256", "logs"])
def test_a_command_lists_several_and_says_how_to_choose(two, command):
    done = run_tidegate(*command.split())
    assert done.returncode == 2 and done.stderr.splitlines()[2:] == [
        "  --name chat  (serves on 127.0.0.1:8000, admin API on 127.0.0.1:50051)",
        "  --name code  (serves on 127.0.0.1:8001, admin API on 127.0.0.1:50052)",
    ]


def test_a_name_chooses_also_one_that_has_ended(two):
    two.end("chat")
    assert [admin_address(None, name) for name in ("chat", "code")] == [USUAL, SECOND]
    with pytest.raises(Refusal, match=r"(?s)no deployment named cod runs.*--name code"):
        admin_address(None, "cod")
    with pytest.raises(Refusal, match="give only one"):
        admin_address(USUAL, "code")


def test_the_only_one_is_found_and_then_the_last_for_its_post_mortem(two):
    two.end("chat")
    assert admin_address(None, None) == SECOND
    two.end("code")
    assert admin_address(None, None) == SECOND
    two.busy_ports.append(50051)
    assert admin_address(None, None) == USUAL


def test_a_config_goes_to_the_deployment_of_its_name_and_never_to_the_one_that_is_left(two):
    assert admin_address(None, None, "code") == SECOND
    two.end("chat")
    assert admin_address(None, None, "chat") == USUAL and admin_address(None, None, "another-model") == SECOND


def test_one_with_an_admin_address_of_its_own_is_named_but_never_guessed(two, capsys):
    two.start("own", admin={"listen": "0.0.0.0:7001"})
    two.end("code")
    assert admin_address(None, None) == USUAL and admin_address(None, "own") == "127.0.0.1:7001"
    two.end("chat")
    assert admin_address(None, None) == SECOND and "--name own" in capsys.readouterr().err


def test_a_name_does_not_lead_to_another_that_has_its_port(two):
    two.start("failed", admin={"listen": 50052})
    two.end("failed")
    with pytest.raises(Refusal, match="no deployment named failed"):
        admin_address(None, "failed")
