"""`headrace check`."""

from headrace.cli.options import Files, Json


def check(files: Files, as_json: Json = False) -> None:
    """Say what manifests will run, and what in them is ignored or refused."""
    from headrace.check import check

    check(files, as_json)
