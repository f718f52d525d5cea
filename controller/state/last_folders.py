"""The state folder of the deployment that last listened at each admin address, as links in the user's own state."""

import contextlib
from pathlib import Path

from tidegate.controller.state.leases import user_folder
from tidegate.workers.spec import Address


def remember(admin: Address, folder: Path) -> None:
    with contextlib.suppress(OSError):
        link = _link(admin)
        link.parent.mkdir(0o700, parents=True, exist_ok=True)
        for other in link.parent.iterdir():
            if other == link or not other.exists():  # its folder has been removed
                other.unlink(missing_ok=True)
        link.symlink_to(folder.absolute())


def forget(admin: Address) -> None:
    with contextlib.suppress(OSError):
        _link(admin).unlink()


def find(admin: Address) -> Path | None:
    with contextlib.suppress(OSError):
        return _link(admin).resolve(strict=True)
    return None


def _link(admin: Address) -> Path:
    is_here = admin.reachable().host in ("127.0.0.1", "::1", "localhost")
    name = str(Address("localhost", admin.port) if is_here else admin)
    return user_folder() / ".admin" / name
