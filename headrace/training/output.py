"""Formats the output of a job's ranks."""

from headrace_core.text import strip_controls


def format_line(rank: str, line: bytes) -> str:
    """Prefixes a line with its rank. Of a progress bar, only the last state is kept."""
    last_drawn = line.decode(errors="replace").rstrip().rpartition("\r")[2]
    return strip_controls(f"[{rank}] {last_drawn}")
