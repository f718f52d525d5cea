"""The admin API's guards, on a real server with no engine behind it; secrets; and user text."""

import contextlib
import re
import subprocess
from pathlib import Path

import grpc
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.samples import board, launch_spec
from tests.support.serve import run_tidegate
from tests.support.simulation import Simulation
from tests.support.users import tidegate_as_another_user
from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.admin import admin_pb2_grpc
from tidegate.controller.admin.metrics import make_registry
from tidegate.controller.admin.server import admin_server
from tidegate.controller.config.resolved import examine
from tidegate.controller.config.source import Source
from tidegate.controller.errors import Refusal
from tidegate.controller.state.commands import Commands
from tidegate.controller.state.profiles import Profiles
from tidegate.controller.state.snapshot import Site
from tidegate.controller.tuning.pins import Pins
from tidegate.controller.tuning.service import TuningService
from tidegate.controller.tuning.settings import TuningSettings
from tidegate.workers.engines import ENGINES
from tidegate.workers.node.network import free_port

TOKEN = "sixteen-letters-or-more"


@pytest.fixture
def configure(model_folder, tmp_path, monkeypatch):
    monkeypatch.delenv("TIDEGATE_ADMIN_TOKEN", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "token").write_text(f"{TOKEN}\r\n")
    (tmp_path / "short").write_text("hunter2")

    def examined(admin=None, **more):
        (tmp_path / "chat.yaml").write_text(yaml.safe_dump({"model": "./model", "admin": admin, **more}))
        return examine(Source("chat.yaml"))

    return examined


@contextlib.contextmanager
def serving(configure, **admin):
    resolved = configure({"listen": (address := f"127.0.0.1:{free_port()}"), **admin}).require_sound()
    commands, posted = Commands(), board()
    tuning = TuningService(TuningSettings(0, 0), posted, Pins(), Profiles())
    with admin_server(resolved.config.admin.listen, resolved.credentials, posted, commands, tuning):
        yield address
    assert not commands.stop.is_set()


@pytest.mark.parametrize(
    ("admin", "message"),
    [
        ({"listen": "0.0.0.0:1"}, "is not on loopback, so it needs a token"),
        ({"listen": "[::]:1"}, "is not on loopback, so it needs a token"),
        ({"token_file": "short"}, "at least 16 characters"),
        ({"token_file": "nowhere"}, "No such file"),
        ({"token_file": "chat.yaml"}, "one word"),
        ({"tls": {"cert_file": "token", "key_file": "token"}}, "not a PEM certificate"),
    ],
)
def test_an_unsafe_or_broken_guard_is_refused_without_showing_it(configure, admin, message):
    (problem,) = configure(admin).problems
    assert message in problem and "hunter2" not in problem and TOKEN not in problem


def test_everything_is_on_loopback_by_default_and_the_token_may_come_from_the_environment(configure, monkeypatch):
    config = configure().config
    assert {config.listen.host, config.admin.listen.host, config.metrics.listen.host} == {"127.0.0.1"}
    monkeypatch.setenv("TIDEGATE_ADMIN_TOKEN", TOKEN)
    assert configure({"listen": "0.0.0.0:1"}).require_sound().credentials.token == TOKEN


def test_with_a_token_only_the_health_check_answers_without_it(configure):
    with serving(configure, token_file="token") as address, grpc.insecure_channel(address) as channel:
        for headers in ([], [("authorization", "Bearer wrong")], [("authorization", TOKEN)]):
            with pytest.raises(grpc.RpcError) as refused:
                admin_pb2_grpc.AdminStub(channel).Stop(pb.StopRequest(), metadata=headers, timeout=10)
            assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 2
        assert "pass --token-file" in run_tidegate("status", "--admin", address).stderr
        assert "is starting" in run_tidegate("status", "--admin", address, "--token-file", "token").stdout


def test_tls(configure):
    for name in ("ours", "other"):
        make = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout {name}.key -out {name}.pem"
        subprocess.run(["openssl", *make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    with serving(configure, token_file="token", tls={"cert_file": "ours.pem", "key_file": "ours.key"}) as address:
        status = ("status", "--admin", address, "--token-file", "token")
        assert "is starting" in run_tidegate(*status, "--tls-ca", "ours.pem").stdout
        assert "is --tls-ca right" in run_tidegate(*status, "--tls-ca", "other.pem").stderr
        assert "if it uses TLS, pass --tls-ca" in run_tidegate(*status).stderr


def test_an_oversized_request_or_adapter_is_refused_with_the_limit(configure, tmp_path):
    with serving(configure) as address, grpc.insecure_channel(address) as channel:
        with pytest.raises(grpc.RpcError) as refused:
            admin_pb2_grpc.AdminStub(channel).SetKnobs(pb.SetKnobsRequest(unpin=["x" * 5_000_000]), timeout=10)
        assert refused.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "4194304" in refused.value.details()
    (tmp_path / "big.py").write_text("install = 1\n" * 100_000)
    assert "limit of 1 MiB" in configure(adapters=[{"file": "big.py", "module": "m"}]).problems[0]


def test_a_variable_typed_as_in_a_shell_is_refused_without_its_value(configure):
    with pytest.raises(Refusal, match=r"env\.HF_TOKEN: write it as HF_TOKEN: VALUE") as refused:
        configure(env={"HF_TOKEN=hf_abcdef": None})
    assert "hf_abcdef" not in str(refused.value) and len(refused.value.problems) == 1


def test_with_no_token_another_user_sees_the_status_and_can_do_nothing_else(configure):
    stranger = tidegate_as_another_user()
    with serving(configure) as address:
        assert "is starting" in run_tidegate("status", "--admin", address, command=stranger).stdout
        for command in ("stop", "restart", "logs", "events", "set floor_bytes=auto"):
            done = run_tidegate(*command.split(), "--admin", address, command=stranger)
            assert done.returncode == 2 and "only the user who runs the controller may call" in done.stderr


def test_with_no_token_every_call_but_the_status_and_the_budget_is_guarded(configure, monkeypatch):
    def allowed():
        for method in pb.DESCRIPTOR.services_by_name["Admin"].methods:
            try:
                channel.unary_unary(f"/tidegate.admin.v1.Admin/{method.name}")(b"", timeout=10)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                    continue
            yield method.name

    with serving(configure) as address, grpc.insecure_channel(address) as channel:
        with pytest.raises(grpc.RpcError) as refused:
            admin_pb2_grpc.AdminStub(channel).Apply(pb.ApplyRequest(config="model: m"), timeout=10)
        assert refused.value.code() == grpc.StatusCode.FAILED_PRECONDITION
        read = Path.read_text  # the connection as another user's
        monkeypatch.setattr(
            Path, "read_text", lambda path: re.sub(r"(?m)^(\s*(?:\S+\s+){7})\d+", r"\g<1>4242", read(path))
        )
        assert list(allowed()) == ["GetStatus", "GetBudget"]
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 2


def test_a_pin_can_be_lifted_while_no_engine_serves(configure):
    with serving(configure) as address:
        assert "Unpinned for the next launch" in run_tidegate("set", "floor_bytes=auto", "--admin", address).stdout
        assert "only while it serves" in run_tidegate("set", "floor_bytes=1GiB", "--admin", address).stderr


def test_user_text_stays_text_in_labels_and_on_command_lines():
    nasty = 'a"} 1\n$(reboot); \\'
    (posted := Simulation().board).post(site=Site((nasty,), ""))
    families = text_string_to_metric_families(generate_latest(make_registry(posted)).decode())
    assert {sample.labels.get("node", nasty) for family in families for sample in family.samples} == {nasty}
    for engine in ENGINES.values():
        words = engine.arguments(launch_spec(served_name=f"--{nasty}", engine_args=("--chat-template", nasty)))
        assert f"--served-model-name=--{nasty}" in words and words[-1] == nasty
