"""One node's share of the next generation, started while this one serves. Its ranks wait at their first question."""

import dataclasses
import time
from pathlib import Path

from tidegate.workers.launch import Launch
from tidegate.workers.spec import LaunchError, LaunchSpec, Ports, StandbyView


class Standby:
    def __init__(self, serving: LaunchSpec, ports: Ports) -> None:
        """Start the launch that would follow an ordinary failure of the one that serves."""
        if serving.origin and serving.origin.doubts:  # so it could never be shown to be up to date
            raise LaunchError(serving.origin.doubts[0])
        spec = dataclasses.replace(
            serving.with_ports(ports),
            generation=serving.generation + 1,
            log_path=str(Path(serving.log_path).with_name(f"standby-{serving.node_rank}.log")),
            follows_wrong_answers=False,
            is_cold=False,
            weights=dataclasses.replace(serving.weights, adopts=not serving.weights.why_not),
            keep=dataclasses.replace(serving.keep, adopts=True),  # if the agent then holds a cache
        )
        self._started_ns = time.time_ns()
        self.launch = Launch(spec)

    def view(self) -> StandbyView:
        launch = self.launch
        launch.check()
        ranks = launch.rank_server.view(serving=False)
        if ranks.troubles:
            failure = launch.without_secrets(ranks.troubles[0]).failure
            return StandbyView(failure=f"{failure.cause}; its log is {launch.spec.log_path}")
        return StandbyView(is_ready=len(ranks.questions) == len(launch.spec.ranks))

    def objection(self, wanted: LaunchSpec) -> str:
        """Say why it may differ from a launch that starts now. Return nothing if it can stand in for that."""
        spec = self.launch.spec
        if failure := self.view().failure:
            return failure
        if wanted.is_cold or wanted.follows_wrong_answers or wanted.weights != spec.weights:
            return "this launch is to keep less than it was started for"
        if spec.origin is None or wanted.origin is None:
            return "the preflight has not found where its files come from"
        if change := wanted.origin.change_since(spec.origin, self._started_ns):
            return change
        if wanted.origin.named_files != spec.origin.named_files:
            return "a file that engine_args names has changed"
        if _settings(wanted) != _settings(spec):
            return "this launch has other settings"
        return ""


def _settings(spec: LaunchSpec) -> LaunchSpec:
    """Return all of the spec but what each launch has of its own, and what only the agent goes by."""
    return dataclasses.replace(
        spec.with_ports(Ports(0, 0)),
        generation=0,
        log_path="",
        origin=None,
        compiler_env={},
        keep=dataclasses.replace(spec.keep, adopts=False),
        ray_kills_at_bytes=None,
    )
