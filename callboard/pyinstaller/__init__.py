"""The hooks with which PyInstaller freezes an application that uses Callboard. It finds them by an entry point."""

from pathlib import Path


def hook_folders() -> list[str]:
    return [str(Path(__file__).parent)]
