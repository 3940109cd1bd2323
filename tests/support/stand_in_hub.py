"""The two routes of the Hugging Face hub that fetching a model uses, served on loopback."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class StandInHub(ThreadingHTTPServer):
    """Offers one repository, `org/repo`. Like the real hub, it redirects downloads."""

    daemon_threads = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.requests = []
        self.downloads = []  # (file, first byte)
        self.faults = []  # one for each coming download: "drop", "damage" or a status

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path == "/api/models/org/repo?blobs=true":
            siblings = [
                {"rfilename": name, "size": len(body), "lfs": {"sha256": hashlib.sha256(body).hexdigest()}}
                for name, body in self.server.files.items()
            ]
            self.answer(200, json.dumps({"sha": "abc", "siblings": siblings}).encode())
        elif self.path.startswith("/org/repo/resolve/abc/"):
            self.answer(302, location=self.path.replace("/org/repo/resolve/abc/", "/files/"))
        elif self.path.startswith("/files/"):
            self.download(unquote(self.path.removeprefix("/files/")))
        else:
            self.answer(401)

    def download(self, name):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.downloads.append((name, start))
        body = self.server.files[name][start:]
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int):
            return self.answer(fault)
        sent = {"drop": body[: len(body) // 2], "damage": body[:-1] + b"?", None: body}[fault]
        self.answer(206 if start else 200, sent, length=len(body))

    def answer(self, status, body=b"", length=None, location=None):
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        self.send_header("X-HF-Warning", "unauthenticated; huggingface_hub would print this")
        if location:
            self.send_header("Location", location)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
