from pathlib import Path
from types import SimpleNamespace

from tidegate.controller.processes.hosts import gateway_copies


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
