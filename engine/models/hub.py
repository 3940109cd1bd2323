"""A Hugging Face repository, or what the user's cache has of it when the hub cannot be reached."""

from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_url

from callboard.protocols.errors import ModelError

from ..progress import Progress
from . import etags, hub_cache
from .download import download, status_of, why_not_downloaded
from .hub_call import HubCall

_LISTING_TIMEOUT = 10.0


class Repository:
    """One commit of a repository, so that files fetched one by one belong together."""

    def __init__(self, name: str, progress: Progress) -> None:
        self.name = name
        self._progress = progress
        self._snapshots = hub_cache.snapshots(name)
        self._etags: dict[str, str] = {}
        try:
            self.revision, self.files = HubCall(f"Looking up {name}").run(self._list, progress)
            self.reached = True
        except ModelError:
            self.files, self.reached = self._files_here(), False
            if not any(file.lower().endswith((".gguf", ".safetensors")) for file in self.files):
                raise
            self.revision = self._snapshots[0].name
        self._snapshot = hub_cache.folder_of(name) / "snapshots" / self.revision

    def download(self, name: str) -> Path:
        path = self._snapshot / name
        return path if path.is_file() else download(self.name, self.revision, name, self._progress)

    def any_revision(self, shards: list[str]) -> Path:
        """The first of a GGUF's files. Only a pull updates a model, so an earlier commit's will do."""
        for snapshot in self._snapshots:
            if all((snapshot / shard).is_file() for shard in shards):
                return snapshot / shards[0]
        first, *_ = [self.download(shard) for shard in shards]
        return first

    def latest(self, shards: list[str], known: Path | None) -> Path:
        """The first of a GGUF's files as this commit has them. `known` or an earlier commit's may be equal."""
        earlier = [snapshot / shards[0] for snapshot in self._snapshots]
        for first in dict.fromkeys([known, *earlier] if known else earlier):
            if all(self._is_latest(shard, first.with_name(Path(shard).name)) for shard in shards):
                return first.with_name(Path(shards[0]).name)
        first, *_ = [self.download(shard) for shard in shards]
        return first

    def etag(self, name: str) -> str:
        """What stands for the file's content in this commit. Empty if only the hub knows, and is out of reach."""
        path = self._snapshot / name
        if (linked := etags.linked_etag(path)) or not self.reached:
            return linked or ""
        if name not in self._etags:
            call = HubCall(f"Looking up {self.name}")
            self._etags[name] = call.run(partial(self._ask_etag, name), self._progress)
        return self._etags[name]

    def was_fetched_before(self, name: str, time: float) -> bool:
        path = self._snapshot / name
        return path.is_file() and path.lstat().st_mtime <= time

    def move_main(self) -> None:
        """Points `main` at this commit, so that `hf cache prune` takes the earlier commits and leaves this one."""
        if self._snapshot.is_dir():
            hub_cache.set_main(self.name, self.revision)

    def _is_latest(self, name: str, path: Path) -> bool:
        if not path.is_file():
            return False
        if path == self._snapshot / name:
            return True
        if linked := etags.linked_etag(path):
            return linked == self.etag(name)
        return etags.has_content(path, self.etag(name), partial(self._progress, f"Checking {name}"))

    def _ask_etag(self, name: str) -> str:
        try:
            etag = get_hf_file_metadata(hf_hub_url(self.name, name, revision=self.revision)).etag
        except Exception as error:
            raise ModelError(why_not_downloaded(self.name, name, error)) from error
        if not etag:
            raise ModelError(f"{constants.ENDPOINT} gave no ETag for {name} of {self.name}.")
        return etag

    def _files_here(self) -> list[str]:
        main, *others = [hub_cache.files_in(snapshot) for snapshot in self._snapshots] or [[]]
        return sorted(
            {*main, *(name for names in others for name in names if name.lower().endswith(".gguf"))}
        )

    def _list(self) -> tuple[str, list[str]]:
        try:
            info = HfApi(constants.ENDPOINT).model_info(self.name, timeout=_LISTING_TIMEOUT)
        except Exception as error:  # huggingface_hub lets its HTTP library's errors through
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
