"""A real `tidegate serve`, driven from outside as an operator would."""

import contextlib
import json
import os
import random
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType

import grpc
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tidegate.controller.admin import admin_pb2_grpc
from tidegate.workers.node.network import free_port
from tidegate.workers.runtimes.process import kill_all

IN_ENGINE = Path(__file__).parent / "in_engine"
# Without -P, an editable install's egg-info in the working folder would hide the metadata that `--hosts` sends.
TIDEGATE = [sys.executable, "-P", "-c", "from tidegate.controller.cli.main import main; main()"]
BOOT_TIMEOUT_S = 480
MARK = "TIDEGATE_TEST_RUN"


def eventually(probe, timeout_s=60, every_s=0.1):
    deadline = time.monotonic() + timeout_s
    while not (result := probe()):
        assert time.monotonic() < deadline, f"still waiting after {timeout_s} s"
        time.sleep(every_s)
    return result


def prompt_of(length, seed):
    return random.Random(seed).choices(range(3, 512), k=length)


def launchers(processes):
    matching = []
    for process in processes:
        with contextlib.suppress(psutil.Error):  # it has ended meanwhile
            if "sglang.launch_server" in process.cmdline() and process.name() != "sh":  # its guard has the same words
                matching.append(process)
    return matching


def agent_of(pid):
    return next(parent for parent in psutil.Process(pid).parents() if ".agent" in " ".join(parent.cmdline()[:4]))


def engine_of(pid):
    """The processes of the launch that a rank belongs to, with its launcher first."""
    agent = agent_of(pid)
    launcher = next(parent for parent in psutil.Process(pid).parents() if parent.ppid() == agent.pid)
    return [launcher, *launcher.children(recursive=True)]


def named(processes, start):
    matching = []
    for process in processes:
        with contextlib.suppress(psutil.Error):  # it has ended meanwhile
            if process.name().startswith(start):
                matching.append(process)
    return matching


def actors(processes):
    return named(processes, "ray::Worker")


def marked(mark, also=()):
    """The living processes that were started with that mark in their environment."""
    alive = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if (process in also or process.environ().get(MARK) == mark) and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def require_isolation():
    interfaces = {name for name, state in psutil.net_if_stats().items() if state.isup}
    assert interfaces == {"lo"}, "Ray and the engines contact outside addresses: run this through tests/isolated"


def run_tidegate(*arguments, command=TIDEGATE, **options):
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options)


class Endpoint:
    """An engine's OpenAI routes."""

    listen: str
    model: str
    timeout_s = 400
    headers = MappingProxyType({"Content-Type": "application/json"})

    def open(self, route, body=None):
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"http://{self.listen}{route}", data, self.headers)
        return urllib.request.urlopen(request, timeout=self.timeout_s)

    def request(self, route, body=None):
        with self.open(route, body) as response:
            return json.load(response)

    @contextlib.contextmanager
    def streaming(self):
        """One stream follows another for as long as the body lasts, and each must have the undisturbed text."""
        body = {"model": self.model, "prompt": [7], "max_tokens": 300, "temperature": 0, "ignore_eos": True}
        has_begun, is_over = threading.Event(), threading.Event()

        def stream():
            with self.open("/v1/completions", body | {"stream": True}) as response:
                events = [json.loads(line[5:]) for line in response if line.startswith(b"data: {")]
            return "".join(event["choices"][0]["text"] for event in events)

        def repeat():
            while not is_over.is_set():
                has_begun.set()
                assert stream() == expected

        expected = stream()
        with ThreadPoolExecutor() as pool:
            streams = pool.submit(repeat)
            has_begun.wait()
            try:
                yield
            finally:
                is_over.set()
        streams.result()

    def complete(self, prompt, count=1, **sampling):
        body = {"model": self.model, "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        return self.request("/v1/completions", body | sampling)

    def greedy(self, prompt, count):
        """The tiny Llama spells token 17 as `w17`."""
        text = self.complete(prompt, count)["choices"][0]["text"]
        return [int(number) for number in text.replace("w", " ").split()]

    def refusal(self, prompt):
        """The status and the text with which the engine turns a prompt down."""
        try:
            self.complete(prompt)
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        raise AssertionError("the prompt was served")


class Client(Endpoint):
    """A deployment's admin API and metrics."""

    folder: Path
    admin: str
    metrics_address: str
    command = TIDEGATE
    token_file = None

    def moves(self):
        return [event["message"] for event in self.json("events")["events"] if event["kind"] == "tuner"]

    def chunks(self, pid):
        """As a spy adapter recorded them."""
        trace = self.folder / f"chunks-{pid}"
        return [int(line.split()[1]) for line in trace.read_text().splitlines()] if trace.exists() else []

    def cli(self, *arguments):
        token = ["--token-file", self.token_file] if self.token_file else []
        return run_tidegate(*arguments, "--admin", self.admin, *token, command=self.command)

    def json(self, command):
        done = self.cli(command, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def set(self, *assignments):
        done = self.cli("set", *assignments)
        assert done.returncode == 0, done.stderr

    def status_if_any(self):
        """None while no controller answers."""
        done = self.cli("status", "--json")
        return json.loads(done.stdout) if done.returncode == 0 else None

    @contextlib.contextmanager
    def undisturbed(self, timeout_s=180):
        """The body does harm while streams run. The same ranks and gateway must then obey a controller again."""
        before = self.json("status")

        def obeys():
            status = self.status_if_any()
            is_ready = status and status["state"] == "ready" and "the worker of" not in str(status["notes"])
            return is_ready and self.cli("set", "empty_cache_slack_bytes=300MiB").returncode == 0

        with self.streaming():
            yield before
            eventually(obeys, timeout_s, every_s=1)
        self.set("empty_cache_slack_bytes=auto")
        after = self.json("status")
        for key in ("generation", "restarts", "pinned", "endpoint"):
            assert after[key] == before[key]
        assert [rank["pid"] for rank in after["ranks"]] == [rank["pid"] for rank in before["ranks"]]
        for key in ("pid", "resumed_requests", "failed_requests") if before["gateway"] else ():
            assert after["gateway"][key] == before["gateway"][key]

    def kill_rank(self):
        psutil.Process(self.json("status")["ranks"][-1]["pid"]).kill()

    @contextlib.contextmanager
    def stub(self):
        with grpc.insecure_channel(self.admin) as channel:
            yield admin_pb2_grpc.AdminStub(channel)

    def scrape(self):
        with urllib.request.urlopen(f"http://{self.metrics_address}/metrics", timeout=30) as response:
            return response.read().decode()

    def total(self, name):
        """Over all of a counter's labels. The name is without `_total`."""
        families = text_string_to_metric_families(self.scrape())
        return sum(sample.value for family in families if family.name == name for sample in family.samples)

    def metric(self, name):
        """By rank."""
        families = text_string_to_metric_families(self.scrape())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert all(set(sample.labels) == {"deployment", "node", "rank"} for sample in samples)
        return {int(sample.labels["rank"]): sample.value for sample in samples}


class Served(Client):
    def __init__(self, folder, config, command=TIDEGATE, env=None):
        require_isolation()
        self.folder, self.command, self.model = folder, command, str(config.get("model", ""))
        self.listen, self.admin, self.metrics_address = (f"127.0.0.1:{free_port()}" for _ in range(3))
        self.listen = config.get("listen", self.listen)
        metrics = {"listen": self.metrics_address, **config.get("metrics", {})}
        addresses = {"listen": self.listen, "admin": {"listen": self.admin}, "metrics": metrics}
        (folder / "tidegate.yaml").write_text(yaml.safe_dump({"state_dir": "state", **config, **addresses}))
        self._mark = uuid.uuid4().hex
        self._seen = set()
        with (folder / "serve.log").open("w") as log:
            self.process = subprocess.Popen(
                [*command, "serve", "tidegate.yaml"],
                cwd=folder,
                # Renaming a process overwrites the environment that /proc shows, unless SPT_NOENV is set.
                env={**os.environ, **(env or {}), MARK: self._mark, "SPT_NOENV": "1"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.output)
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        kill_all(self.processes())

    @property
    def output(self):
        return (self.folder / "serve.log").read_text()

    def await_output(self, text):
        eventually(lambda: text in self.output or self.process.poll() is not None, BOOT_TIMEOUT_S)
        assert text in self.output, self.output
        return self

    def ready(self):
        return self.await_output("Look around")

    def failure(self):
        """What it printed as its error. Nothing may be left running."""
        assert self.process.wait(BOOT_TIMEOUT_S) != 0, self.output
        assert self.processes() == []
        return self.output.partition("\nerror: ")[2]

    def processes(self):
        """Everything alive that this deployment started, orphans too."""
        with contextlib.suppress(psutil.Error):
            self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return marked(self._mark, self._seen)

    def listeners(self):
        sockets = []
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets += [(process.name(), c.laddr.ip) for c in process.net_connections() if c.status == "LISTEN"]
        return {(name, host.removeprefix("::ffff:")) for name, host in sockets}

    @contextlib.contextmanager
    def squeezed(self, size_bytes=2 << 30):
        """Another process really takes that much memory, of which only the first GiB is above the floor."""
        floor = int(min(self.metric("tidegate_memory_available_bytes").values())) - (1 << 30)
        self.set(f"floor_bytes={floor}")
        hold = f"import sys; held = b'x' * {size_bytes}; sys.stdin.read()"
        with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE):
            yield
