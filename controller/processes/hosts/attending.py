"""A host's end of the link to `serve`: start the agent if need be, and pass on its output until it has ended.

The agent does not depend on this process, which ends with the link.
"""

import base64
import codecs
import contextlib
import fcntl
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

from tidegate.controller.errors import TidegateError
from tidegate.controller.processes.family import program
from tidegate.controller.processes.hosts import gateway_copies, last_state
from tidegate.controller.processes.hosts.orders import Orders, is_locked, open_folder, run_folder, say

POLL_S = 0.1


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    orders = Orders.from_plain(request["orders"])
    folder = run_folder(orders.name)
    lock = claim(folder, orders) if request["start"] else None
    try:  # all are opened now, since the folder is removed at the end
        handle = open_folder(folder)
        stops = os.open(folder / "stops", os.O_WRONLY)
        output = (folder / "output").open("rb")
        status = (folder / "status").open()
        ours = Orders.read(folder).ray_token == orders.ray_token
    except FileNotFoundError:
        ours = False
    if not ours:
        say({"absent": True})
        return
    if lock is not None:
        with (folder / "output").open("ab") as log:
            subprocess.Popen(
                [*program("hosts.agent"), str(folder), str(lock)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock],
                start_new_session=True,
            )
        os.close(lock)
    say({"attached": True})
    threading.Thread(target=_take_messages, args=(stops, orders.name), daemon=True).start()
    output.seek(request["offset"])
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    agent_runs = True
    while agent_runs:
        time.sleep(POLL_S)
        agent_runs = is_locked(handle)
        if more := output.read():
            say({"text": decoder.decode(more), "offset": output.tell()})
    if request.get("wants_state"):
        say({"state": last_state.read(Path(orders.last_output).parent)})
    say({"status": json.loads(status.read() or "null")})


def claim(folder: Path, orders: Orders) -> int | None:
    """Make the run folder and return its lock, or return None if an agent runs."""
    with contextlib.suppress(FileNotFoundError):
        handle = open_folder(folder)
        agent_runs = is_locked(handle)
        os.close(handle)
        if agent_runs:
            return None
        shutil.rmtree(folder)  # from before a power cut
    folder.mkdir(mode=0o700)
    lock = open_folder(folder)
    fcntl.flock(lock, fcntl.LOCK_EX)  # this also keeps systemd from ageing it out of /tmp
    files = {name: base64.b64decode(content) for name, content in orders.files.items()}
    files |= {"orders": json.dumps(orders.plain()).encode(), "ray-token": orders.ray_token.encode()}
    try:
        for name, content in (files | dict.fromkeys(("output", "status", "stops"), b"")).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).touch(mode=0o600)
            (folder / name).write_bytes(content)
    except OSError:
        shutil.rmtree(folder)
        raise
    return lock


def _take_messages(stops: int, name: str) -> None:
    """Each line has new contents for the gateway's files, or says how many stops were asked for.

    That count is kept as the size of a file, which works on a full disk.
    """
    for message in map(json.loads, sys.stdin.buffer):
        if isinstance(message, int):
            os.ftruncate(stops, max(message, os.fstat(stops).st_size))
            continue
        try:
            gateway_copies.renew(name, {path: base64.b64decode(content) for path, content in message.items()})
        except TidegateError as error:
            say({"warning": f"a reboot will bring the gateway's earlier keys or certificate back: {error}"})
        except OSError as error:
            say({"warning": f"the gateway's changed keys or certificate are not in force: {error}"})
    os._exit(0)


if __name__ == "__main__":
    main()
    os._exit(0)  # a thread is reading the input
