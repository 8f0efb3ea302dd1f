"""Describes the routes of vLLM's pooling models, which read a text and generate none."""

from serve.api.apis.api import Api, Json, Tokens, count
from serve.api.paths import EMBEDDINGS


class Pooling(Api):
    operations = {
        **dict.fromkeys((EMBEDDINGS, "/v2/embed"), "embeddings"),
        **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), "rerank"),
        **dict.fromkeys(("/score", "/v1/score"), "score"),
        "/classify": "classify",
        "/pooling": "pooling",
    }

    def tokens(self, answer: Json, before: Tokens | None = None) -> Tokens | None:
        meta = answer.get("meta")  # Cohere's place for them
        if isinstance(meta, dict) and "billed_units" in meta:
            return Tokens(prompt=count(meta["billed_units"], "input_tokens"))
        return super().tokens(answer)
