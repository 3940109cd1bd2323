"""Downloads one file through `hf_hub_download`, with progress, a checksum, and resuming after any interruption.

huggingface_hub gives up after five seconds without a network, and then deletes its temporary file. A hard link to
that file keeps the bytes, and the next try or the next run continues them with a range request. Retries back off
exponentially, and their count starts again whenever more bytes have arrived.
"""

import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from callboard.protocols.errors import ModelError

from ..progress import Progress
from . import cache, etags, hub_cache
from .hub_call import HubCall

RETRY_DELAYS = (0.1, 1.0, 2.0, 4.0, 8.0, 15.0)


def download(repo: str, revision: str, name: str, progress: Progress) -> Path:
    cache.note_fetching(repo, Path(name).suffix)
    call = HubCall(f"Downloading {name}")
    path = call.run(_Download(repo, revision, name, call).run, progress)
    progress(f"Downloading {name}", path.stat().st_size, path.stat().st_size)
    return path


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind one of the hub's errors."""
    status: int | None = getattr(getattr(error, "response", None), "status_code", None)
    return status or (status_of(error.__cause__) if error.__cause__ else None)


class _Download:
    def __init__(self, repo: str, revision: str, name: str, call: HubCall) -> None:
        self._repo, self._revision, self._name, self._call = repo, revision, name, call
        self._blobs = hub_cache.folder_of(repo) / "blobs"
        self._etag = ""
        self._done = self._size = 0

    def run(self) -> Path:
        failures = furthest = 0
        while True:
            try:
                return self._attempt()
            except ModelError:
                raise
            except Exception as error:
                if self._done > furthest:
                    failures, furthest = 0, self._done
                if failures == len(RETRY_DELAYS) or not _is_transient(error):
                    raise ModelError(why_not_downloaded(self._repo, self._name, error)) from error
                self._call.sleep(RETRY_DELAYS[failures])
                failures += 1

    def _attempt(self) -> Path:
        url = hf_hub_url(self._repo, self._name, revision=self._revision)
        metadata = get_hf_file_metadata(url)
        self._etag, self._size = metadata.etag or "", metadata.size or 0
        if not re.fullmatch(r"\w[\w.-]*", self._etag):
            raise ModelError(f"Could not download {self._name} of {self._repo}: the hub gave no usable ETag.")
        blob, kept = self._blobs / self._etag, self._blobs / f"{self._etag}.incomplete"
        with cache.locked(blob, self._call.report):
            if kept.exists() and not blob.exists():
                self._resume(url, kept, blob)
            checked = blob.exists()
            path = Path(
                hf_hub_download(
                    self._repo,
                    self._name,
                    revision=self._revision,
                    tqdm_class=self._bar(),
                )
            )
            kept.unlink(missing_ok=True)
            if not checked and not self._is_whole(path):
                for file in (path.resolve(), blob, path):
                    file.unlink(missing_ok=True)
                raise ModelError(f"{self._name} of {self._repo} arrived damaged: its checksum is wrong.")
        hub_cache.claim_main(self._repo, self._revision)
        return path

    def _resume(self, url: str, kept: Path, blob: Path) -> None:
        for temporary in self._temporary_files():
            if temporary.samefile(kept):  # left by a process that was killed
                temporary.unlink()
        start = kept.stat().st_size
        if 0 < start <= self._size:
            with kept.open("ab") as stream:
                http_get(
                    url,
                    stream,
                    resume_size=start,
                    headers=build_hf_headers(),
                    expected_size=self._size,
                    tqdm_class=self._bar(),
                )
            if self._is_whole(kept):
                kept.replace(blob)
        kept.unlink(missing_ok=True)

    def _temporary_files(self) -> list[Path]:
        return list(self._blobs.glob(f"{self._etag}.*.incomplete"))

    def _is_whole(self, path: Path) -> bool:
        # A mirror can make up ETags of other lengths.
        report = partial(self._call.report, f"Checking {self._name}")
        return not etags.is_sha256(self._etag) or etags.has_content(path, self._etag, report)

    def _begin(self, done: int) -> None:
        # Some file systems have no hard links. There, a download that is given up starts over.
        with suppress(OSError):
            if temporary := max(self._temporary_files(), key=os.path.getmtime, default=None):
                os.link(temporary, self._blobs / f"{self._etag}.incomplete")
        self._done = 0
        self._advance(done)

    def _advance(self, count: float | None) -> None:
        self._done += int(count or 0)
        self._call.report(f"Downloading {self._name}", self._done, self._size)

    def _bar(self) -> Any:
        """The class that the hub makes its progress bar from, once it has opened its temporary file."""
        transfer = self

        class Bar:
            def __init__(self, initial: int = 0, total: int | None = None, **_: object) -> None:
                self.n, self.total = initial, total
                transfer._begin(initial)

            def update(self, count: float | None = 1) -> None:
                transfer._advance(count)

            def update_transfer(self, count: int) -> None:
                """Without this method, a Xet transfer would make a second bar and count its bytes twice."""

            def __enter__(self) -> "Bar":
                return self

            def __exit__(self, *_: object) -> None:
                pass

            def __getattr__(self, name: str) -> Any:
                return lambda *_, **__: None  # the rest of a bar only draws

        return Bar


def why_not_downloaded(repo: str, name: str, error: Exception) -> str:
    status = status_of(error)
    if status in (401, 403):
        return (
            f"Access to {name} of {repo} was refused (HTTP {status}). If the repository "
            "is gated, accept its terms on its page and set HF_TOKEN."
        )
    return f"Could not download {name} of {repo}: {f'HTTP {status}' if status else error}."


def _is_transient(error: Exception) -> bool:
    if status := status_of(error):
        return status in (408, 429) or status >= 500
    from_disk = isinstance(error, OSError) and error.errno is not None
    return not (from_disk or isinstance(error, OfflineModeIsEnabled | ValueError | TypeError))
