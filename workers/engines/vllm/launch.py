"""vLLM's command line and its environment."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tidegate.adapters.messages import Knobs
from tidegate.workers.engines.base import Engine, InstallStep
from tidegate.workers.engines.model import ModelShape
from tidegate.workers.engines.vllm.layout import objections
from tidegate.workers.spec import LaunchError, LaunchSpec, Layout

_CHECK_ONLY = "Tidegate can check a layout for vLLM, but serves on SGLang only"


class Vllm(Engine):
    name = "vllm"
    ready_path = "/health"
    rank_tag = re.compile(r"\S*\(Worker_TP(\d+)")
    reserved_flags: Mapping[str, str] = {}
    reserved_env: Mapping[str, str] = {}

    def install_steps(self, device: str) -> Sequence[InstallStep]:
        raise LaunchError(_CHECK_ONLY)

    def objections(self, model: ModelShape, layout: Layout, device: str | None) -> Iterator[str]:
        return objections(model, layout, device)

    def arguments(self, spec: LaunchSpec) -> list[str]:
        raise LaunchError(_CHECK_ONLY)

    def default_env(self, spec: LaunchSpec, scratch: Path) -> dict[str, str]:
        raise LaunchError(_CHECK_ONLY)

    def deliver(self, spec: LaunchSpec, env: Mapping[str, str], knobs: Knobs, timeout_s: float) -> None:
        raise LaunchError(_CHECK_ONLY)
