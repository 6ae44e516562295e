"""A Hugging Face hub on the loopback address, which keeps weights in Xet as the real one does.

`python tests/hub.py FOLDER` serves FOLDER/OWNER/NAME/FILE, and prints the address for HF_ENDPOINT.
"""

import hashlib
import json
import re
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import hf_xet

COMMIT, _CHUNK_BYTES = "a" * 40, 2**16


def _packed(content):
    """Xet's chunks, each after its version, its stored size, no compression and its size."""
    chunks = [content[at : at + _CHUNK_BYTES] for at in range(0, len(content), _CHUNK_BYTES)]
    return [2 * (b"\0" + len(chunk).to_bytes(3, "little")) + chunk for chunk in chunks]


class _Handler(BaseHTTPRequestHandler):
    def _send(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET" and not self.server.drops:
            self.wfile.write(content)

    def _file(self, name, file):
        if not (path := self.server.folder / name / file).parent.is_dir():
            # The hub does not tell a stranger whether a model is missing or private.
            return self._send(401, X_Error_Code="RepoNotFound")
        if not path.exists():
            return self._send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        content = path.read_bytes()
        if path.suffix != ".safetensors":
            blob = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
            return self._send(200, content, ETag=f'"{blob}"', X_Repo_Commit=COMMIT)
        xet_hash = hf_xet.hash_files([str(path)])[0].hash
        self.server.stored[xet_hash] = content
        return self._send(
            302,
            Location=f"{self.server.url}/cdn/{xet_hash}",
            Link=f'<{self.server.url}/api/models/{name}/xet-read-token/{COMMIT}>; rel="xet-auth"',
            X_Linked_ETag=f'"{hashlib.sha256(content).hexdigest()}"',
            X_Linked_Size=len(content),
            X_Repo_Commit=COMMIT,
            X_Xet_Hash=xet_hash,
        )

    def _token(self):
        url, end = self.server.url, int(time.time()) + 3600
        told = json.dumps({"casUrl": url, "accessToken": "none", "exp": end}).encode()
        self._send(
            200, told, X_Xet_Cas_Url=url, X_Xet_Access_Token="none", X_Xet_Token_Expiration=end
        )

    def _reconstruction(self, xet_hash):
        content = self.server.stored[xet_hash]
        if int(re.search(r"\d+", self.headers.get("Range", "0"))[0]) >= len(content):
            return self._send(416)
        chunks = _packed(content)
        span, last = {"start": 0, "end": len(chunks)}, sum(map(len, chunks)) - 1
        url = f"{self.server.url}/xorb/{xet_hash}"
        plan = {
            "offset_into_first_range": 0,
            "terms": [{"hash": xet_hash, "unpacked_length": len(content), "range": span}],
            "fetch_info": {
                xet_hash: [{"range": span, "url": url, "url_range": {"start": 0, "end": last}}]
            },
        }
        return self._send(200, json.dumps(plan).encode(), Content_Type="application/json")

    def do_GET(self):
        server = self.server
        server.requests.append((self.command, self.path, self.headers["User-Agent"]))
        routes = {
            r"/([^/]+/[^/]+)/resolve/\w+/([^/]+)": self._file,
            r"/api/models/.*/xet-read-token/\w+": self._token,
            r"/v1/reconstructions?/(\w+)": self._reconstruction,
            r"/xorb/(\w+)": lambda key: self._send(206, b"".join(_packed(server.stored[key]))),
            r"/cdn/(\w+)": lambda key: self._send(200, server.stored[key]),
        }
        for pattern, answer in routes.items():
            if not server.fails_with and (found := re.fullmatch(pattern, self.path)):
                return answer(*found.groups())
        return self._send(server.fails_with or 404)

    do_HEAD = do_POST = do_GET

    def do_CONNECT(self):
        self.send_error(407)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder):
    """Its `fails_with` sets a status for every request, and `drops` leaves out every body."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        address = f"127.0.0.1:{server.server_port}"
        vars(server).update(folder=Path(folder), address=address, url=f"http://{address}")
        vars(server).update(fails_with=None, drops=False, requests=[], stored={})
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


if __name__ == "__main__":
    with serving(sys.argv[1]) as hub:
        print(hub.url, flush=True)
        threading.Event().wait()
