"""Attention over a packed batch.

All sequences' new tokens lie end to end in one row, so the model's matrix products are shared
and nothing is padded. Only attention tells the sequences apart, each with its own memory.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from serve.engines.native.sequence import Work

NAME = "headrace_packed"
_GROWTH_TOKENS = 64

Memory = dict[int, tuple[Tensor, Tensor]]  # keys and values by layer: [1, heads, room, size]


class PackedBatch:
    """One forward pass's worth of work."""

    def __init__(self, work: list[Work]) -> None:
        self._work = work
        self._layer = 0
        for sequence, _ in work:
            sequence.memory = sequence.memory or {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        layer, self._layer = self._layer, self._layer + 1
        lengths = [item.length for item in self._work]
        pieces = (tensor.split(lengths, dim=2) for tensor in (query, key, value))
        outputs = [
            _attend(q, *_remember(sequence.memory, layer, sequence.computed, k, v), **options)
            for (sequence, _), q, k, v in zip(self._work, *pieces, strict=True)
        ]
        return torch.cat(outputs, dim=2).transpose(1, 2)


def packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_batch: PackedBatch,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The function that transformers calls in each layer."""
    for name in ("s_aux", "position_bias"):
        if others.get(name) is not None:
            raise NotImplementedError(f"its attention uses {name}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = {"scale": scale, "window": sliding_window, "softcap": softcap}
    return packed_batch.attend(query, key, value, **options), None


def _remember(
    memory: Memory, layer: int, start: int, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    """Adds the new keys and values at `start`, and returns all up to their end."""
    length = key.shape[2]
    end = start + length
    held = memory.get(layer)
    if held is None or held[0].shape[2] < end:
        room = end + max(_GROWTH_TOKENS, end // 4)
        keys, values = (t.new_empty(1, t.shape[1], room, t.shape[3]) for t in (key, value))
        if held is not None:
            keys[:, :, :start], values[:, :, :start] = (t[:, :, :start] for t in held)
        held = memory[layer] = keys, values
    held[0].narrow(2, start, length).copy_(key)
    held[1].narrow(2, start, length).copy_(value)
    return held[0].narrow(2, 0, end), held[1].narrow(2, 0, end)


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    _, heads, new, _ = query.shape
    if window:
        keys, values = keys[:, :, -(window + new - 1) :], values[:, :, -(window + new - 1) :]
    _, shared_heads, seen, _ = keys.shape
    # Query heads that share a key head become more rows of it, so no keys are copied.
    rows = query.reshape(1, shared_heads, -1, query.shape[3])
    mask = None
    if new > 1:
        mask = torch.ones(new, seen, dtype=torch.bool, device=query.device).tril(seen - new)
        if window:
            mask = mask.triu(seen - new - window + 1)
        mask = mask.repeat(heads // shared_heads, 1)
    if softcap:
        scores = torch.tanh(rows @ keys.transpose(2, 3) * (scale / softcap)) * softcap
        scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
        output = scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
    else:
        output = scaled_dot_product_attention(rows, keys, values, attn_mask=mask, scale=scale)
    return output.reshape(1, heads, new, -1)
