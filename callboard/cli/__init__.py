"""The command line. Only here does Callboard print, configure logging or take signals."""

import click


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="callboard")
def main() -> None:
    """Share one llama.cpp model between many callers."""
