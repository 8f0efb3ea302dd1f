"""Finds what a replica would fetch from a source, and its mistakes, without a download."""

from functools import partial

from headrace_core.errors import BadInput
from headrace_core.units import format_bytes
from serve.weights.for_engine.select import select_model
from serve.weights.for_engine.use import EngineUse
from serve.weights.listing import read_from_store
from serve.weights.retry import Retries
from serve.weights.selection import describe_left_out
from serve.weights.source import PackedSource, Source, total_bytes


def describe_fetch(source: Source | PackedSource, use: EngineUse) -> tuple[str, int]:
    """Says what the engine needs of a source, in words and in bytes.

    Raises what would stop a replica before its pull.
    """
    retries = Retries()
    retries.patience_s = retries.first_contact_patience_s  # somebody is waiting for the answer
    if isinstance(source, PackedSource):
        size_bytes = total_bytes(retries.call(source.list_archives, first_contact=True))
        size = format_bytes(size_bytes)
        return f"{size} of archives, whose files are known only after the download", size_bytes
    listing = retries.call(source.list_files, first_contact=True)
    read = partial(read_from_store, source, retries, None)
    selection = select_model(listing, source.name, read, use)
    if selection.missing_tokenizer:
        raise BadInput(selection.missing_tokenizer)
    text = f"{len(selection.files)} files, {format_bytes(total_bytes(selection.files))}"
    text += f", for the {use.engine} engine"
    if left_out := sorted(set(listing).difference(selection.files)):
        text += f"; left out {describe_left_out(left_out)}"
    return text, total_bytes(selection.files)
