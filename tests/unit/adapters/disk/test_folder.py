import mmap
import os
import shutil
import subprocess
import types

import pytest

from tidegate.adapters.disk import block_file
from tidegate.adapters.disk.folder import Folder
from tidegate.adapters.protocol.settings import DiskSettings

BLOCK_BYTES = 5000
FILE_BYTES = block_file.size_bytes(BLOCK_BYTES)


def opened(root, fingerprint="f", rank=0, host_ranks=(0,), files=100, **more):
    folder = Folder(DiskSettings(str(root), files * FILE_BYTES, fingerprint, host_ranks, **more), rank, "layout")
    folder.listing = folder.open()
    folder.sweep()
    return folder


def slot_of(content=b"\0"):
    slot = memoryview(mmap.mmap(-1, FILE_BYTES))
    slot[:BLOCK_BYTES] = content * BLOCK_BYTES
    return slot


def keep(folder, letters):
    for letter in letters:
        key = letter.encode()
        folder.write(key, slot_of(key), BLOCK_BYTES)
        folder.publish([key])
        os.utime(folder.path / key.hex(), (0, ord(letter)))


def content_of(folder, key):
    folder.read(key, slot := slot_of(), BLOCK_BYTES)
    return bytes(slot[:BLOCK_BYTES])


def letters_in(root):
    return "".join(sorted(bytes.fromhex(path.name).decode() for path in root.glob("*/*")))


def test_the_next_boot_finds_published_blocks_and_deletes_drafts(tmp_path):
    folder = opened(tmp_path)
    keep(folder, "ba")
    folder.write(b"c", slot_of(b"c"), BLOCK_BYTES)
    assert content_of(folder, b"c") == b"c" * BLOCK_BYTES
    folder = opened(tmp_path)
    assert folder.listing.keys == (b"a", b"b") and letters_in(tmp_path) == "ab"
    assert content_of(folder, b"a") == b"a" * BLOCK_BYTES


def test_a_file_of_version_1_is_read(tmp_path):
    trailer = bytes.fromhex("01000000" + "82a3537ff0dbce7eec35d69edc3a189e" + "22971b83")
    (tmp_path / "block").write_bytes(b"block".ljust(4096 - len(trailer), b"\0") + trailer)
    block_file.read(str(tmp_path / "block"), b"name", slot := memoryview(mmap.mmap(-1, 4096)), 5)
    assert slot[:5] == b"block"


@pytest.mark.parametrize("damage", ["a bit", "cut short", "another block's file", "another launch's file"])
def test_damage_is_caught(tmp_path, damage):
    folder, other = opened(tmp_path), opened(tmp_path, "other")
    keep(folder, "ab")
    keep(other, "a")
    path = folder.path / b"a".hex()
    content = path.read_bytes()
    damaged = {
        "a bit": content[:4999] + b"`" + content[5000:],
        "cut short": content[:4096],
        "another block's file": (folder.path / b"b".hex()).read_bytes(),
        "another launch's file": (other.path / path.name).read_bytes(),
    }
    path.write_bytes(damaged[damage])
    with pytest.raises(block_file.Damaged):
        content_of(folder, b"a")


@pytest.mark.skipif(not shutil.which("fincore"), reason="it needs fincore")
def test_nothing_stays_in_the_page_cache(tmp_path):
    folder = opened(tmp_path)
    keep(folder, "a")
    content_of(folder, b"a")
    pages = subprocess.check_output(["fincore", "--noheadings", "--output=PAGES", folder.path / b"a".hex()])
    assert int(pages) == 0


def test_another_models_files_stay_until_their_room_is_needed(tmp_path):
    keep(opened(tmp_path, "first", files=4), "abc")
    second = opened(tmp_path, "second", files=4)
    assert second.listing.keys == () and letters_in(tmp_path) == "abc"
    keep(second, "xy")
    assert letters_in(tmp_path) == "bcxy"
    second.remove([b"x"])
    keep(second, "z")
    assert letters_in(tmp_path) == "bcyz"


def test_the_size_also_covers_the_folders_of_ranks_that_are_gone(tmp_path):
    for rank, letters in enumerate(["ab", "cd", "ef", "gh"]):
        keep(opened(tmp_path, "tp4", rank, (0, 1, 2, 3), files=8), letters)
    for rank in (0, 1):
        keep(opened(tmp_path, "tp2", rank, (0, 1), files=8), "xyz")
    assert letters_in(tmp_path) == "fhxxyyzz"


@pytest.mark.parametrize(("reason", "left"), [("is_cold", ""), ("distrusts_files", "x")])
def test_a_cold_boot_keeps_nothing_and_one_after_wrong_answers_nothing_of_its_own(tmp_path, reason, left):
    keep(opened(tmp_path), "ab")
    keep(opened(tmp_path, "other"), "x")
    (tmp_path / "not ours").mkdir()
    assert opened(tmp_path, **{reason: True}).listing.keys == ()
    assert letters_in(tmp_path) == left and (tmp_path / "not ours").exists()


def test_a_flush_holds_even_if_the_rank_dies_before_it_has_deleted_the_files(tmp_path):
    folder = opened(tmp_path)
    keep(folder, "ab")
    folder.clear()
    assert opened(tmp_path).listing.keys == () and letters_in(tmp_path) == ""


def test_a_drive_is_not_filled_to_its_end(tmp_path, monkeypatch):
    drive = types.SimpleNamespace(total=1 << 40, free=(1 << 30) + 3 * FILE_BYTES)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: drive)
    folder = opened(tmp_path)
    assert folder.listing.capacity_bytes == 3 * FILE_BYTES
    drive.free = 1 << 30
    with pytest.raises(OSError, match="nearly full"):
        keep(folder, "a")
