"""The routes of the Hugging Face hub that fetching a model uses, served on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants

from tests.support.probes import PATIENCE
from tests.support.tiny_checkpoints import write_llama


def gguf(name):
    """Resolving reads no further than the magic number."""
    return b"GGUF" + name.encode() * 100


class StandInHub(ThreadingHTTPServer):
    """Offers one repository, `org/repo`. Like the real hub, it redirects downloads."""

    daemon_threads = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revision = "a" * 40
        self.git_hash = "sha1"
        self.files = {}
        self.requests = []
        self.downloads = []  # (file, first byte)
        self.faults = []  # one for each coming download: "drop", "stall", "damage" or a status
        self.released = threading.Event()  # ends a stall

    def offer(self, *names):
        self.files = {name: gguf(name) for name in names}

    def commit(self, changes):
        """A new revision. A file whose content is None is deleted."""
        self.files = {name: body for name, body in (self.files | changes).items() if body is not None}
        self.revision = hashlib.new(self.git_hash, self.revision.encode()).hexdigest()

    def offer_folder(self, folder):
        self.files = {file.name: file.read_bytes() for file in folder.iterdir()}

    def offer_checkpoint(self, folder, **options):
        write_llama(folder, **options)
        self.offer_folder(folder)

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


@contextmanager
def standing_in(monkeypatch, hub_cache):
    with StandInHub() as hub:
        # The constants for this process, and the environment for its children.
        for constant, variable, value in (
            ("ENDPOINT", "HF_ENDPOINT", hub.url),
            ("HF_HUB_CACHE", "HF_HUB_CACHE", str(hub_cache)),
            ("HF_HUB_OFFLINE", "HF_HUB_OFFLINE", False),
            ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
            ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", True),
        ):
            monkeypatch.setattr(constants, constant, value)
            monkeypatch.setenv(variable, str(value))
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 10_000)
        thread = threading.Thread(target=hub.serve_forever, args=[0.01])
        thread.start()
        try:
            yield hub
        finally:
            hub.released.set()
            for hub_call in threading.enumerate():
                if hub_call.name == "callboard-download":
                    hub_call.join(PATIENCE)
            hub.shutdown()
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        name = unquote(self.path.split("/", 5)[-1])
        if self.path.partition("?")[0] == "/api/models/org/repo":
            siblings = [{"rfilename": name} for name in hub.files]
            self.answer(
                200, json.dumps({"id": "org/repo", "sha": hub.revision, "siblings": siblings}).encode()
            )
        elif self.path.startswith("/org/repo/resolve/") and name in hub.files:
            headers = {
                "Location": f"{hub.url}/files/{self.path.split('/', 5)[-1]}",
                **self.describe(name),
            }
            self.answer(302, headers=headers)
        elif self.path.startswith("/files/"):
            self.download(unquote(self.path.removeprefix("/files/")))
        else:
            self.answer(401)

    do_HEAD = do_GET

    def describe(self, name):
        body = self.server.files[name]
        in_lfs = name.endswith((".gguf", ".safetensors"))
        git_id = hashlib.new(self.server.git_hash, b"blob %d\0" % len(body) + body)
        return {
            "X-Repo-Commit": self.server.revision,
            "X-Linked-Etag": (hashlib.sha256(body) if in_lfs else git_id).hexdigest(),
            "X-Linked-Size": len(body),
        }

    def download(self, name):
        if self.command == "HEAD":
            return self.answer(200, headers=self.describe(name))
        start, size = int(self.headers.get("Range", "bytes=0-")[6:-1]), len(self.server.files[name])
        self.server.downloads.append((name, start))
        body = self.server.files[name][start:]
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int):
            return self.answer(fault)
        half = body[: len(body) // 2]
        sent = {"drop": half, "stall": half, "damage": body[:-1] + b"?", None: body}[fault]
        headers = {"Content-Range": f"bytes {start}-{size - 1}/{size}"} if start else {}
        self.answer(206 if start else 200, sent, headers | {"Content-Length": len(body)})
        if fault == "stall":
            self.server.released.wait(30)
            self.wfile.write(body[len(half) :])

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        warning = "unauthenticated; huggingface_hub would print this"
        for key, value in ({"Content-Length": len(body), "X-HF-Warning": warning} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass
