"""The playback and the notes, around outputs in the forms that the engines give them."""

import asyncio
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from tidegate.adapters.protocol import notes
from tidegate.adapters.protocol.notes import Output
from tidegate.adapters.resuming.journal import PLAYED_AT_ONCE, Journal
from tidegate.adapters.sglang import resume as sglang
from tidegate.adapters.vllm import resume as vllm


def text_of(ids):
    return "".join(chr(ord("a") + token % 26) for token in ids)


def chunk(ids, count):
    """SGLang's text and count are those of the moment, but the list of ids is shared."""
    meta = {"completion_tokens": count, "finish_reason": None, "output_token_logprobs": ids[:count]}
    return {"text": text_of(ids[:count]), "output_ids": ids, "meta_info": meta}


async def given(*outputs):
    for output in outputs:
        yield output


def read(outputs, look=lambda output: None):
    """What `look` sees of each, and how many had come each time that another task ran."""
    seen, turns = [], []

    async def another_request():
        while True:
            turns.append(len(seen))
            await asyncio.sleep(0)

    async def main():
        other = asyncio.create_task(another_request())
        async for output in outputs:
            seen.append(look(output))
        other.cancel()

    asyncio.run(main())
    return seen, turns


def test_sglangs_notes_have_only_the_ids_that_each_chunk_counts():
    ids, journal = [5, 6, 7, 8, 2], Journal([])
    read(sglang._noted(journal, given(chunk(ids, 3), chunk(ids, 4)), incremental=False))
    assert [(output.chars, output.token_ids) for output in noted(journal)] == [(3, [5, 6, 7]), (1, [8])]


def noted(journal):
    _, *outputs = journal.take_comments().replace(notes.PREFIX, b"").split(b"\n\n")[:-1]
    return notes.read_journal(b"\n".join(note for note in outputs if not note.startswith(notes.USAGE)))


@pytest.mark.parametrize("incremental", [False, True])
def test_sglang_plays_back_the_first_generations_logprobs_and_cached_tokens(incremental):
    def scored(logprobs, cached_tokens):
        ids = list(range(len(logprobs)))
        scores = [[logprob, token, 'a "[\n'] for logprob, token in zip(logprobs, ids, strict=True)]
        whole = chunk(ids, len(ids))
        whole["meta_info"] |= {"output_token_logprobs": scores, "cached_tokens": cached_tokens}
        return given(whole)

    first = Journal([])
    read(sglang._noted(first, scored([-1.5, float("-inf")], 48), incremental))
    later = scored([notes.PLACEHOLDER_LOGPROB] * 2 + [-3.0], 0)
    seen, _ = read(
        sglang._noted(Journal(noted(first)), later, incremental),
        lambda output: (
            [score[0] for score in output["meta_info"]["output_token_logprobs"]],
            output["meta_info"]["cached_tokens"],
        ),
    )
    earlier = [-1.5, float("-inf")]
    assert seen == [(earlier, 48), ([-3.0] if incremental else [*earlier, -3.0], 48)]


@pytest.mark.parametrize(
    ("incremental", "pieces"), [(False, [[0, 1], [0, 1, 2], [0, 1, 2, 3]]), (True, [[0, 1], [2], [3]])]
)
def test_sglang_plays_back_in_the_earlier_pieces_and_leaves_the_engines_list_alone(incremental, pieces):
    ids, journal = [0, 1, 2, 3], Journal([Output(2, [0, 1]), Output(1, [2])])
    seen, _ = read(
        sglang._noted(journal, given(chunk(ids, 4)), incremental),
        lambda output: (output["text"], list(output["output_ids"]), list(output["meta_info"]["output_token_logprobs"])),
    )
    assert seen == [(text_of(piece), piece, piece) for piece in pieces] and ids == [0, 1, 2, 3]


def test_sglang_keeps_the_outputs_apart_while_the_text_waits_for_the_end_of_a_character():
    ids, journal = [0, 1, 2, 3], Journal([Output(1, [0]), Output(0, [1])])
    chunks = given(chunk(ids, 3) | {"text": ""}, chunk(ids, 4) | {"text": "a€"})
    seen, _ = read(
        sglang._noted(journal, chunks, incremental=False),
        lambda output: (output["text"], output["meta_info"]["completion_tokens"]),
    )
    assert seen == [("a", 1), ("a", 2), ("a", 3), ("a€", 4)]
    assert [(output.chars, output.token_ids) for output in noted(journal)] == [(0, [2]), (1, [3])]


@dataclass
class Completion:
    text: str
    token_ids: list
    logprobs: None = None
    finish_reason: None = None
    stop_reason: None = None


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_long_playback_lets_other_requests_run(engine, monkeypatch):
    monkeypatch.setattr(vllm, "targets", SimpleNamespace(LOGPROB=SimpleNamespace(load=lambda: None)))
    ids = list(range(1001))
    journal = Journal([Output(1, [token]) for token in ids[:-1]])
    result = SimpleNamespace(outputs=[Completion(text_of(ids), ids[-1:])], finished=False)
    seen, turns = read(
        sglang._noted(journal, given(chunk(ids, len(ids))), incremental=False)
        if engine == "sglang"
        else vllm._noted(journal, given(result))
    )
    longest = max(after - before for before, after in zip([0, *turns], [*turns, len(seen)], strict=True))
    assert (len(seen), longest) == (len(ids), PLAYED_AT_ONCE)
