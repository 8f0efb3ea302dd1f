"""Models a replica's prefix cache, and the hashes by which the gateway routes a request to it."""

from collections import OrderedDict

from loadtest.workload import BLOCK_TOKENS, ScheduledRequest
from serve.api.prefixes import prefix_hashes

BYTES_PER_TOKEN = 4  # roughly, for English
_HASHED_BLOCKS = 4  # the gateway hashes only the start of a prompt


class SimulatedPrefixCache:
    """Evicts the least recently used block first, and a prompt's last block first, as vLLM does."""

    def __init__(self, size_tokens: int) -> None:
        self._max_blocks = size_tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def add(self, blocks: tuple[int, ...]) -> int:
        """Caches a prompt's blocks, and returns how many leading ones were already cached."""
        misses = (index for index, block in enumerate(blocks) if block not in self._blocks)
        hits = next(misses, len(blocks))
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._max_blocks:
            self._blocks.popitem(last=False)
        return hits


def prefix_hashes_of(request: ScheduledRequest) -> tuple[int, ...]:
    """Returns the gateway's prefix hashes for a made-up prompt that has the request's blocks."""
    block_bytes = BLOCK_TOKENS * BYTES_PER_TOKEN
    text = "".join(str(block).ljust(block_bytes) for block in request.blocks[:_HASHED_BLOCKS])
    return prefix_hashes({"prompt": text[: request.prompt_tokens * BYTES_PER_TOKEN]})
