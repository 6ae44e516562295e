"""A hub of the test's own, on the loopback address, that fails in the ways that real ones do."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import small_parent

# The client reads its settings on import, and would wait between its retries.
SHOW = """
import time
time.sleep = lambda seconds: None
from densenas.core import load_architecture
from densenas.core.errors import UnavailableError
try:
    print(load_architecture("timm/small").classes)
except UnavailableError as error:
    print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.agents.add(self.headers["User-Agent"])
        self.send_response(self.server.status)
        content = (self.server.folder / self.path.rpartition("/")[2]).read_bytes()
        headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(content).hexdigest()}
        if self.server.status == 404:
            headers = {"X-Error-Code": "RepoNotFound"}
        for item in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*item)
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        self.wfile.write(b"" if self.server.drops else content)

    def do_CONNECT(self):
        self.send_error(407)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        vars(server).update(status=200, drops=False, agents=set(), folder=Path(small_parent()))
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def show(hub, **variables):
    kept = {
        k: v for k, v in os.environ.items() if not (k.startswith("HF_") or "proxy" in k.lower())
    }
    own = {"HF_ENDPOINT": f"http://{hub.address}", "HF_HOME": "hf", **variables}
    return subprocess.check_output([sys.executable, "-c", SHOW], env=kept | own, text=True)


@pytest.mark.parametrize(
    ("server", "variables", "message"),
    [
        ({"status": 404}, {}, "Check the spelling"),
        ({"status": 503}, {}, "answers with the error 503"),
        ({"drops": True}, {}, "download broke off"),
        ({}, {"HF_HUB_OFFLINE": "1"}, "cannot be reached"),
        ({}, {"HF_ENDPOINT": "https://{}", "HTTPS_PROXY": "http://{}"}, "proxy does not work"),
        ({}, {"ALL_PROXY": "socks://{}"}, "proxy does not work"),
    ],
)
def test_each_failure_names_its_cause(hub, server, variables, message):
    vars(hub).update(server)
    assert message in show(hub, **{k: v.format(hub.address) for k, v in variables.items()})


def test_damaged_weights_are_noticed_and_fetched_again_without_telemetry(hub):
    assert show(hub) == "125\n"
    [weights] = Path("hf").rglob("model.safetensors")
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-8] + bytes(8))
    assert "does not match the hub's checksum" in show(hub, HF_HUB_OFFLINE="1")
    assert show(hub) == "125\n" and weights.read_bytes() == whole
    assert not any("torch" in agent for agent in hub.agents)
    show(hub, HF_HUB_DISABLE_TELEMETRY="0", HF_HOME="other")
    assert any("torch" in agent for agent in hub.agents)
