"""Pools a network's hidden states into embeddings, as its sentence-transformers files say."""

from array import array
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from headrace_core.errors import HeadraceError
from serve.api.errors import ApiError
from serve.engines.native.schedule import SchedulerLimits
from serve.engines.transformers.task import read_json, sentence_modules
from serve.engines.transformers.tokenizer import TokenizingModel

_SENTENCE_CONFIG = "sentence_bert_config.json"
_POOLING_MODES = ("cls", "mean", "lasttoken")
_MODULES = ("Transformer", "Pooling", "Dense", "Normalize")
_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU)}


class TorchEmbeddingModel(TokenizingModel):
    """Implements `EmbeddingModel` with an encoder or a decoder, on padded batches."""

    def __init__(
        self,
        network: Any,
        tokenizer: Any,
        limits: SchedulerLimits,
        context_tokens: int,
        folder: Path,
    ) -> None:
        super().__init__(network, tokenizer, limits, context_tokens)
        network.config.use_cache = False
        modules = sentence_modules(folder)
        folders = dict(modules)
        if unknown := [name for name in folders if name not in _MODULES]:
            raise HeadraceError(f"the model cannot be loaded: it has a {unknown[0]} module")
        if "Pooling" in folders:
            self._pooling = _read_pooling_mode(folders["Pooling"])
        else:
            is_decoder = any(getattr(layer, "is_causal", False) for layer in network.modules())
            self._pooling = "lasttoken" if is_decoder else "cls"
        self._projection = nn.Sequential(*(_load_dense(p) for n, p in modules if n == "Dense"))
        self._normalizes = "Normalize" in folders or "Pooling" not in folders
        self._lowers_case = bool(read_json(folder / _SENTENCE_CONFIG).get("do_lower_case"))

        size = len(self.embed([self.encode("a")], None)[0])
        self.matryoshka_dimensions: Collection[int] = ()
        if listed := getattr(network.config, "matryoshka_dimensions", None):
            self.matryoshka_dimensions = [dimensions for dimensions in listed if dimensions <= size]
        elif getattr(network.config, "is_matryoshka", False):
            self.matryoshka_dimensions = range(1, size + 1)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return super().encode(text.lower() if self._lowers_case else text, add_special_tokens)

    @torch.inference_mode()
    def embed(self, prompts: list[list[int]], dimensions: int | None) -> list["array[float]"]:
        device = self._network.device
        tokens = nn.utils.rnn.pad_sequence([torch.tensor(p) for p in prompts], batch_first=True)
        lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        mask = torch.arange(tokens.shape[1], device=device) < lengths[:, None]
        output = self._network(input_ids=tokens.to(device), attention_mask=mask.long())
        pooled = self._pool(output.last_hidden_state.float(), mask, lengths)
        vectors = self._projection(pooled.cpu())[:, :dimensions]
        if self._normalizes:
            vectors = nn.functional.normalize(vectors)
        if not vectors.isfinite().all():
            raise ApiError(500, "The model's embedding is not finite; try --dtype=float32.")
        return [array("f", vector.tolist()) for vector in vectors]

    def _pool(self, states: Tensor, mask: Tensor, lengths: Tensor) -> Tensor:
        if self._pooling == "cls":
            return states[:, 0]
        if self._pooling == "lasttoken":
            return states[torch.arange(len(states)), lengths - 1]
        return states.masked_fill(~mask[..., None], 0).sum(1) / lengths[:, None]


def max_input_tokens(folder: Path, network: Any, max_positions: int) -> int:
    """Returns the longest input: what the model was trained for, if its positions reach so far."""
    positions = getattr(getattr(network, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(positions, "padding_idx", None)
    if padding_index is not None:  # RoBERTa and its kin count positions from there
        max_positions -= padding_index + 1
    trained_tokens = read_json(folder / _SENTENCE_CONFIG).get("max_seq_length")
    return min(trained_tokens or max_positions, max_positions)


def _read_pooling_mode(folder: Path) -> str:
    """Reads `"pooling_mode": "mean"`, or the older `"pooling_mode_mean_tokens": true`."""
    config = read_json(folder / "config.json")
    prefix = "pooling_mode_"
    flags = [key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]]
    older = "+".join(flag.removesuffix("_tokens").removesuffix("_token") for flag in flags)
    mode = str(config.get("pooling_mode") or older)
    if mode not in _POOLING_MODES:
        raise HeadraceError(
            f"the model cannot be loaded: the pooling mode in {folder.name}/config.json is "
            f"{mode or 'missing'}, and must be one of {', '.join(_POOLING_MODES)}"
        )
    return mode


def _load_dense(folder: Path) -> nn.Module:
    config = read_json(folder / "config.json")
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    if (folder / "model.safetensors").exists():
        weights = load_file(folder / "model.safetensors")
    else:
        weights = torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
    linear.load_state_dict({key.removeprefix("linear."): value for key, value in weights.items()})
    activation = config.get("activation_function", "Identity").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise HeadraceError(f"the model cannot be loaded: {folder.name} uses {activation}")
    return nn.Sequential(linear, _ACTIVATIONS[activation]())
