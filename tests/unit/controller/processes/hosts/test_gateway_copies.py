import base64
import threading
from pathlib import Path
from types import SimpleNamespace

from tests.support.serve import eventually
from tidegate.controller.processes import presence
from tidegate.controller.processes.hosts import following, gateway_copies
from tidegate.workers.node.network import free_port


def test_an_apply_and_a_later_edit_both_reach_the_copy_that_the_launch_made(tmp_path, monkeypatch):
    host_folder, document = tmp_path / "host", {"gateway": {"api_keys_file": "keys.yaml"}}
    monkeypatch.setattr(gateway_copies, "run_folder", lambda name: host_folder)
    launched = gateway_copies.pointed(document, tmp_path, str(host_folder))
    copy, orders = Path(launched["gateway"]["api_keys_file"]), SimpleNamespace(name="chat", copies_gateway_files=True)

    assert gateway_copies.refresh(document, tmp_path, {"keys.yaml": b"a: applied"}, orders) == launched
    assert copy.read_bytes() == b"a: applied"
    originals = gateway_copies.originals(document, tmp_path)
    assert gateway_copies.read(originals) == {}
    (tmp_path / "keys.yaml").write_text("a: edited")
    gateway_copies.write(host_folder, gateway_copies.read(originals))
    assert copy.read_bytes() == b"a: edited"


def test_a_key_is_revoked_on_the_host_too_if_its_file_came_with_an_apply(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    admin, copies, link = f"127.0.0.1:{free_port()}", {}, following.Link(None, None)
    link._session = SimpleNamespace(send=copies.update)
    originals = gateway_copies.originals({"gateway": {"api_keys_file": "keys.yaml"}}, tmp_path)
    gateway_copies.announce(admin, originals)
    assert gateway_copies.announced(admin) == {}  # no command follows that deployment
    with presence.shown(admin):
        threading.Thread(target=link.keep_copies, args=({}, admin), daemon=True).start()
        gateway_copies.announce(admin, originals)
        for keys in (b"a: kept\nb: revoked", b"a: kept"):
            (tmp_path / "keys.yaml").write_bytes(keys)
            eventually(lambda keys=keys: copies == dict.fromkeys(originals, base64.b64encode(keys).decode()))
    link._session = None
