"""All that the preflight asks of the engine's interpreter. It asks once, since each container runs its setup first."""

import dataclasses
import importlib.metadata
import importlib.util
import json
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tidegate.adapters.memory.host import host_pool
from tidegate.workers.engines.inside import hub, weights
from tidegate.workers.engines.inside.stamps import Stamps
from tidegate.workers.node import devices, nccl

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:\w+)?")
_SETTING = re.compile(r"NCCL_\w+|MAX_JOBS|TORCHINDUCTOR_COMPILE_THREADS")


@dataclass(frozen=True)
class Question:
    engine: str
    model: str
    revision: str | None
    download_dir: str | None
    loads_its_own_way: bool
    other_models: list[tuple[str, str | None]]  # words of the flags that may name a draft model, with their revisions
    values: list[str]  # of all flags
    device: str
    container_started_ns: int | None  # None on the host


@dataclass
class Answer:
    has_engine: bool = False
    version: str | None = None  # a source checkout on the path has none
    gpus: list[int] | None = None  # the fields of `devices.Gpus`
    survey: list[Any] = field(default_factory=list)  # the fields of `weights.Weights`
    files_bytes: int = 0  # of the weights, with a draft model's; 0 if that is not known
    cgroup_available_bytes: int | None = None
    settings: dict[str, str] = field(default_factory=dict)  # of NCCL and the compilers
    origin: dict[str, str] = field(default_factory=dict)  # as in `spec.Origin`, and so are the next three
    doubts: list[str] = field(default_factory=list)
    hub_written_ns: int = 0
    named_files: str = ""


def look(question: Question) -> Answer:
    package = importlib.util.find_spec(question.engine)
    folders = list(package.submodule_search_locations or ()) if package else []
    answer = Answer(
        has_engine=package is not None,
        version=next((build.version for build in importlib.metadata.distributions(name=question.engine)), None),
        settings={name: value for name, value in nccl.settings(os.environ).items() if _SETTING.fullmatch(name)},
    )
    pool = host_pool()
    if pool.source == "cgroup":
        answer.cgroup_available_bytes = pool.available_bytes
    if question.device == "cuda" and (gpus := devices.gpus(os.environ)):
        answer.gpus = [gpus.count, gpus.integrated]
    if Path(question.model).is_absolute():
        answer.survey = list(weights.survey(Path(question.model), question.loads_its_own_way))
    elif _can_ask_hub():
        needs_weights = not question.loads_its_own_way
        answer.survey = [hub.offline_problem(question.model, question.revision, question.download_dir, needs_weights)]
    stamps = Stamps(question.container_started_ns)
    try:
        for name, revision in dict([*question.other_models, (question.model, question.revision)]).items():
            _add_model(answer, question, name, revision, stamps)
        answer.origin["the engine's build"] = stamps.of_build(folders)
        answer.named_files = stamps.digest(filter(os.path.isfile, question.values))
    except OSError as error:
        answer.doubts.append(f"the files cannot be compared: {error}")
    return answer


def _add_model(answer: Answer, question: Question, name: str, revision: str | None, stamps: Stamps) -> None:
    """A name that is neither a path nor on a hub, such as `ngram`, adds nothing."""
    is_on_hub = name == question.model or _HUB_NAME.fullmatch(name) or _is_cached(name, revision, question)
    if os.path.exists(name):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        survey = weights.survey(Path(name), own_loading=False)
        answer.files_bytes += survey.loaded_bytes or sum((survey.sizes or {}).values())
        answer.origin[f"a file of {name}"] = stamps.of_model(name)
    elif "://" in name or (is_on_hub and not _can_ask_hub()):
        answer.doubts.append(f"{name} comes from a store that Tidegate cannot ask")
    elif is_on_hub:
        current = hub.current_revision(name.partition(":")[0], revision, question.download_dir)
        answer.files_bytes += current.weights_bytes
        answer.hub_written_ns = max(answer.hub_written_ns, current.written_ns)
        if current.commit:
            answer.origin[f"the revision of {name}"] = current.commit
        else:
            answer.doubts.append(f"neither the hub nor its cache tells the revision of {name}")


def _is_cached(name: str, revision: str | None, question: Question) -> bool:
    """The hub's oldest models have no owner in their names, and only the cache tells those from other words."""
    return _can_ask_hub() and hub.is_cached(name, revision, question.download_dir)


def _can_ask_hub() -> bool:
    switches = (os.environ.get(f"{engine}_USE_MODELSCOPE", "").lower() for engine in ("VLLM", "SGLANG"))
    return {"1", "true"}.isdisjoint(switches) and importlib.util.find_spec("huggingface_hub") is not None


if __name__ == "__main__":
    print(f"\n{json.dumps(dataclasses.asdict(look(Question(**json.load(sys.stdin)))))}")
