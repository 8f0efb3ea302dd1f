"""Quicker float32 products on x86, for weights that were stored in 16 bits.

A step's time goes into reading the weights. FBGEMM reads a copy in 16 bits, laid out for its
kernel, and still multiplies and adds in float32, so the answers stay those of float32.
"""

from functools import partial

import torch

# Of the largest weight. float16 holds all of bfloat16's values but for the minute and the huge.
_MOST_ERROR = 2**-20


def halvable_layers(network: torch.nn.Module) -> list[torch.nn.Linear]:
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return []
    return [
        layer
        for layer in network.modules()
        if type(layer) is torch.nn.Linear and layer.weight.is_cpu
        if layer.weight.dtype == torch.float32
    ]


@torch.inference_mode()
def halve(layers: list[torch.nn.Linear]) -> None:
    """Safe while the network runs. A layer keeps its weight, which a model's code may read."""
    for layer in layers:
        if _survives_halving(layer.weight):
            packed = torch.ops.quantized.linear_prepack_fp16(layer.weight, layer.bias)
            product = partial(torch.ops.quantized.linear_dynamic_fp16, W_prepack=packed)
            layer.forward = product  # type: ignore[method-assign]


def _survives_halving(weight: torch.Tensor) -> bool:
    # In pieces, or the differences would take as much memory again as the largest layer.
    pieces = weight.flatten().split(1 << 18)
    largest = max(float(piece.abs().max()) for piece in pieces)
    return all((piece.half() - piece).abs().max() <= _MOST_ERROR * largest for piece in pieces)
