"""`serve --hosts` once the hosts are ready: start each one's agent, show their output, and pass a stop on.

The deployment does not depend on this process. It imports little, since it may run on a host.
"""

import base64
import contextlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tidegate.controller.processes import presence
from tidegate.controller.processes.hosts import admin_forward, gateway_copies, last_state
from tidegate.controller.processes.hosts.orders import Orders
from tidegate.controller.processes.hosts.ssh import Session, Shell, port_forward
from tidegate.controller.state import last_folders
from tidegate.workers.spec import Address

RETRY_S = 3
RETRY_AFTER_FAILURE_S = 30
COPY_EVERY_S = 1
STOP_PATIENCE_S = 45  # for a host that is out of reach


class Link:
    """The link to one host's agent, over as many sessions as it takes."""

    def __init__(self, shell: Shell, orders: Orders, forwards: Sequence[str] = ()) -> None:
        self.shell = shell
        self.orders = orders
        self._forwards = forwards
        self.attached = threading.Event()
        self._session: Session | None = None
        self._offset = self._stops = 0
        self._give_up_at = float("inf")
        self.keep_state: Callable[[Mapping[str, str]], None] | None = None  # gets the host's post-mortem
        self._fails = False  # all from an error on goes to standard error

    def stop(self) -> None:
        self._stops += 1
        self._give_up_at = min(self._give_up_at, time.monotonic() + STOP_PATIENCE_S)
        if self._session is not None:
            self._session.send(self._stops)

    def keep_copies(self, originals: Mapping[str, Path], admin: str) -> None:
        """Send the gateway's files whenever they change, and over each new session. This does not return."""
        sent = None
        while True:
            originals = gateway_copies.announced(admin) | dict(originals)
            session = self._session
            contents = gateway_copies.read(originals)
            if contents and session is not None and sent != (session, contents):
                session.send({name: base64.b64encode(content).decode() for name, content in contents.items()})
                sent = session, contents
            time.sleep(COPY_EVERY_S)

    def follow(self, start: bool) -> int | None:
        """Show the agent's output, and return its status, or None if it ended unseen. Raise if no stop reaches it."""
        lost = False
        while True:
            command = [self.orders.pythons[self.orders.index], "-I", "-m", f"{__package__}.attending"]
            session = self.shell.start(command, self._forwards)
            request = {"orders": self.orders.plain(), "start": start and not self._stops, "offset": self._offset}
            session.send(request | {"wants_state": self.keep_state is not None})
            self._session = session
            session.send(self._stops)
            for message in session.messages():
                if "text" in message:
                    self._show(message["text"])
                    self._offset = message["offset"]
                elif "warning" in message:
                    _say(f"warning: {self.shell.host}: {message['warning']}", error=True)
                elif "state" in message and self.keep_state:
                    self.keep_state(message["state"])
                elif "attached" in message:
                    if lost:
                        _say(f"{self.shell.host}: the SSH link is back.")
                    start = lost = False
                    self.attached.set()
                else:
                    session.close()
                    self._offset = 0
                    self._fails = False
                    status = message.get("status")
                    return status if isinstance(status, int) else None
            error = session.close()
            if time.monotonic() > self._give_up_at or (start and not session.ssh_failed):
                raise ConnectionError(f"{self.shell.host}: {error}")
            if not lost:
                _say(f"{self.shell.host}: the SSH link is down, which serving does not need; trying again. {error}")
            lost = True
            time.sleep(RETRY_S)

    def _show(self, text: str) -> None:
        for line in text.splitlines(keepends=True):
            if line.startswith("error: "):
                self._fails = True
            _say(f"{self.shell.host}: {line}" if self.orders.index else line, self._fails, end="")


class Following:
    def __init__(self, shells: Sequence[Shell], orders: Orders, forwards: Sequence[str], is_new: bool) -> None:
        self._first = Link(shells[0], orders, forwards)
        self._is_new = is_new
        self._others = [Link(shells[index], orders.for_other_host(index)) for index in range(1, len(shells))]
        self._ended = threading.Event()
        self._failed = False
        self._copies_gateway_files = orders.copies_gateway_files

    def bring_state_to(self, folder: Path, admin: Address) -> None:
        """Have `events`, `logs` and `report` work on this machine too, once the deployment has ended."""

        def keep(texts: Mapping[str, str]) -> None:
            try:
                last_state.keep(texts, folder, admin)
            except OSError as error:
                _say(f"warning: the post-mortem is only on {self._first.shell.host}: {error}", error=True)

        last_folders.forget(admin)  # if this command ends first, an earlier deployment must not pass for this one
        self._first.keep_state = keep

    def run(self, watched: Mapping[str, Path], admin: str) -> int:
        """Follow the deployment and return its exit status. The first host's copies of `watched` are kept current."""
        if self._copies_gateway_files:
            threading.Thread(target=self._first.keep_copies, args=(watched, admin), daemon=True).start()
        for number in (signal.SIGINT, signal.SIGTERM):  # a hang-up ends only this process
            signal.signal(number, lambda *_: threading.Thread(target=self._first.stop).start())
        threads = [threading.Thread(target=self._keep, args=(link,), daemon=True) for link in self._others]
        for thread in threads:
            thread.start()
        try:
            status = self._first.follow(start=self._is_new)
        except ConnectionError as error:
            message = f"error: {error}"
            may_run_on = self._first.attached.is_set() or not self._is_new
            if may_run_on:
                message += "\nThe deployment may still run. To follow or stop it, run this command again."
            _say(message, error=True)
            return 1
        self._ended.set()
        for link in self._others:
            link.stop()
        if self._first.attached.is_set():
            for thread in threads:
                thread.join()
        if status is None:
            problem = f"the deployment has ended on {self._first.shell.host}, and how is not known here"
            _say(f"error: {problem}; its last output may be in {self._first.orders.last_output} there", error=True)
        return 1 if status is None or self._failed else status

    def _keep(self, link: Link) -> None:
        """Follow another host, and give it a new agent if it has lost its own, as in a reboot."""
        self._first.attached.wait()
        is_first_start = self._is_new
        while True:
            try:
                status = link.follow(start=True)
            except ConnectionError as error:
                if self._ended.is_set():
                    _say(f"warning: {error}; it ends its own processes once it finds the deployment gone", error=True)
                else:
                    _say(f"error: {error}", error=True)
                status = 1
            if status and is_first_start and not self._ended.is_set():
                self._failed = True
                self._first.stop()
                return
            is_first_start = False
            if self._ended.wait(RETRY_AFTER_FAILURE_S if status else RETRY_S):
                return


def _say(text: str, error: bool = False, end: str = "\n") -> None:
    with contextlib.suppress(OSError, UnicodeError):
        print(text, file=sys.stderr if error else sys.stdout, end=end, flush=True)


def main(handle: int) -> int:
    with os.fdopen(handle) as file:
        plan = json.load(file)
    shells = [Shell(**shell) for shell in plan["shells"]]
    addresses = {key: Address(*address) for key, address in plan["forwards"].items()}
    watched = {name: Path(path) for name, path in plan["watched"].items()}
    gateway_copies.forget_announced(plan["admin"])  # a killed command may have followed other hosts
    with presence.shown(plan["admin"]), contextlib.ExitStack() as stack:
        stack.callback(gateway_copies.forget_announced, plan["admin"])
        if key_header := plan.get("key_header"):
            stack.callback(Path(key_header).unlink, missing_ok=True)
        admin = addresses.pop("admin.listen", None)
        forwards = [port_forward(address) for address in addresses.values()]
        if admin:
            forwards += stack.enter_context(admin_forward.forwarding(admin))
        stack.callback(shells[0].cancel, forwards)
        following = Following(shells, Orders.from_plain(plan["orders"]), forwards, plan["is_new"])
        if state := plan.get("state"):
            following.bring_state_to(Path(state["folder"]), Address(*state["admin"]))
        return following.run(watched, plan["admin"])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
