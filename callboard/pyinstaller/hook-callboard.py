"""Lists what PyInstaller cannot see in the imports: modules that are loaded by name, libraries and data."""

from PyInstaller.utils.hooks import (
    collect_data_files,
    collect_dynamic_libs,
    collect_submodules,
    copy_metadata,
)

hiddenimports = [
    *collect_submodules(
        "callboard", lambda name: not name.startswith(("callboard.pyinstaller", "callboard.__"))
    ),
    "llama_cpp.mtmd_cpp",
]
binaries = collect_dynamic_libs("llama_cpp", search_patterns=["*.dll", "*.dylib", "*.so", "*.so.?"])
datas = [
    *collect_data_files("callboard", subdir="page/static"),
    *copy_metadata("callboard"),
    *copy_metadata("llguidance"),
]
