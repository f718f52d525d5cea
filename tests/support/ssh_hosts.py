"""Two emulated hosts that have only sshd and Python, and a `tidegate serve --hosts` that runs on neither.

All three are on one switch. The hosts also have a cable of their own, which a made-up sysfs tree shows as RoCE.
"""

import contextlib
import os
import subprocess
import sys

from tests.support.namespaces import PLAIN_PATH, ROOT, Host, ip
from tests.support.namespaces import Client as SshClient
from tests.support.serve import BOOT_TIMEOUT_S, TIDEGATE, Client, eventually, require_isolation
from tests.support.sysfs import add_rdma_port

SWITCHED, CABLED, OWN_ADDRESS = ("192.0.2.1", "192.0.2.2"), ("198.51.100.1", "198.51.100.2"), "192.0.2.9"


class SshHosts:
    """The first has the alias `spark`. `names` has both, for `--hosts`."""

    def __init__(self, folder, shared, users=("alice", "bob"), paths=(PLAIN_PATH, PLAIN_PATH)):
        require_isolation()
        self.ssh, self.names = SshClient(folder / "ssh"), f"spark,{users[1]}@{SWITCHED[1]}"
        self.ssh.add(self.ssh.config, f"Host spark\n  HostName {SWITCHED[0]}\n")
        self.env = os.environ | {"PATH": f"{self.ssh.bin}:{os.environ['PATH']}"}
        with contextlib.ExitStack() as stack:
            ip("link add switch type bridge")
            stack.callback(ip, "link del switch")
            ip(f"address add {OWN_ADDRESS}/24 dev switch")
            ip("link set switch up")
            self.first, self.second = self.both = [
                stack.enter_context(Host(folder / address, address, [folder, *shared], hidden=[sys.prefix, ROOT]))
                for address in SWITCHED
            ]
            self.first.ip(f"link add fast type veth peer name fast netns {self.second.pid}")
            for index, host in enumerate(self.both):
                ip(f"link add port{index} type veth peer name eth0 netns {host.pid}")
                stack.callback(ip, f"link del port{index}")
                ip(f"link set port{index} master switch up")
                host.plug("eth0", host.address)
                host.plug("fast", CABLED[index])
                add_rdma_port(host.folder / "sysfs", f"roce{index}", interface="fast")
                subprocess.run([*host.enter, "mount", "--bind", host.folder / "sysfs", "/sys/class"], check=True)
                host.start_sshd(self.ssh, users[index], paths[index])
            for host in self.both:  # the kernel takes a moment, and `--hosts` would go over the switch
                eventually(lambda host=host: host.is_up("fast"))
            self._stack = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def leftovers(self):
        """sshd may need a moment to end a session."""
        eventually(lambda: not any(host.processes("sshd") for host in self.both))
        return [one for host in self.both for one in host.leftovers()]


class Launched(Client):
    """It is driven at the default addresses of the machine that has run the command."""

    listen, admin, metrics_address = "127.0.0.1:8000", "127.0.0.1:50051", "127.0.0.1:9400"

    def __init__(self, hosts, file, model=None, names=None):
        self.folder, self.model = file.parent, model
        self._log = file.parent / f"serve-{len(list(file.parent.glob('serve-*')))}.log"
        with self._log.open("w") as log:
            command = [*TIDEGATE, "serve", file, "--hosts", names or hosts.names]
            self.process = subprocess.Popen(command, env=hosts.env, stdout=log, stderr=log, start_new_session=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.output)
        self.process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def await_output(self, text, times=1):
        eventually(lambda: self.output.count(text) >= times or self.process.poll() is not None, BOOT_TIMEOUT_S)
        assert self.output.count(text) >= times, self.output
        return self
