"""The command line. Only here does Callboard print, configure logging or take signals."""

from pkgutil import resolve_name

import click

_COMMANDS = {
    "serve": "serve:serve",
    "chat": "chat:chat",
    "pull": "store:pull",
    "list": "store:list_models",
    "rm": "store:rm",
    "doctor": "doctor:doctor",
    "bench": "bench:bench",
    "schema": "schema:schema",
}


class _LazyGroup(click.Group):
    """Imports only the command that runs, so that a server does not carry the benchmark in its memory."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = resolve_name(f"{__name__}.{_COMMANDS[cmd_name]}")
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="callboard")
def main() -> None:
    """Share llama.cpp models between many callers."""
