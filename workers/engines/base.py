"""The seam between Tidegate and an engine's launcher."""

import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tidegate.adapters.access import keys
from tidegate.adapters.protocol.levers import SCHEDULING, Lacks, Lever, Levers
from tidegate.adapters.protocol.messages import Knobs
from tidegate.adapters.protocol.settings import rank_number
from tidegate.workers.engines.flags import Options, has_any, listed_after, means, values_of, with_values, without
from tidegate.workers.engines.model import ModelShape
from tidegate.workers.node import network
from tidegate.workers.spec import Address, LaunchSpec, Layout

OWN_SIZING = "with `memory.mode: guard` the engine takes it"
OWN_TLS = "it talks plain HTTP to the engine; set `gateway.tls`"
OWN_FRACTION = "set `memory.fraction`"
_PLACE = re.compile(r"(?<!MOE)[ _]([DPT]P)(\d+)")
_READY_S = 4  # an older SGLang generates a token for its answer


@dataclass(frozen=True)
class InstallStep:
    title: str
    arguments: tuple[str, ...]  # for `pip install`


class Engine(ABC):
    name: str  # also its import name
    ready_paths: tuple[str, ...]  # the later ones are for builds that lack the first
    rank_tag: re.Pattern[str]  # the start of a line of its log that names a rank
    kv_pin_unit: str  # the one of `tokens` and `bytes` in which it can be told the size of its own cache
    reserved_flags: Mapping[str, str]  # groups of flags, each with what to do instead
    sizing_flags: Mapping[str, str]  # the same, while Tidegate sizes the KV cache
    not_with_disk: Mapping[str, str]  # the same, with `prefix_cache.disk`
    sizing_env: Mapping[str, str]
    scheduling_flags: Mapping[str, Levers]  # groups of flags, or of FLAG=VALUE, each with the levers that give way
    address_variable: str  # where a node is told its own address
    api_key_variable: str | None = None  # where it looks for a key if it has no flag for one
    requests_flag: str  # for the most requests that run at once
    fraction_flag: str  # the spellings of the one that `memory.fraction` stands for
    usual_chunk_tokens: int  # its own default on a large GPU
    logits_bytes: int  # its own budget for a tile of an indexer's logits
    takes_unbounded_logits: bool
    server_flags: str  # they shape requests and answers, and bear on no weight, cached block, step or canary
    flags_that_move_weights: Mapping[str, str]  # each with the feature that it turns on
    streamed_families: tuple[str, ...] = ()  # the models whose indexer the `indexer` adapter streams

    @abstractmethod
    def install_steps(self, device: str) -> Sequence[InstallStep]: ...

    def layout(self, stated: Layout, engine_args: Sequence[str]) -> Layout:
        """Return what the engine makes of `parallel`, beside those flags."""
        return stated

    @abstractmethod
    def layout_flags(self, layout: Layout) -> Mapping[str, object]:
        """Return groups of reserved flags, each with the value that the engine runs with."""

    def bars(self, layout: Layout) -> Lacks:
        """Return the levers that no build has in this layout."""
        if layout.pp == layout.dp == 1:
            return {}
        kind = "pipeline" if layout.pp > 1 else "data parallel"
        barred = (Lever.KV, Lever.PROBE, Lever.HOLDS, Lever.RESIZE)
        unpaced = SCHEDULING if layout.pp > 1 or layout.dp_within_tp else ()
        return {
            **dict.fromkeys(barred, f"a {kind} layout is not probed or budgeted"),
            **dict.fromkeys(unpaced, "this layout has several batches in flight at once"),
        }

    def overridden(self, engine_args: Sequence[str]) -> Lacks:
        """Return the levers that give way to the operator's own scheduling flags."""
        lacks: dict[Lever, str] = {}
        for given, value in with_values(engine_args):
            for flags, levers in self.scheduling_flags.items():
                for flag, _, only_value in (word.partition("=") for word in flags.split()):
                    if means(given, flag) and only_value in ("", value):
                        lacks |= dict.fromkeys(levers, f"your {flag} decides")
        return lacks

    @abstractmethod
    def objections(self, model: ModelShape, layout: Layout, options: Options) -> Iterator[str]:
        """Yield why the engine would refuse this layout, or compute wrong results with it."""

    def disk_objections(self, layout: Layout, engine_args: Sequence[str]) -> Iterator[str]:
        """Yield why `prefix_cache.disk` cannot be had. What depends on the model is found at boot."""
        yield from layout.objections_to_reuse()
        for flags, reason in self.not_with_disk.items():
            yield from (f"it clashes with {flag}: {reason}" for flag in flags.split() if has_any(flag, engine_args))

    @abstractmethod
    def arguments(self, spec: LaunchSpec) -> list[str]:
        """Return the launcher's command line, after the interpreter."""

    @abstractmethod
    def default_env(self, spec: LaunchSpec, scratch: Path) -> dict[str, str]:
        """Return variables that the node's and the operator's own override."""

    def rank_args(self, engine_args: Sequence[str]) -> list[str]:
        """Return the arguments without those that only concern the HTTP server."""
        return without(self.server_flags, engine_args)

    def api_keys(self, engine_args: Sequence[str], env: Mapping[str, str]) -> tuple[str, ...]:
        """Return the keys that an engine started with these accepts from clients. With none, it is open."""
        return keys.accepted(listed_after(keys.FLAG, engine_args), env, self.api_key_variable)

    def admin_keys(self, env: Mapping[str, str]) -> tuple[str, ...]:
        """Return the operator's further keys, which open only the engine's admin routes."""
        return ()

    def access_env(self, spec: LaunchSpec) -> dict[str, str]:
        """Return the variables from which the engine's processes learn their keys, and the port that these are for."""
        env = {keys.PORT_VARIABLE: str(spec.listen.port)}
        if stated_keys := listed_after(keys.FLAG, spec.engine_args):
            env[keys.STATED_VARIABLE] = json.dumps(stated_keys)
        if spec.needs_key:
            env[keys.GENERATED_VARIABLE] = secrets.token_hex()
        return env

    @abstractmethod
    def front_end_problem(self, env: Mapping[str, str], has_key: bool) -> str | None:
        """Say why Tidegate cannot work with the HTTP server that these variables choose."""

    @abstractmethod
    def deliver(self, spec: LaunchSpec, env: Mapping[str, str], knobs: Knobs, timeout_s: float) -> None:
        """Hand the knobs to the running engine in such a way that all ranks take them at the same step."""

    def ready_url(self, listen: Address) -> str:
        """Return the URL as seen from the first node."""
        return f"http://{listen.reachable()}{self.ready_paths[0]}"

    def is_ready(self, listen: Address) -> bool:
        return any(network.answers(f"http://{listen.reachable()}{path}", _READY_S) for path in self.ready_paths)

    def rank_of(self, log_line: str, layout: Layout) -> int | None:
        tag = self.rank_tag.match(log_line)
        places = dict(_PLACE.findall(tag[0])) if tag else {}
        if not places:
            return None
        return rank_number(layout.grid, *(int(places.get(kind, 0)) for kind in ("DP", "PP", "TP")))

    def stated_requests(self, engine_args: Sequence[str]) -> int:
        """Return the most requests that the operator lets run at once, or 0 if that is left to the engine."""
        return max((int(value) for value in values_of(self.requests_flag, engine_args) if value.isdecimal()), default=0)

    def clashes(self, engine_args: Sequence[str], layout: Layout, sizes_kv: bool = True) -> Iterator[str]:
        """Yield a problem for each reserved flag. A flag that only repeats the layout is no clash."""
        sizing = {flags: f"{text}; {OWN_SIZING}" for flags, text in self.sizing_flags.items()}
        reserved = {**self.reserved_flags, **(sizing if sizes_kv else {})}
        advice = {flag: text for flags, text in reserved.items() for flag in flags.split()}
        agreed = {flag: str(value) for flags, value in self.layout_flags(layout).items() for flag in flags.split()}
        for given, value in with_values(engine_args):
            flag = min((name for name in advice if means(given, name)), key=len, default=None)
            if flag and (value is None or agreed.get(flag) != value):
                yield f"{given} clashes with Tidegate: {advice[flag]}"
