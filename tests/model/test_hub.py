"""The real Hub client against a server on loopback: each failure is told by its own cause."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import recording

pytest.importorskip("huggingface_hub")

CONFIG = json.dumps(recording("inventories.json.gz")["gpt2"]["config"]).encode()
ANSWERS = {
    "busy": (429, {}, "too many requests (HTTP 429)"),
    "down": (503, {}, "failing (HTTP 503)"),
    "old@v9": (404, {"X-Error-Code": "RevisionNotFound"}, "no such branch, tag or commit"),
    "gated": (401, {"X-Error-Code": "GatedRepo"}, "is gated"),
    "unaccepted": (403, {"X-Error-Code": "GatedRepo"}, "accept its terms"),
    "misspelt": (401, {"X-Error-Code": "RepoNotFound"}, "check the name"),
    "bare": (404, {"X-Error-Code": "EntryNotFound"}, "has no config.json"),
    "token": (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "token"),
    "scope": (403, {}, "token's permissions"),
    "fine": (200, {"X-Repo-Commit": "a" * 40, "ETag": '"abc"'}, "124439808"),
}
CLIENT = """
import sys, time
from pathlib import Path
from zsim import ScenarioError
from zsim.model.readers.sources import load_model

time.sleep = lambda seconds: None  # The client waits between its tries.
for name in sys.argv[1:]:
    try:
        print(sum(t.elements for t in load_model(f"hf://org/{name}", Path()).tensors))
    except ScenarioError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        known = (a for name, a in ANSWERS.items() if f"/org/{name.split('@')[0]}/" in self.path)
        status, headers, _ = next(known, (404, {}, ""))
        self.send_response(status)
        for header in (headers | {"Content-Length": len(CONFIG)}).items():
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONFIG)

    def log_message(self, *_):
        pass


def fetch(names, port, home, **more):
    """Return what each name gives. The client reads its settings once, so it gets a process."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING", "TRANSF"))}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home), "no_proxy": "*"}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", **more}
    command = [sys.executable, "-c", CLIENT, *names]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    return dict(zip(names, done.stdout.splitlines(), strict=True))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture(scope="module")
def said(home):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            return fetch(list(ANSWERS), server.server_port, home)
        finally:
            server.shutdown()


@pytest.mark.parametrize("name", ANSWERS)
def test_each_answer_is_told_by_its_own_cause(name, said):
    assert ANSWERS[name][2] in said[name]
    assert ("check the name" in said[name]) == (name == "misspelt")
    assert ("login" in said[name]) == (name in ("gated", "unaccepted", "misspelt", "token"))


@pytest.mark.parametrize(
    ("offline", "cause"), [("1", "HF_HUB_OFFLINE"), ("0", "cannot be reached")]
)
def test_without_a_network_only_a_cached_model_is_read(offline, cause, said, home):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        now = fetch(["fine", "other"], unanswered.getsockname()[1], home, HF_HUB_OFFLINE=offline)
    assert now["fine"] == said["fine"]
    assert cause in now["other"] and "login" not in now["other"]
