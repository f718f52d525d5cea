"""A made-up /sys/class, for RDMA hardware that the tests do not have."""


def add_rdma_port(sysfs, device, interface, state="4: ACTIVE", link_layer="Ethernet", above=None):
    """`above` is a bond or a VLAN that has the address."""
    (port := sysfs / "infiniband" / device / "ports/1").mkdir(parents=True)
    (sysfs / "infiniband" / device / "device/net" / interface).mkdir(parents=True)
    (port / "state").write_text(f"{state}\n")
    (port / "link_layer").write_text(f"{link_layer}\n")
    (port / "gid_attrs/ndevs/9").mkdir(parents=True)  # cannot be read, as an unused entry
    if link_layer == "Ethernet":
        (port / "gid_attrs/ndevs/0").write_text(f"{above or interface}\n")
