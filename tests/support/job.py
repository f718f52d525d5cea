"""A deployment that was submitted with the commands in the operations guide."""

import re
import secrets
import shutil

import yaml

from tests.support.hosts import HEAD, OTHER, documented
from tests.support.serve import BOOT_TIMEOUT_S, IN_ENGINE, Client, eventually

STALL_S = 24


class Job(Client):
    """SGLang at TP2, with a rank on each host, unless `changes` to the config say otherwise."""

    def __init__(self, hosts, folder, python, model, **changes):
        self.hosts, self.folder, self.model = hosts, folder, model
        self.listen, self.admin, self.metrics_address = f"{HEAD}:8000", f"{HEAD}:50051", "127.0.0.1:9400"
        self.token, self.secret = secrets.token_hex(), secrets.token_hex()
        self.token_file = folder / "token"
        self.token_file.write_text(f"{self.token}\n")
        self.config = {
            "name": "chat",
            "model": model,
            "python": python,
            "parallel": {"tp": 2, "nodes": 2},
            "placement": [{"address": HEAD}, {"address": OTHER}],
            "listen": self.listen,
            "env": {"SPY_FOLDER": str(folder), "SPY_SECRET": self.secret},
            "adapters": [{"file": "sglang_spy.py", "module": "sglang.srt.model_executor.model_runner"}],
            "memory": {"floor": "1GiB"},
            "prefill": {"max_chunk_tokens": "1k", "max_logits_bytes": "768MiB"},
            "stall_timeout_s": STALL_S,
            "state_dir": str(folder / "state"),
            "admin": {"listen": self.admin, "token_file": str(self.token_file)},
        } | changes
        hosts.shell(documented("mkdir job"))
        shutil.copy(IN_ENGINE / "sglang_spy.py", folder / "job")
        (folder / "job/chat.yaml").write_text(yaml.safe_dump(self.config))
        hosts.shell(documented("deploy/pack"))
        hosts.shell(documented("ray job submit"))

    @property
    def output(self):
        return self.hosts.shell("ray job logs chat")

    def status(self):
        return self.status_if_any()

    def ready(self, generation):
        """Returns the status."""

        def serving():
            if (status := self.status()) is None:
                assert "failed" not in self.hosts.shell("ray job status chat"), self.output
            return status and status["state"] == "ready" and status["generation"] >= generation and status

        return eventually(serving, BOOT_TIMEOUT_S, every_s=3)

    def hurry(self):
        """Wait until it has noticed a fault, and skip the back-off that the tests before have run up."""
        eventually(lambda: self.status()["state"] == "restarting", 180, every_s=1)
        wait = re.search(r"launching again in (\d+) s", self.status()["detail"])
        if wait and int(wait[1]) >= 20:  # or the boot may have begun, and would be aborted
            assert self.cli("restart", "--no-wait").returncode == 0
