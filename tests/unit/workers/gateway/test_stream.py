import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidegate.adapters.protocol import notes
from tidegate.workers.gateway.stream import Diverged, Stream

PIECES = ["", 'say "id":"a"', "é", "\\", "\n\n", "😀", "end"]


def note(word):
    return notes.PREFIX + word + b"\n\n"


def event(generation, token, text, **more):
    call = {"id": f"call-{generation}-{token // 3}", "function": {"arguments": text}}
    chunk = {"id": f"chat-{generation}", "created": generation, "choices": [{"delta": {"tool_calls": [call]}, **more}]}
    return b"data: %s\n\n" % json.dumps(chunk, ensure_ascii=False).encode()


def generate(generation, journal, pieces=PIECES):
    played, wire = len(notes.read_journal(bytes(journal))), note(notes.BEGIN)
    for token, text in enumerate(pieces):
        if token >= played:
            wire += note(notes.LAST if text == "end" else notes.note_of(notes.Output(len(text), [token])))
        wire += event(generation, token, text)
    return wire + b"data: [DONE]\n\n"


@given(st.lists(st.integers(0, len(generate(1, b""))), max_size=4), st.integers(1, 200))
def test_wherever_it_is_cut_the_client_gets_each_piece_once_under_its_first_ids(cuts, size):
    stream, got = Stream(), b""
    for generation, cut in enumerate([*cuts, None], 1):
        assert stream.resumable and b" 6\n" not in stream.journal  # no request can go on from its last token
        wire = generate(generation, stream.journal)[:cut]
        stream.begin()
        got += b"".join(stream.feed(wire[start : start + size]) for start in range(0, len(wire), size))
    *events, done, _ = (got + stream.finish()).split(b"\n\n")
    chunks = [json.loads(event[5:]) for event in events]
    calls = [chunk["choices"][0]["delta"]["tool_calls"][0] for chunk in chunks]
    assert [call["function"]["arguments"] for call in calls] == PIECES and done == b"data: [DONE]"
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1 and len({call["id"] for call in calls}) == 3


def cut_after(events):
    stream = Stream()
    stream.feed(generate(1, b"", PIECES[:events]).removesuffix(b"data: [DONE]\n\n"))
    stream.begin()
    return stream


@pytest.mark.parametrize(
    ("wire", "message"),
    [
        (generate(2, b"0 0\n0 1\n", ["", "other", "x"]), "other text"),
        (event(2, 0, ""), "ended it before"),
        (b'data: {"error": {}}\n\ndata: [DONE]\n\n', "turned it down$"),
        (b'data: {"error": {"message": "It has \\"NaN\\""}}\n\ndata: [DONE]\n\n', 'turned it down: It has "NaN"'),
        (
            generate(2, b"0 0\n0 1\n", PIECES[:2])[:-14] + event(2, 2, "é", logprob=notes.PLACEHOLDER_LOGPROB),
            "logprobs",
        ),
    ],
)
def test_a_playback_that_is_not_what_the_client_has_is_never_passed_on(wire, message):
    stream = cut_after(2)
    with pytest.raises(Diverged, match=message):
        assert stream.feed(wire) == b""
        stream.finish()


@pytest.mark.parametrize(
    "end", [b'data: {"error": {}}\n\n', b"event: error\r\ndata: {}\r\n\r\n", event(1, 0, "", finish_reason="abort")]
)
def test_an_error_is_withheld_until_the_engine_is_known_to_live(end):
    stream = Stream()
    assert stream.feed(b": ping\n\n" + end + b"data: [DONE]") == b": ping\n\n" and stream.in_doubt
    assert stream.finish() == end + b"data: [DONE]"


def test_a_request_that_generates_again_flows_on_and_cannot_be_resumed():
    stream = Stream()
    assert stream.feed(note(notes.BEGIN) + note(notes.LAST) + event(1, 0, "a")) == b""
    assert stream.feed(note(notes.VOID) + event(1, 1, "b")) == event(1, 0, "a") + event(1, 1, "b")
    assert not stream.resumable


def test_events_that_come_together_are_checked_like_those_that_came_one_by_one():
    pieces = [f"{token} " * (token % 5) for token in range(300)]
    for changed, is_same in (("1 ", True), ("2 ", False)):
        stream = Stream()
        stream.feed(generate(1, b"", pieces).removesuffix(b"data: [DONE]\n\n"))
        stream.begin()
        playback = generate(2, stream.journal, [*pieces[:1], changed, *pieces[2:], "more"]).split(b"\n\n")[:-2]
        with contextlib.nullcontext() if is_same else pytest.raises(Diverged):
            got = b"".join(stream.feed(block + b"\n\n") for block in playback)
            assert got == event(1, 300, "more").replace(b"call-1", b"call-2")  # that call is new


@given(st.lists(st.sampled_from([b"data: 1", b"event: a", b": b", b"\n", b"\n\n", b"\r\n"])), st.integers(1, 40))
def test_a_stream_of_any_form_passes_byte_for_byte(pieces, size):
    stream, wire = Stream(), b"".join(pieces)
    got = b"".join(stream.feed(wire[start : start + size]) for start in range(0, len(wire), size))
    assert got + stream.finish() == wire
