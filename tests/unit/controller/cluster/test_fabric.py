import ipaddress

import pytest

from tests.support.sysfs import add_rdma_port
from tidegate.controller.cluster.fabric import GLOO, HCA, NCCL, Host, wire
from tidegate.controller.config.schema import Placement
from tidegate.controller.errors import Refusal
from tidegate.workers.node.interfaces import Interface, RdmaPort, rdma_ports


def on(name, address, speed_mbps=0, is_up=True):
    parsed = ipaddress.ip_interface(address)
    return Interface(name, str(parsed.ip), str(parsed.network), speed_mbps, is_up)


def roce(device, interface):
    return RdmaPort(device, 1, True, [interface])


def spark(number, *more, rdma=(), **others):
    """Reached over its Ethernet port, with Docker's bridge, and a cable that shows as two devices."""
    interfaces = [
        on("lo", "127.0.0.1/8"),
        on("docker0", "172.17.0.1/16", 400_000),
        on("eth", f"192.0.2.{number}/24", 10_000),
        on("cx0", f"10.0.0.{number}/24", 200_000),
        on("cx1", f"10.0.1.{number}/24", 200_000),
        *more,
    ]
    ports = [roce("roce0", "cx0"), roce("roce1", "cx1"), *rdma]
    return Host(f"spark{number}", interfaces, ports, f"192.0.2.{number}", **others)


def wired(hosts, env=None, placements=None, blocked=()):
    def test_connections(wanted):
        return [
            ["No route to host" if address.startswith(blocked) else None for _, address in targets]
            for targets in wanted
        ]

    nodes = [Placement(**keys) for keys in placements or [{}] * len(hosts)]
    return wire(hosts, nodes, env or {}, "VLLM_HOST_IP", test_connections)


def addresses(*arguments, **options):
    return [wiring.address for wiring in wired(*arguments, **options)]


def test_the_cable_is_chosen_with_every_device_that_leads_to_another_host():
    storage = spark(1, on("cx2", "10.9.9.1/24", 400_000), rdma=[roce("roce2", "cx2"), roce("roce3", "no-address")])
    first, second = wired([storage, spark(2)])
    assert (first.address, second.address) == ("10.0.0.1", "10.0.0.2")
    assert first.env == second.env == {GLOO: "cx0", NCCL: "=cx0", HCA: "=roce0:1,roce1:1"}


def test_a_ring_talks_over_the_common_network_and_keeps_its_devices():
    def corner(number):
        links = [on("cx0", f"10.0.{number}.1/24", 200_000), on("cx1", f"10.0.{(number + 1) % 3}.2/24", 200_000)]
        return Host(
            str(number), [*links, on("eth", f"192.0.2.{number + 1}/24")], spark(1).rdma, f"192.0.2.{number + 1}"
        )

    assert [wiring.env for wiring in wired(list(map(corner, range(3))))] == [
        {GLOO: "eth", NCCL: "=eth", HCA: "=roce0:1,roce1:1"}
    ] * 3


def test_a_network_that_does_not_connect_is_passed_over_and_the_last_is_an_error():
    assert addresses([spark(1), spark(2)], blocked=("10.",)) == ["192.0.2.1", "192.0.2.2"]
    with pytest.raises(Refusal, match=r"spark1: it cannot connect to spark2 at 10\.0\.0\.2: No route to host"):
        wired([spark(1), spark(2)], blocked=("1",))


def test_hosts_with_a_router_between_them_use_the_addresses_that_ssh_came_in_on():
    hosts = [
        Host(
            name,
            [on("docker0", "172.17.0.1/16"), on("ib0", f"10.{name}.0.1/24"), on("e", f"10.{name}.1.1/24")],
            rdma,
            reached_at,
        )
        for name, rdma, reached_at in (("1", [roce("r", "ib0")], "10.1.1.1"), ("2", [roce("r", "ib0")], "10.2.1.1"))
    ]
    first, second = wired(hosts)
    assert (first.address, second.address) == ("10.1.1.1", "10.2.1.1")
    assert HCA not in first.env and "NCCL chooses" in first.description


def test_infiniband_needs_no_address():
    hosts = [Host(str(n), [on("eth", f"192.0.2.{n}/24")], [RdmaPort("mlx5_1", 2, False, [])]) for n in (1, 2)]
    assert wired(hosts)[0].env[HCA] == "=mlx5_1:2"


@pytest.mark.parametrize(
    "env", [{GLOO: "eth"}, {NCCL: "et"}, {NCCL: "=eth,other"}, {NCCL: "^cx,docker"}, {NCCL: "^=cx0,cx1"}], ids=str
)
def test_the_operators_interface_wins_and_brings_the_address_along(env):
    first, _ = wired([spark(1), spark(2)], env)
    assert first.address == "192.0.2.1" and not first.env.keys() & env.keys() and "(yours)" in first.description


def test_a_nodes_values_win_over_the_shared_ones_and_those_over_the_hosts_own():
    hosts = [spark(number, settings={HCA: "from-nccl-conf"}) for number in (1, 2)]
    assert [wiring.env[HCA] for wiring in wired(hosts)] == ["from-nccl-conf"] * 2
    assert [wiring.env[HCA] for wiring in wired(hosts, {HCA: "all"}, [{}, {"env": {HCA: "own"}}])] == ["all", "own"]
    assert addresses(hosts, placements=[{"env": {"VLLM_HOST_IP": "10.0.1.1"}}, {}]) == ["10.0.1.1", "10.0.1.2"]


def test_a_placement_entry_goes_to_the_host_that_has_its_address():
    placements = [{"address": "two", "env": {"WHO": "2"}}, {"address": "203.0.113.1", "env": {"WHO": "1"}}]
    first, second = wired([spark(1), spark(2, resolved={"two": "192.0.2.2"})], placements=placements)
    assert [(wiring.address, wiring.env["WHO"]) for wiring in (first, second)] == [
        ("192.0.2.1", "1"),
        ("192.0.2.2", "2"),
    ]
    assert "in place of placement's 203.0.113.1" in first.description


def test_values_that_fit_no_interface_are_all_named():
    hosts = [spark(1, on("bond0", "10.5.0.1/24", is_up=False)), spark(2, on("bond0", "10.5.0.2/24"))]
    with pytest.raises(Refusal) as refusal:
        wired(hosts, {NCCL: "bond0"}, [{}, {"env": {"VLLM_HOST_IP": "203.0.113.2"}}])
    assert [problem.partition(",")[0] for problem in refusal.value.problems] == [
        "spark1: NCCL_SOCKET_IFNAME is bond0",
        "spark2: VLLM_HOST_IP is 203.0.113.2",
    ]


def test_one_host_stays_on_loopback():
    assert addresses([spark(1)]) == ["127.0.0.1"]


def test_both_devices_of_a_cable_are_named_though_only_one_has_an_address(tmp_path):
    def host(number, twin_state="4: ACTIVE"):
        sysfs, card = tmp_path / f"{number}{twin_state}", f"0000:0000:0000:000{number}"
        add_rdma_port(sysfs, "rocep1s0f1", "enp1s0f1np1", gids=["fe80::1", f"::ffff:10.0.0.{number}"], card=card)
        add_rdma_port(sysfs, "roceP2p1s0f1", "enP2p1s0f1np1", twin_state, gids=["fe80::2"], card=card)
        add_rdma_port(sysfs, "rocep1s0f0", "enp1s0f0np0", gids=["fe80::3"], card=card)  # another cable
        add_rdma_port(sysfs, "other", "ens5np1", gids=["fe80::4"], card="ffff")
        return Host(str(number), [on("enp1s0f1np1", f"10.0.0.{number}/24")], rdma_ports(sysfs))

    hosts = [host(1), host(2)]
    assert [node.env[HCA] for node in wired(hosts)] == ["=rocep1s0f1:1,roceP2p1s0f1:1"] * 2
    assert wired(hosts, {"NCCL_IB_GID_INDEX": "1"})[0].env[HCA] == "=rocep1s0f1:1"  # which the twin lacks
    assert wired([hosts[0], host(3, "1: DOWN")])[0].env[HCA] == "=rocep1s0f1:1"
