"""Faults that kill, freeze or restart a process."""

import time

import psutil
import yaml

from benchmarks.fault_soak.soak import STALL_S, Faults, Soak, Status
from tests.support.serve import agent_of, engine_of, eventually, launchers, named
from tidegate.workers.node import network


def faults(soak: Soak) -> Faults:
    served = soak.served

    def rank(now: Status, number: int) -> psutil.Process:
        return psutil.Process(now["ranks"][number]["pid"])

    def engine(now: Status) -> list[psutil.Process]:
        return engine_of(rank(now, 0).pid)

    def freeze_agent(now: Status) -> None:
        (agent := agent_of(rank(now, 0).pid)).suspend()
        time.sleep(STALL_S)
        agent.resume()

    def apply_what_does_not_boot(_: Status) -> None:
        config = yaml.safe_load((served.folder / "tidegate.yaml").read_text())
        (new := served.folder / "new.yaml").write_text(
            yaml.safe_dump(config | {"env": config["env"] | {"FAULT_AT_BOOT": 1}})
        )
        assert "the last one serves again" in served.cli("apply", new).stderr

    def kill_gateway(now: Status) -> None:
        soak.gateway_killed_at = started = time.monotonic()
        psutil.Process(now["gateway"]["pid"]).kill()
        eventually(lambda: network.answers(f"http://{served.listen}/v1/models", 10), every_s=0.01)
        soak.result["gateway_back_after_s"] = round(time.monotonic() - started, 2)

    return {
        "a rank is killed": lambda now: rank(now, 1).kill(),
        "the controller is killed": lambda now: psutil.Process(now["controller_pid"]).kill(),
        "a rank freezes": lambda now: rank(now, 0).suspend(),
        "the gateway is killed": kill_gateway,
        "an actor is killed": lambda _: named(served.processes(), "ray::Worker")[0].kill(),
        "the raylet is killed": lambda _: named(served.processes(), "raylet")[0].kill(),
        "the GCS is killed": lambda _: named(served.processes(), "gcs_server")[0].kill(),
        "restart": lambda _: served.cli("restart", "--no-wait"),
        "the engine's HTTP server is killed": lambda now: launchers(engine(now))[0].kill(),
        "the agent freezes": freeze_agent,
        "the detokenizer freezes": lambda now: next(p for p in engine(now) if "detoken" in str(p.cmdline())).suspend(),
        "an apply rolls back": apply_what_does_not_boot,
    }
