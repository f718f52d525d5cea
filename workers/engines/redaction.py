"""Take all that could be a client's text out of an engine's output. Pure.

The engines log prompts, answers, token ids, schemas and tool calls: with request logging, in validation errors, in
their tool parsers' warnings, and in the message of any exception. No list of those places would stay complete. So a
line is kept only as far as it is made of known pieces, none of which has room for free text.
"""

import builtins
import itertools
import re
from collections.abc import Iterable, Iterator

from tidegate.adapters.nans.ladder import RESTART_CAUSE

LEFT_OUT = "[left out]"

_PACKAGES = "sglang|sgl_kernel|vllm|torch|triton|flashinfer|deep_gemm|tilelang|transformers|tidegate|zmq|uvicorn"
_BUILT_IN_ERRORS = "|".join(name for name in dir(builtins) if name.endswith(("Error", "Exception", "Interrupt")))
_NUMBER = r"\d[\d,]*(?:\.\d+)?"
_SIZE = rf"{_NUMBER} (?:bytes|[KMGT]iB)"
_FIGURES = rf"(?:,? [#A-Za-z][\w ()/%-]{{0,40}}: (?:{_NUMBER}|True|False)(?:%| tokens/s| tokens| reqs)?)*"

_TAGS = (
    r"\x1b\[[\d;]*m",
    r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:[.,]\d+)?(?: [A-Z_]+\d+)*\]",  # SGLang's
    r"\((?:APIServer|ApiServer|EngineCore|Worker)(?:_[A-Z]*\d+)* pid=\d+\)",  # vLLM's, as is the next
    r"(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)(?: \d\d-\d\d \d\d:\d\d:\d\d \[[\w./]+\.py:\d+\]|:)",
    r"\[(?:rank|Rank )\d+\]",
    r"\[[IWEF]\d{3,4} [\d:.]+ \w+\.cpp:\d+\]",
)
_STATISTICS = (
    rf"(?:Prefill|Decode) batch(?: \[\d+\])?\.?{_FIGURES}",
    rf"(?:Engine \d+|SpecDecoding metrics):{_FIGURES}",
    r'[\da-f.:]+:\d+ - "[A-Z]{3,7} /[a-z\d_/]{0,40} HTTP/[\d.]+" \d{3}(?: [A-Z][A-Za-z]+){0,3}',
)
_TRACEBACKS = (
    r"Traceback \(most recent call last\)",
    r"During handling of the above exception, another exception occurred",
    r"The above exception was the direct cause of the following exception",
    rf'File "[\w./+-]*/(?:{_PACKAGES}|lib/python3\.\d+)/[\w./+-]+\.py", line \d+,? in [\w<>]+',
    rf"(?:{_BUILT_IN_ERRORS}|OutOfMemoryError|AcceleratorError|DistBackendError|EngineDeadError)\b",
    rf"(?:{_PACKAGES})(?:\.\w+)+(?:Error|Exception)\b",
    r"(?:Scheduler|TokenizerManager|DetokenizerManager) hit an exception",
    r"EngineCore encountered (?:a fatal error|an issue)|WorkerProc hit an exception",
    r"Fatal Python error: (?:Segmentation fault|Aborted|Bus error|Illegal instruction)",
    r"terminate called|what\(\)",
)
_FAULTS = (
    rf"CUDA out of memory\. Tried to allocate {_SIZE}"
    rf"(?:\. GPU \d+ has a total capacity of {_SIZE} of which {_SIZE} is free)?",
    r"(?:Triton Error \[CUDA\]|CUDA error|CUDA driver error|NCCL error|NCCL WARN)",
    r"out of memory|an illegal (?:memory access|instruction) was encountered|device-side assert triggered",
    r"unspecified launch failure|misaligned address|uncorrectable ECC error encountered|invalid argument",
    r"unhandled (?:cuda|system) error|remote process exited or there was a network error",
    r"(?:CUBLAS|CUDNN)_STATUS_[A-Z_]+|CUDA_ERROR_[A-Z_]+",
    r"Watchdog caught collective operation timeout|Connection (?:closed|reset) by peer",
)
# What Tidegate says of a failure, around the engine's words.
_CAUSES = (
    re.escape(RESTART_CAUSE),
    r"its process \(pid \d+\) ended",
    r"the engine (?:exited with status \d+|was killed by signal \d+ \([A-Za-z ]{1,30}\))",
    r"it has (?:sent no reading|made no progress|been compiling) for [\d.]+ s(?: \(\w+_timeout_s\))?",
    r"while it is not idle|as the kernel killed a process there for lack of memory",
    rf"(?:while its host had|just after rank \d+ had only) {_SIZE} available",
    rf"rank \d+ had {_SIZE} reserved and {_SIZE} available",
    rf"its last chunk was {_NUMBER} tokens on a prefix of {_NUMBER},? with -?{_SIZE} of headroom",
    r"launching again(?: in \d+ s)?|last error|The engine's last output",
    r"The whole log is in \S+/engine-\d+\.log on that node",
    r"--- generation \d+ starts at [\d :-]{19} ---",
)
_KNOWN_START = re.compile(rf"\s*(?:(?:{'|'.join((*_TAGS, *_STATISTICS, *_TRACEBACKS, *_FAULTS, *_CAUSES))})[\s.,:;]*)*")


def redact(line: str) -> str:
    """Cut the line where its first unknown piece begins."""
    known = _KNOWN_START.match(line)
    assert known is not None
    return line if known.end() == len(line) else known[0] + LEFT_OUT


def condense(lines: Iterable[str]) -> Iterator[str]:
    """Put a count in place of each run of redacted lines of which nothing is left."""
    for is_empty, run in itertools.groupby(lines, key=lambda line: line.strip() == LEFT_OUT):
        run_lines = list(run)
        if is_empty and len(run_lines) > 1:
            yield f"[{len(run_lines)} lines left out]"
        else:
            yield from run_lines
