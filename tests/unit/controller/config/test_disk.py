import pytest

from tidegate.controller.config.changes import changes
from tidegate.controller.config.resolved import examine_document
from tidegate.controller.errors import Refusal

DISK = {"prefix_cache": {"disk": {"path": "/nvme/kv", "size": "200GiB"}}}


def examined(model_folder, **config):
    return examine_document({"model": str(model_folder), "engine": "vllm", **config}, model_folder)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"engine": "sglang", "engine_args": "--enable-hierarchical-cache"}, "--enable-hierarchical-cache"),
        ({"parallel": {"pp": 2}}, "parallel.pp"),
        ({"parallel": {"dp": 2}}, "parallel.dp"),
        ({"parallel": {"tp": 2, "dcp": 2}}, "parallel.dcp"),
        ({"engine_args": "--kv-transfer-config.kv_connector NixlConnector"}, "--kv-transfer-config"),
        ({"engine_args": "--enable_sleep_mode"}, "--enable-sleep-mode"),
        ({"check_answers": False}, "check_answers"),
    ],
)
def test_what_the_disk_cannot_be_trusted_with_is_refused(model_folder, config, cause):
    problems = examined(model_folder, **DISK, **config).problems
    assert any(problem.startswith("prefix_cache.disk: ") and cause in problem for problem in problems)
    assert "prefix_cache" not in str(examined(model_folder, **config).problems)


@pytest.mark.parametrize("disk", [{"path": "kv", "size": "1GiB"}, {"path": "/kv"}, {"path": "/kv", "size": 0}])
def test_it_needs_an_absolute_path_and_a_size(model_folder, disk):
    with pytest.raises(Refusal, match=r"prefix_cache\.disk\.(path|size)"):
        examined(model_folder, prefix_cache={"disk": disk})


def test_adding_it_takes_a_new_launch(model_folder):
    without, with_disk = examined(model_folder), examined(model_folder, **DISK)
    assert with_disk.problems == () and "prefix_cache.disk" not in str(without.settings())
    assert [(str(change), change.live) for change in changes(without, with_disk)] == [
        ("prefix_cache.disk.path: not set -> /nvme/kv", False),
        ("prefix_cache.disk.size: not set -> 200GiB", False),
    ]
