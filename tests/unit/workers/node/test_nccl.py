"""NCCL's settings against a made-up sysfs."""

import pytest

from tests.support.sysfs import add_rdma_port
from tidegate.workers.node import nccl
from tidegate.workers.node.interfaces import GID_INDEX, HCA, rdma_ports


@pytest.fixture
def ports(tmp_path):
    add_rdma_port(tmp_path, "mlx5_0", "eth0", gids=["fe80::1", "::ffff:192.0.2.1"])
    add_rdma_port(tmp_path, "mlx5_10", "eth1", gids=["fe80::2"])
    add_rdma_port(tmp_path, "mlx5_2", "eth2", state="1: DOWN")
    return rdma_ports(tmp_path)


@pytest.mark.parametrize(
    "stated",
    [
        {},
        *({HCA: value} for value in ("", "mlx5", "mlx5_1", "=mlx5_0:1,", "^absent", "^=mlx5", "^mlx5", "mlx5_0:1:0:1")),
        *({GID_INDEX: value} for value in ("0", "-1", "0x0")),
        {HCA: "^=mlx5_10", GID_INDEX: "1"},
        {HCA: "absent", GID_INDEX: "", "NCCL_IB_DISABLE": "1"},
        {HCA: "absent", "NCCL_NET": "Socket"},
    ],
    ids=str,
)
def test_what_nccl_would_run_passes(stated, ports):
    assert nccl.judge(stated, ports) == nccl.Verdict()


@pytest.mark.parametrize("value", ["rocep1s0f1", "=mlx5_1", "mlx5_0:2", "mlx5_2", "'mlx5_0'"])
def test_devices_that_the_host_lacks_are_refused_with_those_that_it_has(value, ports):
    (problem,) = nccl.judge({HCA: value}, ports).problems
    assert problem.startswith(f"NCCL_IB_HCA is {value}, ") and "are mlx5_0:1, mlx5_10:1" in problem


@pytest.mark.parametrize(("value", "shown"), [("99", "99"), ("2", "2"), ("3", "3"), ("", "empty"), ("auto", "auto")])
def test_a_gid_that_the_host_lacks_is_refused_with_those_that_it_has(value, shown, ports):
    (problem,) = nccl.judge({GID_INDEX: value}, ports).problems
    assert problem.startswith(f"NCCL_IB_GID_INDEX is {shown}, ")
    assert "mlx5_0:1 has 0 (RoCE v2 fe80::1), 1 (RoCE v2 192.0.2.1);" in problem


def test_a_port_that_nccl_may_do_without_is_only_noted(ports):
    for stated, words in (({HCA: "mlx5_0,absent"}, "passes over absent"), ({GID_INDEX: "1"}, "mlx5_10:1 has 0")):
        verdict = nccl.judge(stated, ports)
        assert not verdict.problems and words in verdict.notes[0]
    assert nccl.judge({HCA: "=mlx5_0,mlx5_10", GID_INDEX: "1"}, ports).problems


def test_infiniband_needs_no_gid(tmp_path):
    add_rdma_port(tmp_path, "mlx5_0", "ib0", link_layer="InfiniBand")
    assert nccl.judge({GID_INDEX: "3"}, rdma_ports(tmp_path)) == nccl.Verdict()


def test_the_environment_wins_over_the_users_file_and_that_over_the_systems(tmp_path):
    (tmp_path / "user").write_text("#NCCL_C=no\nNCCL_A=user\nNCCL_B=user\n")
    (tmp_path / "system").write_text("NCCL_B=system\nNCCL_C==system\n")
    merged = nccl.settings({"NCCL_CONF_FILE": str(tmp_path / "user"), "NCCL_A": "env"}, str(tmp_path / "system"))
    assert [merged[f"NCCL_{name}"] for name in "ABC"] == ["env", "user", "=system"]
