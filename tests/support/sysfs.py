"""A made-up /sys/class, for RDMA hardware that the tests do not have."""

import ipaddress


def add_rdma_port(sysfs, device, interface, state="4: ACTIVE", link_layer="Ethernet", above=None, gids=(), card=None):
    """`above` is a bond or a VLAN that has the address. `gids` are IPv6 addresses, and `card` is a GUID."""
    port = sysfs / "infiniband" / device / "ports/1"
    port.mkdir(parents=True)
    (sysfs / "infiniband" / device / "device/net" / interface).mkdir(parents=True)
    (port / "state").write_text(f"{state}\n")
    (port / "link_layer").write_text(f"{link_layer}\n")
    (port / "gid_attrs/ndevs/9").mkdir(parents=True)  # cannot be read, as an unused entry
    (port / "gids").mkdir()
    (port / "gid_attrs/types").mkdir()
    for index, gid in enumerate([*gids, "::", "fe80::"]):  # the two forms of an unused one
        (port / f"gids/{index}").write_text(f"{ipaddress.IPv6Address(gid).exploded}\n")
        (port / f"gid_attrs/types/{index}").write_text("RoCE v2\n")
    if card:
        (port.parents[1] / "sys_image_guid").write_text(f"{card}\n")
        (port.parents[1] / "device/net" / interface / "phys_port_name").write_text(f"{interface[-2:]}\n")
    if link_layer == "Ethernet":
        (port / "gid_attrs/ndevs/0").write_text(f"{above or interface}\n")
