"""Models a replica's prefix cache, and the hashes by which the gateway routes a request to it."""

import math
from collections import OrderedDict

from loadtest.workload import ScheduledRequest
from serve.api.prefixes import prefix_hashes

BYTES_PER_TOKEN = 4  # roughly, for English
_HASHED_TOKENS = 2048  # the gateway hashes less than this much of a prompt


class SimulatedPrefixCache:
    """Evicts the least recently used block first, and a prompt's last block first, as vLLM does."""

    def __init__(self, size_tokens: int) -> None:
        self._size_tokens = size_tokens
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def add(self, request: ScheduledRequest) -> int:
        """Caches a prompt's blocks, and returns how many leading ones were already cached."""
        blocks = request.blocks
        misses = (index for index, block in enumerate(blocks) if block not in self._blocks)
        hits = next(misses, len(blocks))
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        max_blocks = self._size_tokens // request.block_tokens
        while len(self._blocks) > max_blocks:
            self._blocks.popitem(last=False)
        return hits


def prefix_hashes_of(request: ScheduledRequest) -> tuple[int, ...]:
    """Returns the gateway's prefix hashes for a made-up prompt that has the request's blocks."""
    block_bytes = request.block_tokens * BYTES_PER_TOKEN
    hashed_blocks = request.blocks[: math.ceil(_HASHED_TOKENS / request.block_tokens)]
    text = "".join(str(block).ljust(block_bytes) for block in hashed_blocks)
    return prefix_hashes({"prompt": text[: request.prompt_tokens * BYTES_PER_TOKEN]})
