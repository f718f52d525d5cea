"""Several clients at once: a stream, a long prompt, and shorter prompts that come while that is being computed."""

import contextlib
import json
import threading
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.support.serve import eventually, prompt_of
from tidegate.controller.admin import admin_pb2 as pb

COMPARED_TOKENS = 100  # of the stream


def events(endpoint, prompt, count, key=None, **more):
    """Yield the events of a greedy completion, each as it comes."""
    body = {"model": endpoint.model, "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
    data = json.dumps(body | {"stream": True} | more).encode()
    request = urllib.request.Request(f"http://{endpoint.listen}/v1/completions", data, headers)
    with urllib.request.urlopen(request, timeout=endpoint.timeout_s) as response:
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                assert "error" not in event, event
                yield event


@contextlib.contextmanager
def streaming(endpoint, prompt, count, key=None, **more):
    """Yield the list of a running stream's pieces of text, each with the time at which it came."""
    pieces, over = [], threading.Event()

    def read():
        for event in events(endpoint, prompt, count, key, **more):
            pieces.append((time.perf_counter(), event["choices"][0]["text"]))
            if over.is_set():
                break

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            eventually(lambda: len(pieces) > 2 or reader.done(), every_s=0.01)
            yield pieces
        finally:
            over.set()
        reader.result()


@contextlib.contextmanager
def smallest_chunks(served, share=0.2):
    """No chunk fits into this pause, so a prompt has the smallest ones whenever it is not alone."""
    with served.stub() as admin:
        admin.SetKnobs(pb.SetKnobsRequest(pin=pb.Knobs(max_pause_s=0.001, prefill_share=share)))
        yield admin
        admin.SetKnobs(pb.SetKnobsRequest(unpin=["max_pause_s", "prefill_share"]))


def prefill_steps(admin):
    return admin.GetStatus(pb.GetStatusRequest()).ranks[0].prefill_steps


@dataclass
class Outcome:
    ended: list[str]  # the prompts' names, in the order of their answers
    pieces_meanwhile: int  # of the stream, while the long prompt was being computed
    wrong: list[str]  # those whose tokens differ from what they get alone


def share_the_engine(served, key=None, long_tokens=6000, stream_tokens=3000, extras=None):
    """`extras` has further fields for some requests' bodies, by their names."""
    lengths = {"stream": 20, "long": long_tokens, "medium": 700, "short": 64}
    prompts = {name: prompt_of(length, name) for name, length in lengths.items()}
    ended, extras, salt = {}, extras or {}, uuid.uuid4().hex

    def answer(name, salt, count=4):
        text = served.complete(prompts[name], count, cache_salt=salt, **extras.get(name, {}))["choices"][0]["text"]
        ended.setdefault(name, time.perf_counter())
        return text.split()

    stream = streaming(served, prompts["stream"], stream_tokens, key, **extras.get("stream", {}))
    with smallest_chunks(served) as admin, stream as pieces, ThreadPoolExecutor() as pool:
        steps, answers = prefill_steps(admin), {"long": pool.submit(answer, "long", salt)}
        eventually(lambda: prefill_steps(admin) > steps + 2, every_s=0.02)
        first_piece = len(pieces)
        answers |= {name: pool.submit(answer, name, salt) for name in ("medium", "short")}
        shared = {name: future.result() for name, future in answers.items()}
        pieces_meanwhile = sum(at < ended["long"] for at, _ in pieces[first_piece:])
    order = sorted(ended, key=ended.get)
    shared["stream"] = "".join(text for _, text in pieces).split()[:COMPARED_TOKENS]
    wrong = [name for name, words in shared.items() if words != answer(name, f"alone-{salt}", len(words))]
    return Outcome(order, pieces_meanwhile, wrong)
