import shutil

import pytest

from tests.support.samples import SAMPLES
from tidegate.controller import storage
from tidegate.controller.errors import Refusal
from tidegate.controller.state import event_file, last_folders, post_mortem
from tidegate.controller.state.event_file import EventFile
from tidegate.controller.state.events import Event
from tidegate.workers.spec import Address


def messages(folder):
    return [event.message for event in event_file.read(folder)]


def test_it_is_private_and_bounded_and_keeps_the_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(event_file, "MAX_FILE_BYTES", 4000)
    file = EventFile(tmp_path)
    for number in range(300):
        file.append(Event(number, "tuner", f"move {number}\nand its reason"))
    status = (tmp_path / storage.EVENTS).stat()
    assert status.st_size < 4100 and status.st_mode & 0o777 == 0o600
    kept = messages(tmp_path)
    assert len(kept) > 20 and kept == [f"move {number}\nand its reason" for number in range(300 - len(kept), 300)]


def test_the_next_controller_goes_on_after_a_line_that_was_cut_short(tmp_path):
    EventFile(tmp_path).append(Event(1, "ready", "first"))
    with (tmp_path / storage.EVENTS).open("ab") as file:
        file.write(b'{"time": 2, "ki\0\0\xff')
    EventFile(tmp_path).append(Event(3, "ready", "second"))
    assert messages(tmp_path) == ["first", "second"]


def test_a_folder_that_is_gone_for_a_while_loses_only_the_events_of_that_time(tmp_path):
    file = EventFile(folder := tmp_path / "chat")
    file.append(Event(1, "ready", "lost"))
    folder.mkdir()
    file.append(Event(2, "ready", "kept"))
    assert messages(folder) == ["kept"]


def test_version_1_opens_and_another_is_refused_by_name(tmp_path):
    shutil.copy(SAMPLES / "events-v1.jsonl", tmp_path / storage.EVENTS)
    shutil.copy(SAMPLES / "post-mortem-v1.json", tmp_path / storage.POST_MORTEM)
    saved = post_mortem.load(tmp_path)
    assert event_file.read(tmp_path)[-1].kind == "error" and saved.is_final and len(saved.logs[1].page.lines) > 1
    for name, read in ((storage.EVENTS, event_file.read), (storage.POST_MORTEM, post_mortem.load)):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace('"version": 1', '"version": 9', 1))
        with pytest.raises(Refusal, match=f"{name}.* of version 1"):
            read(tmp_path)


def test_an_admin_address_leads_to_its_last_folder_and_another_hosts_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        last_folders.remember(Address("0.0.0.0", 50051), tmp_path / name)
    assert last_folders.find(Address("localhost", 50051)) == tmp_path / "second"
    assert last_folders.find(Address("192.0.2.1", 50051)) is last_folders.find(Address("127.0.0.1", 50052)) is None
