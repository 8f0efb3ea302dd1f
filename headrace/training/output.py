"""Formats the output of a job's ranks."""

from headrace_core.text import plain


def prefixed(rank: str, line: bytes) -> str:
    """Of a progress bar that redraws itself, only the last picture."""
    return plain(f"[{rank}] {line.decode(errors='replace').rstrip().rpartition(chr(13))[2]}")
