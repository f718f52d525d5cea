"""What the worker and the controller know of each engine from the outside."""

from tidegate.workers.engines.base import Engine
from tidegate.workers.engines.sglang.launch import SGLang
from tidegate.workers.engines.vllm.launch import Vllm

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (SGLang(), Vllm())}
