"""Resume a stream on vLLM: the scheduler takes the earlier tokens as it does those of a preempted request, and the
HTTP server's parsers get them in the same pieces as before."""

import asyncio
import contextlib
import copy
import dataclasses
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.protocol import notes
from tidegate.adapters.protocol.notes import PLACEHOLDER_LOGPROB, Output, Usage
from tidegate.adapters.resuming import middleware
from tidegate.adapters.resuming.journal import CURRENT, OUTPUT_KEY, PLAYED_AT_ONCE, Journal, check_vocabulary
from tidegate.adapters.resuming.throttle import THROTTLE
from tidegate.adapters.vllm import builds, targets

GRAMMAR_POLL_S = 0.002
_CACHE_USE = ("num_cached_tokens", "num_cache_creation_tokens")  # older builds lack the second
_CHARACTER_TOKENS = 4  # the most tokens that one character takes


def hooks(device: str) -> Hooks:
    engine_hooks: Hooks = {
        targets.GENERATE: _generate,
        targets.TRACK_OUTPUT: _track_output,
        targets.TAKE_REQUEST: _take_request,
        targets.RUNNER_REQUEST: _runner_request,
    }
    return {**middleware.hooks("vllm", device, targets.NEEDS), **engine_hooks}


def _earlier_ids(sampling: Any) -> tuple[int, ...]:
    ids: tuple[int, ...] = tuple((sampling and sampling.extra_args and sampling.extra_args.get(OUTPUT_KEY)) or ())
    return ids


def _generate(
    original: Callable[..., Any], engine: Any, prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any
) -> Any:
    (sampling_params.extra_args or {}).pop(OUTPUT_KEY, None)  # a client can set these too
    if (journal := CURRENT.get()) is None:
        return original(engine, prompt, sampling_params, *args, **kwargs)
    is_delta = sampling_params.output_kind.name == "DELTA"
    if not journal.claim(_is_resumable(prompt, sampling_params)):
        return _counted(journal, original(engine, prompt, sampling_params, *args, **kwargs), is_delta)
    if ids := journal.earlier_ids:
        check_vocabulary(ids, engine.model_config.get_vocab_size())
        if sampling_params.max_tokens is not None and len(ids) >= sampling_params.max_tokens:
            raise ValueError("its earlier output fills the context")
        sampling_params.extra_args = {**(sampling_params.extra_args or {}), OUTPUT_KEY: ids}
    return _counted(journal, _noted(journal, original(engine, prompt, sampling_params, *args, **kwargs)), is_delta)


async def _counted(journal: Journal, results: AsyncGenerator[Any, None], is_delta: bool) -> AsyncGenerator[Any, None]:
    """Tell the gateway the request's tokens with its first result, and with its last."""
    output_tokens, is_first = 0, True
    async with contextlib.aclosing(results):
        async for result in results:
            if not is_delta:
                output_tokens = 0
            for output in result.outputs:
                output_tokens += len(output.token_ids)
            if is_first or result.finished:
                usage = Usage(len(result.prompt_token_ids or ()), result.num_cached_tokens or 0, output_tokens)
                journal.count(result.request_id, usage)
                is_first = False
            yield result


def _is_resumable(prompt: Any, sampling: Any) -> bool:
    is_one_stream = sampling.n == 1 and sampling.output_kind.name == "DELTA" and not isinstance(prompt, AsyncGenerator)
    return is_one_stream and sampling.prompt_logprobs is None


async def _noted(journal: Journal, results: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    unplayed, is_first = journal.earlier, not journal.earlier
    first_cache_use = [(name, value) for name, value in journal.cache_use.items() if name in _CACHE_USE]
    async with contextlib.aclosing(results):
        with journal.noting_errors():
            async for result in results:
                (output,) = result.outputs
                for name, value in first_cache_use:
                    setattr(result, name, value)
                if output.finish_reason in ("abort", "error"):
                    journal.note(notes.FAILED)
                elif unplayed:
                    for count, played in enumerate(_played_back(result, unplayed), 1):
                        yield played
                        if not count % PLAYED_AT_ONCE:
                            await asyncio.sleep(0)
                    output.text, unplayed = output.text[sum(earlier.chars for earlier in unplayed) :], []
                journal.note(notes.LAST if result.finished else notes.note_of(_output_of(result, is_first)))
                is_first = False
                yield result
                if not result.finished and (pause_s := THROTTLE.pause_s()):
                    await asyncio.sleep(pause_s)


def _output_of(result: Any, is_first: bool) -> Output:
    (output,) = result.outputs
    logprobs = cache_use = None
    if output.logprobs is not None:
        logprobs = [
            [(token, score.logprob, score.rank, score.decoded_token) for token, score in position.items()]
            for position in output.logprobs
        ]
    if is_first:
        cache_use = {name: getattr(result, name) for name in _CACHE_USE if hasattr(result, name)}
    return Output(len(output.text), output.token_ids, logprobs, cache_use)


def _played_back(first: Any, earlier: list[Output]) -> Iterator[Any]:
    """The text of the first result begins with that of all earlier tokens."""
    (output,), logprob, start = first.outputs, targets.LOGPROB.load(), 0
    for chars, ids, logprobs, _ in earlier:
        scores = None
        if logprobs is not None:
            scores = [{token: logprob(*score) for token, *score in position} for position in logprobs]
        piece = {"text": output.text[start : start + chars], "token_ids": ids, "logprobs": scores}
        played = copy.copy(first)
        played.outputs = [dataclasses.replace(output, **piece, finish_reason=None, stop_reason=None)]
        played.finished, start = False, start + chars
        yield played


def _track_output(original: Callable[..., None], processor: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    """The detokenizer must know the earlier tokens, for a character or a stop string that began in them."""
    original(processor, request, *args, **kwargs)
    if ids := _earlier_ids(request.sampling_params):
        state = processor.request_states[request.request_id]
        state.detokenizer.update(list(ids), False)
        state.sent_tokens_offset = len(ids)
        if (scores := state.logprobs_processor.logprobs) is not None:  # they spell a token by those before it
            for token in ids[-_CHARACTER_TOKENS:]:
                scores.append({token: targets.LOGPROB.load()(PLACEHOLDER_LOGPROB, 1, "")})


def _take_request(original: Callable[..., Any], core: Any, *args: Any, **kwargs: Any) -> Any:
    """In the thread of the scheduler's process that takes requests in."""
    taken = original(core, *args, **kwargs)
    request = taken[0]
    if not (ids := _earlier_ids(request.sampling_params)):
        return taken
    if request.num_tokens + len(ids) >= core.vllm_config.model_config.max_model_len:
        raise ValueError("its earlier output fills the context")
    request.num_preemptions = 1  # or the scheduler asserts that a hit in the prefix cache ends with the prompt
    if not request.use_structured_output:
        request.append_output_token_ids(list(ids))
        return taken
    while (grammar := request.structured_output_request.grammar) is None:
        time.sleep(GRAMMAR_POLL_S)
    for token in () if isinstance(grammar, Exception) else ids:
        request.append_output_token_ids(token)
        if not builds.advance_grammar(core.structured_output_manager, request, token):
            raise ValueError("its grammar does not take its earlier output")
    return taken


def _runner_request(original: Callable[..., None], state: Any) -> None:
    """In a rank with the first model runner, which is told only the prompt of a new request."""
    original(state)
    if not state.output_token_ids:
        state.output_token_ids.extend(_earlier_ids(state.sampling_params))
