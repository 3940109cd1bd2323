"""Where things lie in the Hugging Face cache, which we share with the user's other programs."""

from pathlib import Path

from huggingface_hub import constants

from .cache import write_atomically


def root() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().absolute()


def folder_of(repo: str) -> Path:
    return root() / f"models--{repo.replace('/', '--')}"


def repositories() -> list[str]:
    names = (folder.name.removeprefix("models--").split("--") for folder in root().glob("models--*--*"))
    return sorted("/".join(parts) for parts in names if len(parts) == 2)


def snapshots(repo: str) -> list[Path]:
    """The revisions that are here: the main branch's first, then from new to old."""
    reference = folder_of(repo) / "refs" / "main"
    main = reference.read_text(encoding="utf-8", errors="replace").strip() if reference.is_file() else None
    folders = [folder for folder in folder_of(repo).glob("snapshots/*") if folder.is_dir()]
    return sorted(folders, key=lambda folder: (folder.name != main, -folder.stat().st_mtime))


def files_in(snapshot: Path) -> list[str]:
    return sorted(file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file())


def claim_main(repo: str, revision: str) -> None:
    """Sets `main` if it is unset. A revision that no branch names is pruned, and cannot be found offline."""
    if not (folder_of(repo) / "refs" / "main").exists():
        set_main(repo, revision)


def set_main(repo: str, revision: str) -> None:
    write_atomically(folder_of(repo) / "refs" / "main", revision)
