"""Holds that last: one from the engine's own leak, and one from a neighbour. The memory is really taken."""

import time

import yaml

from benchmarks.fault_soak.soak import Faults, Soak, Status, seconds_since
from benchmarks.harness import GIB
from tests.support.faults import injected
from tests.support.serve import eventually
from tidegate.controller.replica.leaks import BASELINE_S, HELD_FOR_S

LIMIT_BYTES = 3 * GIB  # of each rank, with its floor
NEIGHBOUR_BYTES = 4 * GIB


def faults(soak: Soak) -> Faults:
    served = soak.served

    def is_held() -> bool:
        return bool(served.json("status")["held"])

    def leak_events() -> list[str]:
        return [event["message"] for event in served.json("events")["events"] if "has leaked" in event["message"]]

    def apply_memory(**settings: object) -> None:
        config = yaml.safe_load((served.folder / "tidegate.yaml").read_text())
        (new := served.folder / "new.yaml").write_text(yaml.safe_dump(config | {"memory": config["memory"] | settings}))
        applied = served.cli("apply", new)
        assert applied.returncode == 0, applied.stderr

    def leak(_: Status) -> None:
        """Under a limit the leak stays small, and whatever else runs on the host has no part in the hold."""
        apply_memory(limit=LIMIT_BYTES)
        before = soak.await_turn(time.monotonic() + BASELINE_S)
        assert not before["held"]

        with injected(served, leak=f"{before['ranks'][1]['pid']} {LIMIT_BYTES}"):
            eventually(is_held, every_s=1)
            held_at = time.monotonic()
            time.sleep(3)  # or what the rank can still release would end the hold
        (reason,) = eventually(leak_events, 2 * HELD_FOR_S, every_s=1)
        soak.result["leak"] = {"drain_after_hold_s": seconds_since(held_at), "why": reason}
        after = soak.await_turn()
        assert "finishing the running requests" in reason and "beside rank 1" in reason, reason
        assert after["generation"] == before["generation"] + 1 and not after["held"]
        apply_memory()

    def crowd(before: Status) -> None:
        free_at = time.monotonic()

        def has_been_held_long() -> bool:
            nonlocal free_at
            if not is_held():
                free_at = time.monotonic()
            return time.monotonic() - free_at > 1.5 * HELD_FOR_S

        with served.squeezed(NEIGHBOUR_BYTES):
            eventually(has_been_held_long, 4 * HELD_FOR_S, every_s=1)
            soak.result["held_by_a_neighbour_s"] = seconds_since(free_at)
        served.set("floor_bytes=auto")
        eventually(lambda: not is_held(), every_s=1)
        assert served.json("status")["generation"] == before["generation"]

    return {"a rank leaks": leak, "a neighbour takes the memory": crowd}
