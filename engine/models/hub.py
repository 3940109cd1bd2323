"""A Hugging Face repository, or what the user's cache has of it when the hub cannot be reached."""

from pathlib import Path

from huggingface_hub import HfApi, constants

from callboard.protocols.errors import ModelError

from ..progress import Progress
from . import hub_cache
from .download import download, status_of
from .errand import Errand

_LISTING_TIMEOUT = 10.0


class Repository:
    """One commit of a repository, so that files fetched one by one belong together."""

    def __init__(self, name: str, progress: Progress) -> None:
        self.name = name
        self._progress = progress
        self._snapshots = hub_cache.snapshots(name)
        try:
            self._revision, self.files = Errand(f"Looking up {name}").run(self._list, progress)
            self.reached = True
        except ModelError:
            self.files, self.reached = self._files_here(), False
            if not any(file.lower().endswith((".gguf", ".safetensors")) for file in self.files):
                raise
            self._revision = self._snapshots[0].name

    def download(self, name: str) -> Path:
        path = hub_cache.folder_of(self.name) / "snapshots" / self._revision / name
        return path if path.is_file() else download(self.name, self._revision, name, self._progress)

    def any_revision(self, shards: list[str]) -> Path:
        """The first of a GGUF's files. A model that is here is never updated, so an earlier commit's will do."""
        for snapshot in self._snapshots:
            if all((snapshot / shard).is_file() for shard in shards):
                return snapshot / shards[0]
        first, *_ = [self.download(shard) for shard in shards]
        return first

    def _files_here(self) -> list[str]:
        main, *others = [hub_cache.files_in(snapshot) for snapshot in self._snapshots] or [[]]
        return sorted(
            {*main, *(name for names in others for name in names if name.lower().endswith(".gguf"))}
        )

    def _list(self) -> tuple[str, list[str]]:
        try:
            info = HfApi(constants.ENDPOINT).model_info(self.name, timeout=_LISTING_TIMEOUT)
        except Exception as error:  # the HTTP library, and so its errors, depends on the hub's version
            raise ModelError(self._why(error)) from error
        if not info.sha:
            raise ModelError(f"{constants.ENDPOINT} sent no file list for {self.name}.")
        return info.sha, [file.rfilename for file in info.siblings or []]

    def _why(self, error: Exception) -> str:
        status = status_of(error)
        if status in (401, 403, 404):
            return (
                f"{self.name} is neither a local path nor a repository that {constants.ENDPOINT} offers "
                f"(HTTP {status}). If it is private, set HF_TOKEN."
            )
        if status:
            return f"{constants.ENDPOINT} answered HTTP {status} for {self.name}."
        return (
            f"{self.name} is not a local path, is not in the cache, and {constants.ENDPOINT} "
            f"cannot be reached: {error}"
        )
