"""Formats the output of a job's ranks."""

from headrace_core.text import strip_controls


def format_line(rank: str, line: bytes) -> str:
    """Of a progress bar that redraws itself, only the last picture."""
    return strip_controls(
        f"[{rank}] {line.decode(errors='replace').rstrip().rpartition(chr(13))[2]}"
    )
