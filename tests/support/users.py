"""Act as another user of this machine, which takes root."""

import os
import socket
import sys

import pytest

NOBODY = 65534


def require_another_user():
    with open("/proc/self/uid_map") as lines:  # noqa: PTH123
        has_nobody = any(int(first) <= NOBODY < int(first) + int(count) for first, _, count in map(str.split, lines))
    if os.getuid() or not has_nobody:
        pytest.skip("only root can act as another user")


def connection_of_another_user(address):
    require_another_user()
    connection = socket.socket()
    os.fchown(connection.fileno(), NOBODY, NOBODY)
    connection.settimeout(30)
    connection.connect((address.host, address.port))
    return connection


def tidegate_as_another_user():
    """Return the command. It gives up root after its imports, since the checkout may be closed to other users."""
    require_another_user()
    late = "rich.table, rich.console, tidegate.controller.cli.state_folder"
    imports = f"import os, {late}; from tidegate.controller.cli.main import main"
    return [sys.executable, "-c", f"{imports}; os.setuid({NOBODY}); main()"]
