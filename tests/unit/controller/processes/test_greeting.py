import dataclasses
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.simulation import Simulation
from tidegate.controller.config.resolved import examine_document
from tidegate.controller.processes import greeting
from tidegate.controller.state.snapshot import Site

KEY = "it's-$(a)-key"


class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        model = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["model"]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([model, self.headers["Authorization"]]).encode())


@pytest.fixture
def tried(model_folder, tmp_path):
    """Runs the greeting's `curl` line as printed, and returns the model and the header that it sends."""

    def run(**keys):
        resolved = examine_document({"model": "model", **keys}, model_folder.parent)
        with HTTPServer(("127.0.0.1", 0), Echo) as server:
            threading.Thread(target=server.handle_request, daemon=True).start()
            site = Site(("127.0.0.1",), f"http://127.0.0.1:{server.server_port}")
            now = dataclasses.replace(Simulation(8192).board.snapshot, site=site)
            text = greeting.text(resolved, now, "tidegate", tmp_path / "a private folder")
            assert "$(a)" not in text
            line = next(line for line in text.splitlines() if "/v1/chat" in line)
            return json.loads(subprocess.check_output(["sh", "-c", f"{line} -s --noproxy '*'"]))

    return run


@pytest.mark.parametrize(
    ("arguments", "name"), [("", "model"), ("--served-model-name chat also", "chat"), ("--served_model_name=a", "a")]
)
def test_it_asks_for_the_name_that_the_engine_serves(tried, arguments, name):
    assert tried(engine_args=arguments) == [name, None]


@pytest.mark.parametrize(
    "keys",
    [
        {"engine_args": ["--api-key", KEY]},
        {"engine": "vllm", "env": {"VLLM_API_KEY": KEY}},
        {"gateway": {"api_keys_file": "keys.yaml"}},
    ],
)
def test_it_sends_a_key_that_it_does_not_print(tried, model_folder, tmp_path, keys):
    model_folder.with_name("keys.yaml").write_text(json.dumps({"first": KEY}))
    assert tried(**keys)[1] == f"Bearer {KEY}"
    assert (tmp_path / "a private folder/authorization").stat().st_mode & 0o077 == 0
