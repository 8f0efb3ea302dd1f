"""The `headrace` command, with one file for each subcommand."""

from headrace.cli.main import app

__all__ = ["app"]
