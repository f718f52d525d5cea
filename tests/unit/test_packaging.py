import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from google.protobuf import descriptor_pb2

from tests.support.samples import board
from tests.support.serve import run_tidegate
from tidegate.controller.admin import admin_pb2
from tidegate.controller.admin.metrics import make_registry
from tidegate.controller.config.loading import load_config
from tidegate.controller.config.source import Source
from tidegate.controller.tuning.knobs import PARSERS
from tidegate.workers.node.network import free_port

ROOT = Path(__file__).parents[2]


def test_every_package_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    markers = [path for top in ("adapters", "controller", "workers") for path in (ROOT / top).rglob("__init__.py")]
    assert set(listed) == {".".join(["tidegate", *path.parent.relative_to(ROOT).parts]) for path in markers}


def test_the_stubs_match_the_proto_file(tmp_path):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-Itidegate={ROOT}", f"-o{tmp_path}/set"]
    subprocess.run([*protoc, "tidegate/controller/admin/admin.proto"], check=True)
    (compiled,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in compiled.message_type:
        for field in (field for kind in (message, *message.nested_type) for field in kind.field):
            field.ClearField("json_name")
    assert compiled == descriptor_pb2.FileDescriptorProto.FromString(admin_pb2.DESCRIPTOR.serialized_pb)


def test_a_client_command_without_a_controller_says_so():
    done = run_tidegate("status", "--admin", free_port())
    assert done.returncode == 1 and "no controller answers at 127.0.0.1:" in done.stderr


def test_the_docs_list_every_metric_and_knob():
    def listed(page):
        return set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / page).read_text(), re.MULTILINE))

    registry = make_registry(board())
    served = {metric.name + "_total" * (metric.type == "counter") for metric in registry.collect()}
    assert listed("metrics.md") == served and set(PARSERS) <= listed("memory.md")


@pytest.mark.parametrize("path", sorted((ROOT / "deploy").glob("*.yaml")), ids=lambda path: path.name)
def test_the_example_configs_load(path):
    assert load_config(Source(str(path)))[0].name == "chat"


def test_the_kuberay_job_holds_a_config_that_loads(tmp_path):
    config_map, job, service = yaml.safe_load_all((ROOT / "deploy/kuberay/rayjob.yaml").read_text())
    (tmp_path / "chat.yaml").write_text(config_map["data"]["chat.yaml"])
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"ray>={job['spec']['rayClusterSpec']['rayVersion'].removesuffix('.0')}" in needs
    config, groups = (
        load_config(Source(str(tmp_path / "chat.yaml")))[0],
        job["spec"]["rayClusterSpec"]["workerGroupSpecs"],
    )
    assert config.parallel.nodes * config.replicas == sum(group["replicas"] for group in groups)
    pods, selector = [group["template"] for group in groups], service["spec"]["selector"].items()
    (selected,) = (pod for pod in pods if selector <= pod["metadata"]["labels"].items())
    assert selected["spec"]["hostname"] == config.placement[0].address
    assert [port["port"] for port in service["spec"]["ports"]] == [config.listen.port]
