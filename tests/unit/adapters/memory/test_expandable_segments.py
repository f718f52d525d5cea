"""Which allocations get expandable segments. PyTorch is a stand-in, since there may be no GPU."""

from types import SimpleNamespace

import pytest

from tests.support.samples import GIB
from tidegate.adapters.memory.meter import CudaMeter
from tidegate.adapters.vllm.reserving import steps_may_expand


def settings_made(integrated=False):
    made = []
    properties = SimpleNamespace(is_integrated=integrated, total_memory=80 * GIB, uuid="0")
    cuda = SimpleNamespace(current_device=lambda: 0, get_device_properties=lambda device: properties)
    torch = SimpleNamespace(cuda=cuda, _C=SimpleNamespace(_accelerator_setAllocatorSettings=made.append))
    meter = CudaMeter(torch, None)
    meter.use_expandable_segments(True)
    meter.use_expandable_segments(False)
    return made


def test_they_are_switched_only_on_a_discrete_gpu_whose_allocator_the_operator_has_left_alone(monkeypatch):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    assert settings_made() == ["expandable_segments:True", "expandable_segments:False"]
    assert settings_made(integrated=True) == []
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "garbage_collection_threshold:0.8")
    assert settings_made() == []


@pytest.mark.parametrize(
    ("ranks_on_node", "sleeps", "connector", "may_expand"),
    [
        (1, False, None, True),
        (2, False, None, False),
        (1, True, None, False),
        (1, False, "NixlConnector", False),
        (1, False, "DiskConnector", True),
    ],
)
def test_vllm_gets_them_only_where_no_other_process_maps_its_tensors(ranks_on_node, sleeps, connector, may_expand):
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(local_world_size=ranks_on_node),
        model_config=SimpleNamespace(enable_sleep_mode=sleeps),
        kv_transfer_config=connector and SimpleNamespace(kv_connector=connector),
    )
    assert steps_may_expand(config) == may_expand
