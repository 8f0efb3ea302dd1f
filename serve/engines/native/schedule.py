"""What goes into the next forward pass."""

from dataclasses import dataclass
from typing import NamedTuple

from serve.engines.native.sequence import Sequence, Work


@dataclass(frozen=True)
class Limits:
    sequences: int
    prompt_tokens: int  # per step: what bounds the pause that a long prompt causes the others
    memory_tokens: int


class ScheduledBatch(NamedTuple):
    work: list[Work]
    waiting: list[Sequence]  # these give up any memory they hold, and recompute it later


def plan_step(sequences: list[Sequence], limits: Limits) -> ScheduledBatch:
    """The oldest that fit run: one token for each that generates, and a share of each prompt."""
    admitted = held_tokens = 0
    for sequence in sequences[: limits.sequences]:
        held_tokens += len(sequence.tokens)
        if admitted and held_tokens > limits.memory_tokens:
            break
        admitted += 1

    def unseen(sequence: Sequence) -> int:
        return len(sequence.tokens) - sequence.computed

    work = [Work(sequence, 1) for sequence in sequences[:admitted] if unseen(sequence) == 1]
    prompts = [sequence for sequence in sequences[:admitted] if unseen(sequence) > 1]
    # The oldest prompt gets half, so it cannot starve; the rest goes to whichever will be done
    # soonest, so a short prompt does not wait for a long one.
    shares = {s: min(unseen(s), (limits.prompt_tokens + 1) // 2) for s in prompts[:1]}
    budget = limits.prompt_tokens - sum(shares.values())
    for sequence in sorted(prompts, key=unseen):
        if more := min(budget, unseen(sequence) - shares.get(sequence, 0)):
            shares[sequence] = shares.get(sequence, 0) + more
            budget -= more
    return ScheduledBatch(work + [Work(*share) for share in shares.items()], sequences[admitted:])


def best_lender(sequence: Sequence, others: list[Sequence]) -> tuple[Sequence, int]:
    """The one that has computed the most of this sequence's first tokens, and how many."""

    def shared_tokens(other: Sequence) -> int:
        if other.cache_salt != sequence.cache_salt:
            return 0
        # The last token is always computed, since the next is drawn from its scores.
        most = min(other.computed, len(sequence.tokens) - 1)
        return next((i for i in range(most) if other.tokens[i] != sequence.tokens[i]), most)

    return max(((other, shared_tokens(other)) for other in others), key=lambda pair: pair[1])
