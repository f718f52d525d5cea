import dataclasses
import stat

import pytest

from tests.support.samples import GIB, launch_spec
from tidegate.controller.cluster.disk_prefixes import decide
from tidegate.workers.engines import ENGINES, disk_folder
from tidegate.workers.inspection import NodeFacts, variables_digest
from tidegate.workers.spec import VARIABLES_PART, AdapterSource, DiskSpec, Layout, Origin

ORIGIN = Origin({"a file of the model": "1", VARIABLES_PART: "1"})
FACTS = NodeFacts((), "1", None, 500 * GIB, 400 * GIB, False, None, origin=ORIGIN)
DISK = DiskSpec("/nvme/kv", 200 * GIB)


def use(second=None, **changes):
    """`second` has what differs on the second node."""
    spec = launch_spec(**{"engine": "vllm", "disk": DISK, **changes})
    return decide([spec] * 2, [FACTS, dataclasses.replace(FACTS, **second or {})])


@pytest.mark.parametrize(
    "changes",
    [
        {"second": {"origin": Origin({"a file of the model": "2"})}},
        {"second": {"variables": "other"}},
        {"engine_args": ("--dtype=float16",)},
        {"layout": Layout(tp=8)},
        {"context_tokens": 12345},
        {"adapters": (AdapterSource("a", "b", b""),)},
    ],
)
def test_what_may_change_a_block_changes_the_fingerprint(changes):
    assert use(**changes).disk.fingerprint != use().disk.fingerprint


@pytest.mark.parametrize(
    "changes",
    [
        {"second": {"origin": Origin(ORIGIN.parts | {VARIABLES_PART: "another shell"})}},
        {"engine_args": ("--api-key", "rotated")},
        {"engine_args": ("--tool-call-parser=other", "--reasoning-parser", "other", "--chat-template=new.jinja")},
        {"disk": DiskSpec("/nvme/kv", GIB), "generation": 7, "floor_bytes": GIB, "max_chunk_tokens": 256},
    ],
)
def test_other_changes_keep_the_files(changes):
    assert use(**changes).disk.fingerprint == use().disk.fingerprint


@pytest.mark.parametrize("second", [{"origin": Origin(doubts=("the cause",))}, {"disk_problem": "the cause"}])
def test_one_node_in_doubt_turns_the_disk_off_for_all_and_says_why(second):
    assert use(second).disk is None and "is off" in use(second).message and "the cause" in use(second).message


def test_without_the_key_nothing_is_said_and_vllm_gets_no_connector():
    assert dataclasses.astuple(use(disk=None)) == (None, "")
    assert "kv-transfer" not in str(ENGINES["vllm"].arguments(launch_spec(engine="vllm")))


def problem(path):
    return disk_folder.problem(launch_spec(engine="vllm", disk=DiskSpec(str(path), GIB)))


def test_a_node_makes_a_private_folder_and_leaves_the_operators_as_it_is(tmp_path):
    (path := tmp_path / "a, b:$(c)").mkdir()
    path.chmod(0o755)
    assert problem(path) == ""
    modes = [stat.S_IMODE(folder.stat().st_mode) for folder in (path, path / "tidegate-prefixes")]
    assert modes == [0o755, 0o700] and not list(path.glob("*/*/*"))


def test_a_node_takes_no_link_for_its_private_folder(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "tidegate-prefixes").symlink_to(tmp_path / "elsewhere")
    assert "it is a link" in problem(tmp_path)


def test_only_the_engines_own_variables_count():
    def digest(**env):
        return variables_digest(launch_spec(engine="vllm"), env)

    assert digest(SSH_TTY="1", VLLM_API_KEY="rotated") == digest() != digest(VLLM_BATCH_INVARIANT="1")
