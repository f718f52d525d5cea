import os
import socket
from pathlib import Path

import pytest

from tests.support.users import connection_of_another_user
from tidegate.controller.processes.hosts.admin_forward import forwarding
from tidegate.workers.node.network import free_port
from tidegate.workers.spec import Address


def test_the_forwarded_admin_port_leads_on_only_for_its_own_user():
    address = Address("127.0.0.1", free_port())
    with forwarding(address) as options:
        path = options[-1].removeprefix("-L").removesuffix(f":{address}")
        assert Path(path).parent.stat().st_mode & 0o077 == 0
        with socket.create_server(path, family=socket.AF_UNIX) as ssh:
            with socket.create_connection((address.host, address.port), timeout=30) as caller, ssh.accept()[0] as link:
                caller.sendall(b"asks")
                link.sendall(b"answers")
                assert (link.recv(99), caller.recv(99)) == (b"asks", b"answers")
            with connection_of_another_user(address) as stranger:
                assert stranger.recv(99) == b""
            ssh.setblocking(False)
            with pytest.raises(BlockingIOError):
                ssh.accept()
    assert not os.path.lexists(path)
