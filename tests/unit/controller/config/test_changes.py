import pytest

from tidegate.controller.config.changes import changes
from tidegate.controller.config.resolved import examine_document


@pytest.fixture
def between(model_folder):
    def compared(old, new, folder=model_folder.parent, **more):
        running = examine_document({"model": str(model_folder), **old}, model_folder.parent)
        return changes(running, examine_document({"model": str(model_folder), **new}, folder, **more))

    return compared


def test_another_spelling_of_the_same_value_is_no_change(between):
    spelled = {"boot_timeout_s": "3600", "gateway": {"hold_s": 1800.0, "max_body_bytes": "128m"}, "name": "model"}
    assert between({}, spelled) == []


@pytest.mark.parametrize(
    ("new", "shown", "live", "fixed"),
    [
        ({"gateway": {"hold_s": 5}}, "gateway.hold_s: 1800 -> 5", True, False),
        ({"drain_timeout_s": 0.5}, "drain_timeout_s: 30 -> 0.5", True, False),
        ({"metrics": {"prometheus_url": "http://a"}}, "metrics.prometheus_url: not set -> http://a", True, False),
        ({"gateway": {"enabled": False}}, "gateway.enabled: true -> false", False, False),
        ({"memory": {"kv": "4k tokens"}}, "memory.kv: auto -> 4096 tokens", False, False),
        ({"memory": {"kv": "12.5g"}}, "memory.kv: auto -> 12.5GiB", False, False),
        ({"memory": {"limit": "100 GB"}}, "memory.limit: not set -> 100GB", False, False),
        ({"gateway": {"max_body_bytes": 8388609}}, "gateway.max_body_bytes: 128MiB -> 8388609", True, False),
        ({"env": {"SOME_TIMEOUT_S": 1, "x": 1}, "listen": 8000}, "env.SOME_TIMEOUT_S: not set -> 1", False, False),
        ({"env": {"HF_TOKEN": "hf_abcdef"}}, "env.HF_TOKEN: not set -> [secret]", False, False),
        ({"metrics": {"listen": 1}}, "metrics.listen: 127.0.0.1:9400 -> 127.0.0.1:1", True, True),
        ({"name": "other"}, "name: model -> other", True, True),
    ],
)
def test_a_change_is_live_or_takes_a_launch_or_cannot_be_made(between, new, shown, live, fixed):
    first = between({}, new)[0]
    assert (str(first), first.live, first.is_fixed) == (shown, live, fixed)


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        ("--a 1 --b --c x", "--a 2 --b --c x", "--a 1 -> --a 2"),
        ("--seed -1", """--seed -1 --json '{"k": 1}'""", """not set -> --json '{"k": 1}'"""),
        ("--a --b", "", "--a --b -> not set"),
        ("--a --b", "--b --a", "--a --b -> --b --a"),
        ('--b --api-key "it\'s-old"', "--b --api-key new-key", "--api-key [secret] -> --api-key [secret]"),
    ],
)
def test_only_the_flags_that_change_are_shown(between, old, new, shown):
    (change,) = between({"engine_args": old}, {"engine_args": new})
    assert str(change) == f"engine_args: {shown}"


def test_the_same_relative_path_in_another_folder_is_a_change(between, tmp_path):
    (change,) = between({"state_dir": "state"}, {"state_dir": "state"}, tmp_path / "elsewhere")
    assert change.is_fixed and change.new == str(tmp_path / "elsewhere/state")


def test_an_adapter_counts_by_its_source_which_may_be_sent_along(between, tmp_path):
    (tmp_path / "a.py").write_text("install = 1")
    config = {"adapters": [{"file": "a.py", "module": "m"}]}
    assert between(config, config, tmp_path / "not here", sources={"a.py": b"install = 1"}) == []
    assert [change.live for change in between(config, config, sources={"a.py": b"install = 2"})] == [False]
