"""Listing and downloading a Hugging Face repository.

The address, token, proxies and offline mode are huggingface_hub's. The transfer is not: its downloader
writes to stderr unless process-wide settings are changed, and cannot be stopped from a callback.
"""

import hashlib
import time
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

import msgspec
from huggingface_hub import constants, get_session, get_token

from callboard.protocols.errors import ModelError

from ..progress import Progress

_LISTING_TIMEOUT = 30.0
_RETRY_DELAYS = (0.1, 1.0, 4.0)


class _Lfs(msgspec.Struct):
    sha256: str | None = None


class _File(msgspec.Struct):
    rfilename: str
    size: int | None = None
    lfs: _Lfs | None = None


class _Listing(msgspec.Struct):
    sha: str = "main"
    siblings: list[_File] = []


def _credentials() -> dict[str, str]:
    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    return {"Authorization": f"Bearer {token}"} if token else {}


class Repository:
    """One commit of a repository, so that files fetched one by one belong together."""

    def __init__(self, name: str) -> None:
        self.name = name
        listing = self._list()
        self._revision = listing.sha
        self.files = {file.rfilename: file for file in listing.siblings}

    def download(self, name: str, target: Path, progress: Progress) -> None:
        if name not in self.files:
            raise ModelError(f"{self.name} lacks the file {name}.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as stream:
            self._transfer_with_retries(self.files[name], stream, progress)
        self._verify(self.files[name], target, progress)

    def _list(self) -> _Listing:
        url = f"{constants.ENDPOINT}/api/models/{self.name}?blobs=true"
        try:
            response = get_session().get(url, headers=_credentials(), timeout=_LISTING_TIMEOUT)
        except Exception as error:  # the HTTP library, and so its errors, depends on the hub's version
            raise ModelError(
                f"{self.name} is not a local path, is not in the cache, and {constants.ENDPOINT} "
                f"cannot be reached: {error}"
            ) from error
        if response.status_code in (401, 403, 404):
            raise ModelError(
                f"{self.name} is neither a local path nor a repository that {constants.ENDPOINT} offers "
                f"(HTTP {response.status_code}). If it is private, set HF_TOKEN."
            )
        if response.status_code != 200:
            raise ModelError(f"{constants.ENDPOINT} answered HTTP {response.status_code} for {self.name}.")
        try:
            return msgspec.json.decode(response.content, type=_Listing)
        except msgspec.DecodeError as error:
            raise ModelError(f"{constants.ENDPOINT} sent no file list for {self.name}: {error}") from error

    def _transfer_with_retries(self, file: _File, stream: BinaryIO, progress: Progress) -> None:
        failures = furthest = 0
        while True:
            try:
                return self._transfer(file, stream, progress)
            except (ModelError, OSError):
                raise
            except Exception as error:
                if stream.tell() > furthest:
                    failures, furthest = 0, stream.tell()
                if failures == len(_RETRY_DELAYS):
                    raise ModelError(
                        f"Could not download {file.rfilename} of {self.name}: {error}"
                    ) from error
                time.sleep(_RETRY_DELAYS[failures])
                failures += 1

    def _transfer(self, file: _File, stream: BinaryIO, progress: Progress) -> None:
        """Fetch what `stream` still lacks."""
        stage = f"Downloading {file.rfilename}"
        progress(stage, stream.tell(), file.size or 0)
        url = f"{constants.ENDPOINT}/{self.name}/resolve/{self._revision}/{quote(file.rfilename)}"
        headers = _credentials() | {"Accept-Encoding": "identity"}
        if stream.tell():
            headers["Range"] = f"bytes={stream.tell()}-"
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
            self._check_status(file, response.status_code)
            if response.status_code != 206:
                stream.seek(0)
                stream.truncate()
            remaining = int(response.headers.get("Content-Length", 0))
            total = file.size or (stream.tell() + remaining if remaining else 0)
            for chunk in response.iter_bytes():
                stream.write(chunk)
                progress(stage, stream.tell(), total)

    def _check_status(self, file: _File, status: int) -> None:
        if status in (401, 403):
            raise ModelError(
                f"Access to {file.rfilename} of {self.name} was refused (HTTP {status}). If the repository "
                "is gated, accept its terms on its page and set HF_TOKEN."
            )
        if status in (408, 429) or status >= 500:
            raise RuntimeError(f"HTTP {status}")  # worth another try
        if status not in (200, 206):
            raise ModelError(f"Could not download {file.rfilename} of {self.name}: HTTP {status}.")

    def _verify(self, file: _File, path: Path, progress: Progress) -> None:
        size = path.stat().st_size
        if file.size not in (None, size):
            raise ModelError(f"{file.rfilename} of {self.name} arrived with {size} bytes of {file.size}.")
        if file.lfs is None or file.lfs.sha256 is None:
            return
        checksum = hashlib.sha256()
        with path.open("rb") as stream:
            while chunk := stream.read(1 << 22):
                checksum.update(chunk)
                progress(f"Checking {file.rfilename}", stream.tell(), size)
        if checksum.hexdigest() != file.lfs.sha256:
            raise ModelError(f"{file.rfilename} of {self.name} arrived damaged: its checksum is wrong.")
