"""Builds the listings of well-known kinds of model folder."""

import json

from serve.weights.for_engine.select import select_model
from serve.weights.for_engine.use import EngineUse
from serve.weights.source import File

BIG = 1 << 30  # a number stands for a file of that size, which must not be read
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{0:064}\nsize 269060552\n"


def index(*shards, prefix=""):
    return {"weight_map": {f"{prefix}layer.{n}": shard for n, shard in enumerate(shards)}}


TEXT = {"config.json": {"model_type": "llama"}, "tokenizer.json": 20 << 20}
SINGLE = TEXT | {"model.safetensors": BIG}
SHARDED = TEXT | dict.fromkeys(SHARDS, BIG) | {"model.safetensors.index.json": index(*SHARDS)}
CONSOLIDATED = {"params.json": 300, "tekken.json": 20 << 20, "consolidated.safetensors": 2 * BIG}


def as_source(contents, name="s3://b/m"):
    """Returns a listing, a name and a reader, for files given as sizes, text or JSON."""
    texts = {
        path: (content if isinstance(content, str) else json.dumps(content)).encode()
        for path, content in contents.items()
        if not isinstance(content, int)
    }
    sizes = contents | {path: len(text) for path, text in texts.items()}
    return [File(path, size, "1") for path, size in sizes.items()], name, lambda f: texts[f.path]


def select(contents, engine="vllm", *args, **use):
    use = EngineUse(engine, args, roots=("/mnt/models",), **use)
    return select_model(*as_source(contents), use)


def selected(*args, **use):
    return {file.path for file in select(*args, **use).files}
