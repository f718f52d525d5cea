"""SGLang's CUDA graphs, before they are captured: what they may take, and which of them there is room for."""

from typing import Any

from tidegate.adapters.sglang import targets

MIB = 1 << 20
# SGLang's own rules of thumb.
DECODE_REQUEST_BYTES = 2 * MIB
PREFILL_GRAPH_BYTES = 8 * MIB
METADATA_BYTES = 512 * MIB
LOGIT_BYTES = 4
SCORE_COPIES = 3  # of an indexer's, while DeepSeek-V4.1 is captured: two stay in the graphs, and one is for the warm-up
DRAFT_INPUT_STATES = 4  # hidden states of a chunk, which the target keeps for its draft model


def estimate_bytes(scheduler: Any) -> int:
    """Estimate the graphs' memory, without a prefill graph's activations, which the probe has as transient."""
    graphs = _config()
    model = scheduler.tp_worker.model_runner.model_config
    size_bytes = 0
    if graphs.decode.backend != "disabled":
        rows = graphs.decode.max_bs * (targets.DRAFT_TOKENS.load()() or 1)
        size_bytes += graphs.decode.max_bs * DECODE_REQUEST_BYTES
        if hasattr(model.hf_text_config, "index_topk"):
            size_bytes += SCORE_COPIES * rows * model.context_len * LOGIT_BYTES
    if graphs.prefill.backend != "disabled":
        size_bytes += len(graphs.prefill.bs or ()) * PREFILL_GRAPH_BYTES
    if size_bytes:
        size_bytes += METADATA_BYTES
    if scheduler.draft_worker is not None:
        chunk_tokens = targets.SCHEDULE.load()().chunked_prefill_size
        size_bytes += DRAFT_INPUT_STATES * chunk_tokens * model.hidden_size * model.dtype.itemsize
    return int(size_bytes)


def capture_up_to(chunk_tokens: int) -> None:
    prefill = _config().prefill
    if (sizes := [size for size in prefill.bs or () if size <= chunk_tokens]) and sizes != prefill.bs:
        prefill.bs = sizes
        prefill.max_bs = max(sizes)


def _config() -> Any:
    return targets.EXECUTION.load()().graph.cuda_graph_config
