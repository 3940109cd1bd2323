"""Shows PyInstaller where the package is. It cannot follow the import hook of an editable install."""

from pathlib import Path
from typing import Any


def pre_find_module_path(api: Any) -> None:
    api.search_dirs = [str(Path(__file__).parents[3])]
