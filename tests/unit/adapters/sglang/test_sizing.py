"""SGLang's settings are stand-ins here, since only a GPU has graphs and thousands of requests."""

from types import SimpleNamespace as Fields

import pytest

from tidegate.adapters.protocol.messages import Capabilities
from tidegate.adapters.sglang import graphs, targets
from tidegate.adapters.sglang.kv import KvSizing

GIB = 1 << 30


def stand_in(monkeypatch, name, value):
    monkeypatch.setattr(targets, name, Fields(load=lambda: lambda: value))


@pytest.mark.parametrize(
    ("mode", "stated", "engines", "expected"),
    [
        ("manage", None, 3907, 1024),
        ("manage", None, 48, 48),
        ("manage", 4000, 4000, 4000),
        ("observe", None, 3907, 3907),
    ],
)
def test_a_number_of_requests_that_nobody_has_stated_does_not_cost_the_cache(
    monkeypatch, mode, stated, engines, expected
):
    hook = KvSizing(Fields(capabilities=Capabilities(mode)), None).hooks()[targets.MAX_REQUESTS]
    stand_in(monkeypatch, "SCHEDULE", Fields(max_running_requests=stated))
    assert hook(lambda _, tokens: engines, None, 10**6) == expected


def test_the_estimate_has_most_of_what_deepseek_v41_takes_in_capture_at_a_million_tokens(monkeypatch):
    """On an H200 that was 21.5 GiB. The step reserve of 3.3 GiB is free meanwhile too."""
    phases = Fields(decode=Fields(backend="full", max_bs=256), prefill=Fields(backend="disabled"))
    stand_in(monkeypatch, "EXECUTION", Fields(graph=Fields(cuda_graph_config=phases)))
    stand_in(monkeypatch, "DRAFT_TOKENS", 6)
    model = Fields(context_len=1 << 20, hf_text_config=Fields(index_topk=512))
    scheduler = Fields(tp_worker=Fields(model_runner=Fields(model_config=model)), draft_worker=None)
    assert 21.5 - 3.3 < graphs.estimate_bytes(scheduler) / GIB < 21.5
