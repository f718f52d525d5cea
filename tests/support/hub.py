"""A hub's cache with made-up models, and a server on loopback that stands in for the hub."""

import contextlib
import hashlib
import http.server
import json
import threading
from types import SimpleNamespace

from tests.unit.conftest import LLAMA

NAME = "some/model"
FILES = {"config.json": json.dumps(LLAMA).encode(), "model.safetensors": b"weights"}


def add_snapshot(cache, commit="a" * 40, name=NAME, branch="main"):
    repository = cache / f"models--{name.replace('/', '--')}"
    files = {f"snapshots/{commit}/{file}": content for file, content in FILES.items()}
    for path, content in (files | {f"refs/{branch}": commit.encode()}).items():
        (repository / path).parent.mkdir(parents=True, exist_ok=True)
        (repository / path).write_bytes(content)
    return repository / "snapshots" / commit


@contextlib.contextmanager
def serving():
    """Every model there has `FILES` at `commit`. `requests` gets the authorization of each request."""
    hub = SimpleNamespace(commit="a" * 40, requests=[], url="")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            hub.requests.append(self.headers["Authorization"])
            if "/resolve/" in self.path:
                body = FILES[self.path.rpartition("/")[2]]
            elif "/tree/" in self.path:
                entries = [{"type": "file", "path": file, "size": len(FILES[file]), "oid": file} for file in FILES]
                body = json.dumps(entries).encode()
            else:
                siblings = [{"rfilename": file, "size": len(content)} for file, content in FILES.items()]
                body = json.dumps({"id": NAME, "sha": hub.commit, "siblings": siblings}).encode()
            self.send_response(200)
            headers = {"Content-Length": len(body), "X-Repo-Commit": hub.commit, "ETag": hashlib.sha1(body).hexdigest()}
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        server.shutdown()
