"""Resume a stream on SGLang: the scheduler takes the earlier tokens as it does those of a retracted request, and the
HTTP server's parsers get them in the same pieces as before."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import Any, NamedTuple

from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.protocol import notes
from tidegate.adapters.protocol.notes import PLACEHOLDER_LOGPROB, Output, Usage
from tidegate.adapters.resuming import middleware
from tidegate.adapters.resuming.journal import CURRENT, OUTPUT_KEY, PLAYED_AT_ONCE, Journal, check_vocabulary
from tidegate.adapters.resuming.throttle import THROTTLE
from tidegate.adapters.sglang import builds, targets

_PER_TOKEN = ("output_token_logprobs", "output_top_logprobs")
_CACHE_USE = ("cached_tokens", "cached_tokens_details")
_USAGE = ("prompt_tokens", "cached_tokens", "completion_tokens")
_ONLY_IN_FIRST_CHUNK = "response_sent_to_client_ts"
# A request with one of these needs more of its earlier steps than their tokens.
_NOT_RESUMABLE = (
    "input_embeds",
    "return_entropy",
    "return_hidden_states",
    "return_indexer_topk",
    "return_routed_experts",
    "return_sampling_mask",
    "session_params",
    "token_ids_logprob",
)

Chunk = dict[str, Any]


class _Mark(NamedTuple):
    chars: int = 0
    tokens: int = 0


_START = _Mark()


def hooks(device: str) -> Hooks:
    engine_hooks: Hooks = {targets.GENERATE: _generate, targets.TOKENIZED: _tokenized, targets.ENQUEUE: _enqueue}
    return {**middleware.hooks("sglang", device, targets.NEEDS), **engine_hooks}


def _generate(original: Callable[..., Any], manager: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    chunks = original(manager, obj, *args, **kwargs)
    if (journal := CURRENT.get()) is None:
        return chunks
    if journal.claim(manager.tokenizer is not None and _is_resumable(obj)):
        obj.tidegate_output_ids = journal.earlier_ids
        return _noted(journal, chunks, manager.incremental_streaming_output)
    return _counted(journal, chunks)


async def _counted(journal: Journal, answers: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    """Tell the gateway each sequence's tokens with its first chunk, and with its last. A batch may come as a list."""
    begun: set[str] = set()
    async with contextlib.aclosing(answers):
        async for answer in answers:
            for chunk in answer if isinstance(answer, list) else (answer,):
                meta = chunk["meta_info"]
                if meta.get("finish_reason") or meta.get("id") not in begun:
                    begun.add(meta.get("id"))
                    _count(journal, meta)
            yield answer


def _count(journal: Journal, meta: dict[str, Any]) -> None:
    journal.count(meta.get("id", ""), Usage(*(meta.get(key) or 0 for key in _USAGE)))


def _is_resumable(obj: Any) -> bool:
    sampling, ids = obj.sampling_params or {}, obj.input_ids
    if not getattr(obj, "stream", False) or not isinstance(sampling, dict) or builds.forgets_penalties(sampling):
        return False
    is_batch = isinstance(obj.text, list) or bool(ids and isinstance(ids[0], list))
    scores_prompt = obj.return_logprob and obj.logprob_start_len not in (None, -1)
    is_several = (sampling.get("n") or 1) != 1 or (sampling.get("beam_width") or 1) != 1
    return not (is_batch or is_several or scores_prompt or any(getattr(obj, name, None) for name in _NOT_RESUMABLE))


def _tokenized(original: Callable[..., Any], manager: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    tokenized = original(manager, obj, *args, **kwargs)
    sampling = tokenized.sampling_params
    if isinstance(sampling.custom_params, dict):  # a client can set these too
        sampling.custom_params.pop(OUTPUT_KEY, None)
    if ids := getattr(obj, "tidegate_output_ids", None):
        check_vocabulary(ids, manager.model_config.vocab_size)
        sampling.custom_params = {**(sampling.custom_params or {}), OUTPUT_KEY: ids}
    return tokenized


async def _noted(
    journal: Journal, chunks: AsyncGenerator[Chunk, None], incremental: bool
) -> AsyncGenerator[Chunk, None]:
    """Yields the earlier outputs again, and then the new ones, each with a note in the journal."""
    unplayed, mark, whole, played = deque(journal.earlier), _START, None, None
    earlier_tokens, earlier_logprobs = len(journal.earlier_ids), _earlier_logprobs(journal.earlier)
    queued_tokens, is_first, first_cache_use = earlier_tokens, not journal.earlier, journal.cache_use
    async with contextlib.aclosing(chunks):
        with journal.noting_errors():
            async for chunk in chunks:
                meta = chunk["meta_info"]
                meta.update(first_cache_use)
                if meta["finish_reason"] or not journal.has_output:
                    _count(journal, meta)
                if unplayed:
                    meta.pop(_ONLY_IN_FIRST_CHUNK, None)
                    whole = _joined(whole, chunk) if whole and incremental else chunk
                    _restore_logprobs(whole, earlier_logprobs)
                    while unplayed and _reaches(whole, end := _after(mark, unplayed[0])):
                        piece = _part(whole, mark, end)
                        if end.tokens > earlier_tokens:
                            journal.note(notes.note_of(_since(_START, piece, is_first=False)))
                        yield (played := _joined(played, piece) if played and not incremental else piece)
                        mark, _ = end, unplayed.popleft()
                        if not len(unplayed) % PLAYED_AT_ONCE:
                            await asyncio.sleep(0)
                    if unplayed and not meta["finish_reason"]:
                        # The detokenizer holds text back while a character is incomplete. This output waits its turn.
                        unplayed.append(Output(0, whole["output_ids"][queued_tokens : meta["completion_tokens"]]))
                        queued_tokens = meta["completion_tokens"]
                        continue
                    chunk = _part(whole, mark, None) if incremental else whole
                elif earlier_logprobs and not incremental:
                    _restore_logprobs(chunk, earlier_logprobs)
                output = _since(_START if incremental else mark, chunk, is_first)
                if reason := meta["finish_reason"]:
                    journal.note(notes.FAILED if reason["type"] == "abort" else notes.LAST)
                else:
                    journal.note(notes.note_of(output))
                mark, is_first = _after(mark, output), False
                yield chunk
                if not reason and (pause_s := THROTTLE.pause_s()):
                    await asyncio.sleep(pause_s)


def _since(mark: _Mark, chunk: Chunk, is_first: bool) -> Output:
    """Its lists are the engine's own, and may have grown since the chunk was made."""
    meta = chunk["meta_info"]
    tokens = slice(mark.tokens, meta["completion_tokens"])
    logprobs = None
    if "output_token_logprobs" in meta:
        logprobs = {key: meta[key][tokens] for key in _PER_TOKEN if meta.get(key)}
    cache_use = {key: meta[key] for key in _CACHE_USE if key in meta} if is_first else None
    return Output(len(chunk["text"]) - mark.chars, chunk["output_ids"][tokens], logprobs or None, cache_use or None)


def _earlier_logprobs(earlier: list[Output]) -> dict[str, list[Any]]:
    joined: dict[str, list[Any]] = {}
    for output in earlier:
        for key, scores in (output.logprobs or {}).items():
            joined.setdefault(key, []).extend(scores)
    return joined


def _restore_logprobs(whole: Chunk, earlier_logprobs: dict[str, list[Any]]) -> None:
    """Puts the real logprobs of the earlier tokens in the place of the scheduler's placeholders."""
    for key, earlier in earlier_logprobs.items():
        scores = whole["meta_info"].get(key, [])
        count = min(len(scores), len(earlier))
        if count and scores[count - 1] is not earlier[count - 1]:
            scores[:count] = earlier[:count]


def _after(mark: _Mark, output: Output) -> _Mark:
    return _Mark(mark.chars + output.chars, mark.tokens + len(output.token_ids))


def _reaches(whole: Chunk, mark: _Mark) -> bool:
    return len(whole["text"]) >= mark.chars and len(whole["output_ids"]) >= mark.tokens


def _joined(first: Chunk, second: Chunk) -> Chunk:
    """The lists of the first grow in place: to copy them for each output would take seconds in a long stream."""
    before, meta = first["meta_info"], second["meta_info"]
    scores = {key: before.get(key, []) for key in _PER_TOKEN if key in meta}
    for key, joined in scores.items():
        joined += meta[key]
    first["output_ids"] += second["output_ids"]
    return second | {
        "text": first["text"] + second["text"],
        "output_ids": first["output_ids"],
        "meta_info": meta | scores,
    }


def _part(whole: Chunk, start: _Mark, end: _Mark | None) -> Chunk:
    chars, tokens = slice(start.chars, end and end.chars), slice(start.tokens, end and end.tokens)
    meta = whole["meta_info"]
    meta = meta | {key: meta[key][tokens] for key in _PER_TOKEN if key in meta}
    if end:
        counts = ("completion_tokens", "reasoning_tokens", "output_token_logprobs_length")
        meta |= {key: min(meta[key], end.tokens) for key in counts if meta.get(key)} | {"finish_reason": None}
    return whole | {"text": whole["text"][chars], "output_ids": whole["output_ids"][tokens], "meta_info": meta}


def _enqueue(original: Callable[..., Any], scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    """In the scheduler, once the request's grammar is compiled."""
    custom = req.sampling_params.custom_params
    ids = custom.get(OUTPUT_KEY) if isinstance(custom, dict) else None
    if ids and not (req.output_ids or req.finished() or req.to_finish):
        try:
            _give_output(scheduler, req, ids)
        except ValueError as error:
            req.set_finish_with_abort(f"its earlier output cannot be taken: {error}")
    return original(scheduler, req, *args, **kwargs)


def _give_output(scheduler: Any, req: Any, ids: list[int]) -> None:
    if len(ids) >= req.sampling_params.max_new_tokens:
        raise ValueError("it fills the context")
    for token in ids if req.grammar is not None else ():
        req.grammar.accept_token(token)
    req.output_ids.extend(ids)
    scheduler.batch_result_processor._maybe_update_reasoning_tokens(req, list(ids))
    if req.return_logprob:
        req.logprob_start_len, scored = -1, req.logprob
        scored.output_token_logprobs_val.extend([PLACEHOLDER_LOGPROB] * len(ids))
        scored.output_token_logprobs_idx.extend(ids)
        if scored.top_logprobs_num:
            scored.output_top_logprobs_val.extend([PLACEHOLDER_LOGPROB] for _ in ids)
            scored.output_top_logprobs_idx.extend([token] for token in ids)
    req.reset_for_retract()
    req.retraction_count = 0  # clients see this count
