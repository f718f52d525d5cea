"""What the gateway costs beside the engine's own port: with the tests' tiny Llama, or on a GPU with an 8B one."""

import argparse
import asyncio
import json
import socket
import statistics
import time
from typing import Any

import aiohttp
import psutil

from benchmarks.architectures import models
from benchmarks.architectures.setups import DENSE, Setup
from benchmarks.harness import MIB, device_config, new_folder, publish
from tests.support import streams
from tests.support.serve import Served, eventually

STREAMS, ROUNDS = 256, 4
HELD, HELD_BYTES = 1000, 200_000


async def added_ms(ways: dict[str, str], route: str, body: dict[str, Any] | None, count: int) -> dict[str, float]:
    """The two take turns, each on a connection that stays open."""
    times: dict[str, list[float]] = {way: [] for way in ways}
    async with aiohttp.ClientSession() as session:
        for _ in range(count):
            for way, address in ways.items():
                started = time.perf_counter()
                async with session.request("POST" if body else "GET", f"http://{address}{route}", json=body) as answer:
                    await answer.read()
                    answer.raise_for_status()
                times[way].append((time.perf_counter() - started) * 1000)
    cuts = {way: statistics.quantiles(times_ms, n=100) for way, times_ms in times.items()}
    added = {name: cuts["gateway"][at] - cuts["direct"][at] for name, at in (("median", 49), ("p99", 98))}
    return {name: round(value, 2) for name, value in (added | {"direct_median": cuts["direct"][49]}).items()}


async def tokens_per_s(address: str, model: str, tokens: int) -> float:
    async def read(number: int) -> None:
        body = {"model": model, "prompt": [3, 3 + number], "max_tokens": tokens, "ignore_eos": True, "stream": True}
        async with session.post(f"http://{address}/v1/completions", json=body) as answer:
            assert (await answer.read()).endswith(b"[DONE]\n\n") and answer.ok

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        started = time.perf_counter()
        await asyncio.gather(*map(read, range(STREAMS)))
        return STREAMS * tokens / (time.perf_counter() - started)


def token_rate(ways: dict[str, str], model: str, gateway: psutil.Process, tokens: int) -> dict[str, Any]:
    rates: dict[str, list[float]] = {way: [] for way in ways}
    before_s = sum(gateway.cpu_times()[:2])
    for number in range(ROUNDS):
        for way in sorted(ways, reverse=number % 2 == 1):
            rates[way].append(asyncio.run(tokens_per_s(ways[way], model, tokens)))
    return {
        "ratio": round(statistics.mean(rates["gateway"]) / statistics.mean(rates["direct"]), 3),
        "tokens_per_s": {way: [round(rate) for rate in rounds] for way, rounds in rates.items()},
        "gateway_cpu_us_per_token": round((sum(gateway.cpu_times()[:2]) - before_s) * 1e6 / ROUNDS / STREAMS / tokens),
    }


def send(served: Served, body: dict[str, Any]) -> socket.socket:
    """And read nothing."""
    link, data = socket.socket(), json.dumps({"model": served.model, "stream": True, **body}).encode()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.connect(("127.0.0.1", int(served.listen.rpartition(":")[2])))
    link.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data))
    return link


def resident_mib(process: psutil.Process) -> int:
    return round(process.memory_info().rss / MIB)


def under_strain(served: Served, gateway: psutil.Process) -> dict[str, int]:
    sizes_mib = {"after_the_streams": resident_mib(gateway)}
    with send(served, {"prompt": [3], "max_tokens": 2000, "ignore_eos": True, "logprobs": 200}):
        time.sleep(20)
        sizes_mib["with_a_client_that_does_not_read"] = resident_mib(gateway)
    served.cli("restart", "--no-wait")
    eventually(lambda: served.json("status")["state"] == "restarting")
    links = [send(served, {"prompt": "w" * HELD_BYTES}) for _ in range(HELD)]
    held = eventually(lambda: (view := served.json("status")["gateway"])["held_requests"] == HELD and view)
    sizes_mib |= {"with_held_requests": resident_mib(gateway), "their_bodies": held["kept_bytes"] // MIB}
    for link in links:
        link.close()
    return sizes_mib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--engine", choices=DENSE, default="sglang", help="on a GPU; a CPU runs SGLang")
    options = parser.parse_args()
    on_gpu, folder = options.device == "cuda", new_folder("gateway")
    if on_gpu:
        setup = DENSE[options.engine]
        config = Setup(setup.engine, models.llama_8b, setup.args, context_tokens=2048, max_requests=STREAMS).config()
    else:
        flags = [f"--max-running-requests={STREAMS}"]
        config = streams.config("sglang", device_config("sglang", "cpu")["model"], folder, engine_args=flags)
    with Served(folder, config | {"memory": {"floor": "1GiB", "kv": "64k tokens", "probe": False}}) as served:
        ways = {"gateway": served.ready().listen, "direct": streams.engine_address(served)}
        gateway = psutil.Process(served.json("status")["gateway"]["pid"])
        one_token = {"model": served.model, "prompt": [3, 4], "max_tokens": 1, "stream": True}
        asyncio.run(tokens_per_s(ways["gateway"], served.model, 4))
        result = {
            "added_ms": {
                "models": asyncio.run(added_ms(ways, "/v1/models", None, 2000)),
                "one_token": asyncio.run(added_ms(ways, "/v1/completions", one_token, 500)),
            },
            "token_rate": token_rate(ways, served.model, gateway, 128 if on_gpu else 32),
        }
        if not on_gpu:
            (folder / "slow").touch()
            result["token_rate_with_sleeping_steps"] = token_rate(ways, served.model, gateway, 32)
            (folder / "slow").unlink()
        publish("gateway", result, quiet=True)
        result["resident_mib"] = under_strain(served, gateway)
    publish("gateway", result)


if __name__ == "__main__":
    main()
