"""`callboard schema`."""

import json

import click

from callboard.protocols.schema import protocol_schema


@click.command()
def schema() -> None:
    """Print the JSON Schema of the message protocol."""
    click.echo(json.dumps(protocol_schema(), indent=2))
