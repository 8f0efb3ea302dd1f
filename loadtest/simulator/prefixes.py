"""A replica's prefix cache, and what the gateway would make of a trace's shared blocks."""

from collections import OrderedDict

from loadtest.workload import BLOCK_TOKENS, ScheduledRequest
from serve.api.prefixes import prefix_hashes

BYTES_PER_TOKEN = 4  # of English, roughly


class PrefixCache:
    """Drops the least recently used block, and of one prompt the last, as vLLM does."""

    def __init__(self, size_tokens: int) -> None:
        self._size = size_tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def read(self, blocks: tuple[int, ...]) -> int:
        """How many leading blocks were there. Afterwards all are."""
        hits = next((i for i, id in enumerate(blocks) if id not in self._blocks), len(blocks))
        for id in reversed(blocks):
            self._blocks[id] = None
            self._blocks.move_to_end(id)
        while len(self._blocks) > self._size:
            self._blocks.popitem(last=False)
        return hits


def affinities_of(request: ScheduledRequest) -> tuple[int, ...]:
    """The gateway's own rule, on a text that is alike where the blocks are. It reads the start."""
    text = "".join(str(id).ljust(BLOCK_TOKENS * BYTES_PER_TOKEN) for id in request.blocks[:4])
    return prefix_hashes({"prompt": text[: request.prompt_tokens * BYTES_PER_TOKEN]})
