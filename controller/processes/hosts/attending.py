"""A host's end of the link to `serve`: start the keeper if need be, and pass on its output until it has ended.

The keeper does not depend on this process, which ends with the link.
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

from tidegate.controller.processes.family import program
from tidegate.controller.processes.hosts.orders import Orders, is_held, open_folder, run_folder, say

POLL_S = 0.1


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    orders = Orders.from_plain(request["orders"])
    folder = run_folder(orders.name)
    lock = _claim(folder, orders) if request["start"] else None
    try:  # all are opened now, since the folder is removed at the end
        handle, stops = open_folder(folder), os.open(folder / "stops", os.O_WRONLY)
        output, status = (folder / "output").open("rb"), (folder / "status").open()
        ours = Orders.read(folder).ray_token == orders.ray_token
    except FileNotFoundError:
        ours = False
    if not ours:
        say({"absent": True})
        return
    if lock is not None:
        with (folder / "output").open("ab") as log:
            subprocess.Popen(
                [*program("hosts.keeper"), str(folder)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock],
                start_new_session=True,
            )
        os.close(lock)
    say({"attached": True})
    threading.Thread(target=_take_stops, args=(stops,), daemon=True).start()
    output.seek(request["offset"])
    decoder, held = codecs.getincrementaldecoder("utf-8")("replace"), True
    while held:
        time.sleep(POLL_S)
        held = is_held(handle)
        if more := output.read():
            say({"text": decoder.decode(more), "offset": output.tell()})
    say({"status": json.loads(status.read() or "null")})


def _claim(folder: Path, orders: Orders) -> int | None:
    """Returns the lock, unless a keeper runs."""
    with contextlib.suppress(FileNotFoundError):
        if is_held(open_folder(folder)):
            return None
        shutil.rmtree(folder)  # from before a power cut
    folder.mkdir(mode=0o700)
    fcntl.flock(lock := open_folder(folder), fcntl.LOCK_EX)  # this also keeps systemd from ageing it out of /tmp
    files = {name: base64.b64decode(content) for name, content in orders.files.items()}
    files |= {"orders": json.dumps(orders.plain()).encode(), "ray-token": orders.ray_token.encode()}
    try:
        for name, content in (files | dict.fromkeys(("output", "status", "stops"), b"")).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    except OSError:
        shutil.rmtree(folder)
        raise
    return lock


def _take_stops(stops: int) -> None:
    """Each line says how many stops were asked for, which is the size of the file. That works on a full disk."""
    for line in sys.stdin.buffer:
        os.ftruncate(stops, max(json.loads(line), os.fstat(stops).st_size))
    os._exit(0)


if __name__ == "__main__":
    main()
    os._exit(0)  # a thread is reading the input
