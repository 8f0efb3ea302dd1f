"""Tells from a file's name what it is: weights, a part of the tokenizer, or a tool's leftover."""

import re

# Weights in any format, and the index of their shards.
WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|gguf|tensors)(\.index\.json)?")
# The names under which libraries save a whole model, as opposed to an extra head or an adapter.
CHECKPOINT = re.compile(
    r"((pytorch_)?model|consolidated)([-._][^/]*)?\.(safetensors|bin|pt|pth)(\.index\.json)?"
    r"|[^/]*\.gguf"
)
VOCABULARY = re.compile(
    r"tokenizer(?!_config)[^/]*|tekken[^/]*\.json|[^/]*vocab[^/]*|dict\.txt|byte_maps\.json"
    r"|[^/]*\.(model|spm|tiktoken|tokenizer)"
)
# Files that a tokenizer or a processor opens, and that can be large.
TOKENIZER_DATA = re.compile(
    rf"{VOCABULARY.pattern}|[^/]*(config|tokens|merges)[^/]*\.(json|txt)"
    r"|(word_\w+|normalizer|emoji)\.json|[^/]*\.(codes|py|jinja)"
)

_LEFTOVER_FOLDER = re.compile(
    r"\..*|__MACOSX|__pycache__|lost\+found"
    r"|(tmp-|last-|best-)?checkpoints?([-_]?\d+)?|global_step_?\d+|runs|wandb|mlruns|(\w+_)?logs"
    r"|original|metal|onnx|openvino|coreml"
)
_LEFTOVER_FILE = re.compile(
    r"\._.*|\.DS_Store|Thumbs\.db|.*(~|_\$folder\$)"
    r"|.*\.(incomplete|part|partial|aria2|crdownload|tmp|bak|old|orig|swp|lock|log)"
    # The state of a training run.
    r"|(optimizer|scheduler|scaler|rng_state|random_states|training_args)[\w.-]*"
    r"\.(bin|pt|pth|pkl|safetensors)"
    r"|trainer_state\.json|.*_(optim|model)_states\.pt|events\.out\.tfevents.*|.*\.(ckpt|distcp)"
    # Copies of the weights for other runtimes.
    r"|.*\.(h5|msgpack|ot|tflite|onnx|onnx[._]data|nemo|mlmodel|llamafile)(\.index\.json)?"
    r"|openvino_model.*"
    # Archives, data sets, and the pictures of a model card.
    r"|.*\.(zip|tar|tgz|tar\.\w+|7z|parquet|arrow|ipynb|png|jpe?g|gif|webp|svg|mp4|pdf)"
)


def is_leftover(path: str) -> bool:
    """Returns whether git, a trainer, a converter or a downloader left this file beside a model."""
    *folders, name = path.split("/")
    return any(map(_LEFTOVER_FOLDER.fullmatch, folders)) or bool(_LEFTOVER_FILE.fullmatch(name))
