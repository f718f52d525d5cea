"""Streams of many kinds, read with the official client from the tiny chat model."""

import contextlib
import functools
import json
import re
import shutil
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import openai

from tests.support import vllm_builds
from tests.support.serve import IN_ENGINE, engine_of, eventually
from tidegate.adapters.protocol import notes
from tidegate.workers.gateway.stream import Stream

END_OF_THINKING = 509
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
WORD = {"type": "string", "enum": ["ebbe und flüt " * 3, "\U0001f30a" * 10]}
SCHEMA = {"type": "object", "properties": {"a": WORD, "b": WORD}, "required": ["a", "b"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "note", "strict": True, "parameters": SCHEMA}}]
EMOJI = "[\U0001f600-\U0001f60f]{24}"  # four tokens each

_OF_ENGINE = {
    "sglang": (
        "sglang.srt.model_executor.model_runner",
        "--reasoning-parser qwen3 --tool-call-parser qwen --enable-cache-report",
    ),
    "vllm": (
        "vllm.v1.worker.gpu_worker",
        "--reasoning-parser deepseek_r1 --tool-call-parser hermes --enable-auto-tool-choice "
        "--enable-prompt-tokens-details",
    ),
}


def config(engine, model, folder, **more):
    """With the adapter for faults."""
    shutil.copy(IN_ENGINE / "step_faults.py", folder)
    module, flags = _OF_ENGINE[engine]
    return {
        "engine": engine,
        "model": model,
        "device": "cpu",
        "engine_args": flags,
        "adapters": [{"file": "step_faults.py", "module": module}],
        "memory": {"floor": "1GiB", "kv": "16384 tokens", "probe": False},
        "max_context_tokens": 2048,
        **({"python": vllm_builds.cpu_python()} if engine == "vllm" and "python" not in more else {}),
        **more,
        "env": {"FAULT_FOLDER": str(folder), **more.get("env", {})},
    }


def with_overlap(folder):
    """Return the variables under which SGLang launches a step while the last one runs, as it does on a GPU."""
    flag = "--disable-overlap-schedule"
    (folder / "sitecustomize.py").write_text(
        f"import sys; sys.argv[:] = [word for word in sys.argv if word != {flag!r}]"
    )
    return {"PYTHONPATH": str(folder)}


def requests(engine, count=32):
    """By kind, one after the other."""
    emoji = {"regex": EMOJI} if engine == "sglang" else {"structured_outputs": {"regex": EMOJI}}
    kinds = [
        {"prompt": ""},
        {"extra_body": NO_THINKING, "logprobs": True, "top_logprobs": 2},
        {"extra_body": {}},
        {"extra_body": NO_THINKING, "tools": TOOLS, "tool_choice": "required", "max_tokens": 200},
        {"prompt": "</think>", "extra_body": emoji},  # vLLM applies a grammar only after reasoning
        {"extra_body": {}, "logit_bias": {str(END_OF_THINKING): 5}},
        {"prompt": "", "frequency_penalty": 1.0, "logprobs": 1},
        {
            "extra_body": NO_THINKING,
            "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}},
        },
    ]
    for number in range(count):
        kind, text = kinds[number % len(kinds)], f"number {number} says {'tide ' * number}"
        asked = (
            {"prompt": text + kind["prompt"]} if "prompt" in kind else {"messages": [{"role": "user", "content": text}]}
        )
        yield {"max_tokens": 120, "temperature": 0, **kind, **asked}


@dataclass
class Read:
    """What a client has got."""

    text: str = ""
    reasoning: str = ""
    calls: dict = field(default_factory=dict)
    scored_tokens: list = field(default_factory=list)
    finishes: list = field(default_factory=list)
    usage: tuple = ()
    roles: int = 0
    logprobs: list = field(default_factory=list, compare=False)
    ids: set = field(default_factory=set, compare=False)
    events: int = field(default=0, compare=False)

    def take(self, chunk):
        self.ids.add(chunk.id)
        self.events += 1
        if chunk.usage:
            self.usage = chunk.usage.prompt_tokens, chunk.usage.completion_tokens
        for choice in chunk.choices:
            self.finishes += filter(None, [choice.finish_reason])
            if hasattr(choice, "text"):
                self.text += choice.text
                self.scored_tokens += choice.logprobs.tokens if choice.logprobs else ()
                self.logprobs += choice.logprobs.token_logprobs if choice.logprobs else ()
            else:
                self._take_delta(choice.delta, (choice.logprobs and choice.logprobs.content) or ())

    def _take_delta(self, delta, scored):
        # Whether SGLang's parser passes on the text after a call depends on how a busy server has joined the tokens.
        self.text += "" if self.calls else delta.content or ""
        self.roles += bool(delta.role)
        self.reasoning += getattr(delta, "reasoning", None) or getattr(delta, "reasoning_content", None) or ""
        self.scored_tokens += [score.token for score in scored]
        self.logprobs += [score.logprob for score in scored]
        for call in delta.tool_calls or ():
            self.calls[call.index] = (
                self.calls.get(call.index, "") + (call.function.name or "") + (call.function.arguments or "")
            )


def client(served, key="none"):
    return openai.OpenAI(base_url=f"http://{served.listen}/v1", api_key=key, max_retries=0, timeout=400)


def read(official, model, request, into=None):
    into = into or Read()
    route = official.completions if "prompt" in request else official.chat.completions
    for chunk in route.create(model=model, stream=True, stream_options={"include_usage": True}, **request):
        into.take(chunk)
    return into


@contextlib.contextmanager
def reading(served, asked):
    """Yields once every stream is under way, with the steps slowed until the block ends. The list fills at its end."""
    reads = [Read() for _ in asked]
    (slow := served.folder / "slow").touch()
    with client(served) as official, ThreadPoolExecutor(len(asked)) as pool:
        try:
            running = [pool.submit(read, official, served.model, *pair) for pair in zip(asked, reads, strict=True)]
            eventually(lambda: all(so_far.events >= 4 for so_far in reads) or any(run.done() for run in running), 120)
            assert not [run.result() for run in running if run.done()]
            yield reads
        finally:
            slow.unlink()
        for run in running:
            run.result()


def undisturbed(served, asked):
    with client(served) as official, ThreadPoolExecutor(len(asked)) as pool:
        return list(pool.map(lambda request: read(official, served.model, request), asked))


def engine_address(served):
    """Behind the gateway."""
    engine = engine_of(served.json("status")["ranks"][0]["pid"])
    words = (word for process in engine for word in process.cmdline())
    return "127.0.0.1:" + next(word for word in words if word.startswith("--port=")).partition("=")[2]


def on_the_wire(address, model, request, journal=b""):
    """What the engine sends the gateway, as a list of notes and events."""
    body = {"model": model, "stream": True, "stream_options": {"include_usage": True}, **request}
    body |= body.pop("extra_body", {})
    url = f"http://{address}/v1/{'' if 'prompt' in request else 'chat/'}completions"
    headers = {"Content-Type": "application/json", notes.HEADER: len(journal)}
    with urllib.request.urlopen(urllib.request.Request(url, journal + json.dumps(body).encode(), headers)) as answer:
        return re.findall(rb"(?s).*?\n\n", answer.read())


def resumed(address, model, request, wire):
    """What a client reads if the first generation has sent only that, or all of it."""
    stream, got = Stream(), Read()
    events = stream.feed(b"".join(wire))
    if b"[DONE]" not in wire[-1]:
        stream.begin()
        events += stream.feed(b"".join(on_the_wire(address, model, request, bytes(stream.journal))))
    kind = openai.types.Completion if "prompt" in request else openai.types.chat.ChatCompletionChunk
    for line in (events + stream.finish()).split(b"\n\n")[:-2]:
        got.take(kind.construct(**json.loads(line[5:])))
    return got


def wrongly_resumed(served, asked, expected):
    """Each stream is cut at its first and last events, and at some between."""
    address, wrong = engine_address(served), {}
    with ThreadPoolExecutor(16) as pool:
        for kind, request in enumerate(asked):
            wire = on_the_wire(address, served.model, request)
            cuts = [wire[: at + 1] for at, event in enumerate(wire) if event.startswith(b"data:")]
            cuts = cuts[:3] + cuts[3:-3:11] + cuts[-3:]
            reads = pool.map(functools.partial(resumed, address, served.model, request), cuts)
            wrong |= {(kind, at): got for at, got in enumerate(reads) if got != expected[kind]}
    return wrong
