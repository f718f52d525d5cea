"""The seam between Tidegate and an engine's launcher."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tidegate.adapters.protocol.messages import Knobs
from tidegate.workers.engines.flags import Options, means, values_of, with_values
from tidegate.workers.engines.model import ModelShape
from tidegate.workers.spec import Address, LaunchSpec, Layout


@dataclass(frozen=True)
class InstallStep:
    title: str
    arguments: tuple[str, ...]  # for `pip install`


class Engine(ABC):
    name: str  # also its import name
    ready_path: str
    rank_tag: re.Pattern[str]  # how a line of its log names a rank
    reserved_flags: Mapping[str, str]  # groups of flags, each with what to do instead
    sizing_flags: Mapping[str, str]  # the same, while Tidegate sizes the KV cache
    sizing_env: Mapping[str, str]
    address_variable: str  # where a node is told its own address
    requests_flag: str  # for the most requests that run at once
    usual_chunk_tokens: int  # its own default on a large GPU
    logits_bytes: int  # its own budget for a tile of an indexer's logits
    takes_unbounded_logits: bool
    streamed_families: tuple[str, ...] = ()  # the models whose indexer the `indexer` adapter streams

    @abstractmethod
    def install_steps(self, device: str) -> Sequence[InstallStep]: ...

    def layout(self, stated: Layout, engine_args: Sequence[str]) -> Layout:
        """What the engine makes of `parallel`, beside those flags."""
        return stated

    @abstractmethod
    def layout_flags(self, layout: Layout) -> Mapping[str, object]:
        """Groups of reserved flags, each with the value that the engine runs with."""

    @abstractmethod
    def objections(self, model: ModelShape, layout: Layout, options: Options) -> Iterator[str]:
        """Why the engine would refuse this layout, or compute wrong results with it."""

    @abstractmethod
    def arguments(self, spec: LaunchSpec) -> list[str]:
        """The launcher's command line, after the interpreter."""

    @abstractmethod
    def default_env(self, spec: LaunchSpec, scratch: Path) -> dict[str, str]:
        """Variables that the node's and the operator's own override."""

    @abstractmethod
    def deliver(self, spec: LaunchSpec, env: Mapping[str, str], knobs: Knobs, timeout_s: float) -> None:
        """Hand the knobs to the running engine in such a way that all ranks take them at the same step."""

    def ready_url(self, listen: Address) -> str:
        """As seen from the first node."""
        return f"http://{listen.reachable()}{self.ready_path}"

    def rank_of(self, log_line: str) -> int | None:
        match = self.rank_tag.match(log_line)
        return int(match[1]) if match else None

    def stated_requests(self, engine_args: Sequence[str]) -> int:
        """The most that the operator lets run at once. 0 if that is left to the engine."""
        return max((int(value) for value in values_of(self.requests_flag, engine_args) if value.isdecimal()), default=0)

    def clashes(self, engine_args: Sequence[str], layout: Layout, sizes_kv: bool = True) -> Iterator[str]:
        """A flag that only repeats the layout is none."""
        reserved = {**self.reserved_flags, **(self.sizing_flags if sizes_kv else {})}
        advice = {flag: text for flags, text in reserved.items() for flag in flags.split()}
        agreed = {flag: str(value) for flags, value in self.layout_flags(layout).items() for flag in flags.split()}
        for given, value in with_values(engine_args):
            flag = min((name for name in advice if means(given, name)), key=len, default=None)
            if flag and (value is None or agreed.get(flag) != value):
                yield f"{given} clashes with Tidegate: {advice[flag]}"
