import psutil

from tests.support.sysfs import add_rdma_port
from tidegate.workers.node.interfaces import Interface, RdmaPort, interfaces, rdma_ports


def test_it_finds_the_addresses_that_psutil_finds(tmp_path):
    (tmp_path / "net/lo").mkdir(parents=True)
    (tmp_path / "net/lo/speed").write_text("25000\n")
    listed = interfaces(tmp_path)
    known = {
        entry.address
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family.name == "AF_INET"
    }
    assert {interface.address for interface in listed} == known
    assert Interface("lo", "127.0.0.1", "127.0.0.0/8", 25_000, is_up=True) in listed


def test_only_active_rdma_ports_count_each_with_the_interface_that_has_its_address(tmp_path):
    assert rdma_ports(tmp_path) == []
    add_rdma_port(tmp_path, "mlx5_0", "ib0", link_layer="InfiniBand")
    add_rdma_port(tmp_path, "mlx5_bond_0", "ens1", above="bond0")
    add_rdma_port(tmp_path, "unplugged", "ens2", state="1: DOWN")
    add_rdma_port(tmp_path, "waiting", "ens3", state="5: ACTIVE_DEFER")
    assert rdma_ports(tmp_path) == [RdmaPort("mlx5_0", 1, False, ["ib0"]), RdmaPort("mlx5_bond_0", 1, True, ["bond0"])]
