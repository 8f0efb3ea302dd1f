"""Computes attention over a packed batch.

The new tokens of all sequences lie end to end in one row, so the model's matrix products are
shared and nothing is padded. Only attention tells the sequences apart, each with its own KV cache.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from serve.engines.native.schedule import ScheduledSequence

IMPLEMENTATION_NAME = "headrace_packed"  # as registered with transformers
_MIN_GROWTH_TOKENS = 64

# The keys and values of each layer, shaped [1, KV heads, allocated tokens, head size].
KvCache = dict[int, tuple[Tensor, Tensor]]


class PackedBatch:
    """Splits each layer's attention by sequence, for one forward pass."""

    def __init__(self, batch: list[ScheduledSequence]) -> None:
        self._batch = batch
        self._next_layer = 0  # layers call `attend` in order
        for sequence, _ in batch:
            if not sequence.kv_cache:
                sequence.kv_cache = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Stores the next layer's keys and values, and returns its attention output."""
        layer = self._next_layer
        self._next_layer += 1
        lengths = [item.num_tokens for item in self._batch]
        splits = [tensor.split(lengths, dim=2) for tensor in (query, key, value)]
        outputs = []
        for (sequence, _), q, k, v in zip(self._batch, *splits, strict=True):
            keys, values = _append_kv(sequence.kv_cache, layer, sequence.num_computed_tokens, k, v)
            outputs.append(_causal_attention(q, keys, values, **options))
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
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Implements transformers' `AttentionInterface`, which the model calls in each layer."""
    for name in ("s_aux", "position_bias"):
        if kwargs.get(name) is not None:
            raise NotImplementedError(f"its attention uses {name}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = {"scale": scale, "window": sliding_window, "softcap": softcap}
    return packed_batch.attend(query, key, value, **options), None


def _append_kv(
    kv_cache: KvCache, layer: int, start: int, new_keys: Tensor, new_values: Tensor
) -> tuple[Tensor, Tensor]:
    """Writes keys and values at position `start`, and returns the layer's cache up to their end."""
    length = new_keys.shape[2]
    end = start + length
    cached = kv_cache.get(layer)
    if cached is None or cached[0].shape[2] < end:
        allocated_tokens = end + max(_MIN_GROWTH_TOKENS, end // 4)
        keys = new_keys.new_empty(1, new_keys.shape[1], allocated_tokens, new_keys.shape[3])
        values = new_values.new_empty(1, new_values.shape[1], allocated_tokens, new_values.shape[3])
        if cached is not None:
            keys[:, :, :start] = cached[0][:, :, :start]
            values[:, :, :start] = cached[1][:, :, :start]
        kv_cache[layer] = keys, values
    keys, values = kv_cache[layer]
    keys.narrow(2, start, length).copy_(new_keys)
    values.narrow(2, start, length).copy_(new_values)
    return keys.narrow(2, 0, end), values.narrow(2, 0, end)


def _causal_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """Computes the attention of one sequence's new tokens over its KV cache."""
    _, query_heads, query_length, head_size = query.shape
    if window:
        visible_tokens = window + query_length - 1
        keys, values = keys[:, :, -visible_tokens:], values[:, :, -visible_tokens:]
    _, kv_heads, kv_length, _ = keys.shape
    # Query heads that share a KV head become more rows of it, so no keys are copied.
    rows = query.reshape(1, kv_heads, -1, head_size)
    mask = None
    if query_length > 1:
        past_tokens = kv_length - query_length
        mask = torch.ones(query_length, kv_length, dtype=torch.bool, device=query.device)
        mask = mask.tril(past_tokens)
        if window:
            mask = mask.triu(past_tokens - window + 1)
        mask = mask.repeat(query_heads // kv_heads, 1)
    if softcap:  # which torch's fused attention lacks
        scores = torch.tanh(rows @ keys.transpose(2, 3) * (scale / softcap)) * softcap
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf)
        output = scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
    else:
        output = scaled_dot_product_attention(rows, keys, values, attn_mask=mask, scale=scale)
    return output.reshape(1, query_heads, query_length, -1)
