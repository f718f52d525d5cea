"""An engine's `--config` file, as the flags that it stands for."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tidegate.controller.config.recipes.document import Document, as_list
from tidegate.controller.config.recipes.findings import Findings
from tidegate.controller.config.recipes.keys import has_secret_name
from tidegate.controller.config.recipes.text import Reference, Word

# vLLM turns `false` into --no-FLAG where there is one. For these, that is not its default.
_ON_BY_DEFAULT = re.compile(r"enable.(prefix.caching|chunked.prefill|log.deltas)|async.scheduling|use.tqdm.on.load")


def flags_of(document: Document, engine: str, findings: Findings) -> list[Word]:
    words = []
    for key, value in document.typed.items():
        place = document.place(key)
        texts = list(as_flag(f"--{key}", value, engine))
        if not texts:
            findings.remark(f"{place}: {key} is off or empty, so it gives no flag")
        words += [Word(text, place) for text in texts]
    return words


def as_flag(flag: str, value: Any, engine: str) -> Iterator[str]:
    if value is False:
        if engine == "vllm" and _ON_BY_DEFAULT.fullmatch(flag[2:]):
            yield f"--no-{flag[2:]}"
    elif has_secret_name(flag) and (variable := re.fullmatch(r"\$\{([A-Za-z_]\w*)\}", str(value))):
        yield from (flag, Reference(variable[1]).mark)
    elif value is not None and value != []:
        yield flag
        if value is not True:
            yield from map(as_text, as_list(value))


def as_text(value: Any) -> str:
    return json.dumps(value, default=str, skipkeys=True) if isinstance(value, dict | list) else str(value)
