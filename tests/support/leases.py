"""Deployments that get as far as their ports and their kept config. An idle process stands for each one's agent."""

import contextlib
import subprocess
from unittest import mock

from tidegate.controller.config.resolved import examine_document
from tidegate.controller.processes import kept_config, ports
from tidegate.controller.processes.family import Family
from tidegate.controller.state import leases


class Machine(contextlib.ExitStack):
    def __init__(self, model_folder):
        super().__init__()
        self.model_folder, self.folder = model_folder, model_folder.parent
        self.agents, self.running, self.notes, self.busy_ports = {}, {}, [], []
        self.enter_context(mock.patch.object(leases, "busy_ports", lambda: self.busy_ports))

    def document(self, name, **keys):
        return {"name": name, "model": str(self.model_folder), **keys}

    def start(self, name, agent_env=None, **keys):
        """Return the ports of its endpoint, admin API and metrics."""
        agent = self.agents[name] = subprocess.Popen(["/bin/sleep", "600"], env=agent_env)
        self.callback(agent.wait)
        self.callback(agent.kill)
        (run_folder := self.folder / f"run-{name}").mkdir(exist_ok=True)
        resolved = examine_document(self.document(name, **keys), self.folder)
        with mock.patch("os.getppid", lambda: agent.pid):
            self.running[name] = ports.assign(resolved, run_folder, self.notes.append)
        kept_config.save(Family(run_folder, -1), self.running[name])
        return [address.port for address in self.running[name].config.listeners.values()]

    def end(self, *names):
        for name in names:
            self.agents[name].kill()
            self.agents[name].wait()
