"""Defines the `headrace` command, with one file for each subcommand.

The files that are no command are shared by several: options.py, load_options.py, terminal.py,
connect.py, cluster.py and daemon.py.

Every run imports every command's file. So whatever loads pydantic, an HTTP library, boto3 or the
Kubernetes client, which take over a second together, is imported in the function that needs it.
"""

from headrace.cli.main import app

__all__ = ["app"]
