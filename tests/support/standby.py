"""What an operator sees of the standby."""

from tests.support.serve import eventually


def state(served):
    return (served.status_if_any() or {}).get("standby") or {}


def news(served, kind="standby"):
    return [event["message"] for event in served.json("events")["events"] if event["kind"] == kind]


def await_ready(served, timeout_s=240, is_full=True):
    """Return the ids of all processes, the standby's among them."""
    try:
        eventually(lambda: state(served).get("ready"), timeout_s, every_s=1)
    except AssertionError:
        raise AssertionError(f"no standby: {state(served)}, after {news(served)}") from None
    assert bool(state(served)["why_not_full"]) != is_full, news(served)
    return {process.pid for process in served.processes()}


def phases_s(served):
    return {phase["name"]: phase["seconds"] for phase in served.json("status")["boot_phases"]}
