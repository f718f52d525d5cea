"""Survey all hosts at once, from the machine where the command was typed."""

import contextlib
import getpass
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self

from pydantic import TypeAdapter

from tidegate.controller.processes.hosts import orders, survey
from tidegate.controller.processes.hosts.request import Request
from tidegate.controller.processes.hosts.ssh import Session, Shell
from tidegate.controller.processes.hosts.survey import Platform, Survey
from tidegate.controller.state import leases
from tidegate.workers.node import interfaces, network
from tidegate.workers.spec import Address

_NAMES = ("python3", *(f"python3.{minor}" for minor in range(11, 16)))


class Inquiry:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._sessions: dict[str, Session] = {}
        self.shells = {host: Shell(host) for host in request.hosts}
        self.surveys: dict[str, Survey] = {}  # of those that have answered, in order
        self.problems: list[str] = []

    def __enter__(self) -> Self:
        try:
            answers = self._survey(self._request.hosts)
            local_hosts = [host for host, answer in answers.items() if answer is None and self._needs_no_ssh(host)]
            self.shells |= {host: Shell(host, direct=True) for host in local_hosts}
            for host, answer in self._on_one_python(answers | self._survey(local_hosts)).items():
                if answer is not None:
                    self.surveys[host] = TypeAdapter(Survey).validate_python(answer)
                    continue
                problem = f"{host}: {self._sessions[host].close()}"
                if self._sessions[host].ssh_failed:
                    problem += f" (`ssh {host}` must work without asking anything)"
                self.problems.append(problem)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for session in self._sessions.values():
            session.close(timeout_s=2)

    def faults(self, wanted: Sequence[Sequence[tuple[int, str]]]) -> list[list[str | None]]:
        """Have each host try the other hosts and addresses that it is given, and return why each connection failed."""
        ports = [host.ports[0] for host in self.surveys.values()]
        for session, targets in zip(self._sessions.values(), wanted, strict=True):
            session.send([(address, ports[index]) for index, address in targets])
        answers = [session.answer() for session in self._sessions.values()]
        return [
            answer or ["the SSH link broke"] * len(targets) for answer, targets in zip(answers, wanted, strict=True)
        ]

    def _on_one_python(self, answers: dict[str, Any]) -> dict[str, Any]:
        """Hosts that have each taken their best Python may have another in common."""
        reached = [host for host, answer in answers.items() if answer is not None]
        for version in sorted(_versions(answers)):
            if len(_versions(answers)) > 1:
                for host in reached:
                    self._sessions[host].close(timeout_s=2)
                answers = answers | self._survey(reached, version)
        return answers

    def _survey(self, hosts: Sequence[str], version: str | None = None) -> dict[str, Any]:
        # This machine's version first, since its libraries fit that. An engine's interpreter will do too.
        of_engines = [python for config in self._request.models.values() for python in self._request.pythons(config)]
        pythons = [f"python{version or Platform.local().python}", *_NAMES, *dict.fromkeys(of_engines)]
        for host in hosts:
            self._sessions[host] = self.shells[host].run_modules(pythons, interfaces, orders, leases, survey)
            self._sessions[host].send(asdict(self._request.questions(self._request.hosts.index(host))))
        return {host: self._sessions[host].answer() for host in hosts}

    def _needs_no_ssh(self, host: str) -> bool:
        """Tell whether SSH has failed to reach what is only this user on this machine."""
        self._sessions[host].close()
        if not self._sessions[host].ssh_failed:
            return False
        done = subprocess.run(self.shells[host].ssh("-G"), stdin=subprocess.DEVNULL, capture_output=True, text=True)
        settings = dict(line.partition(" ")[::2] for line in done.stdout.splitlines())
        if (settings.get("user"), settings.get("port")) != (getpass.getuser(), "22"):
            return False
        with contextlib.suppress(OSError, UnicodeError):
            network.try_bind(Address(socket.gethostbyname(settings["hostname"]), 0))
            return not settings.keys() & {"proxyjump", "proxycommand"}
        return False


def _versions(answers: dict[str, Any]) -> set[str]:
    return {answer["platform"]["python"] for answer in answers.values() if answer is not None}


def is_this_machine(host: Survey) -> bool:
    return sys.platform == "linux" and host.identity == survey.identity()
