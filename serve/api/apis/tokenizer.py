"""Describes vLLM's tokenizer routes, which do not run the model."""

from serve.api.apis.api import Api
from serve.api.paths import DETOKENIZE, TOKENIZE


class Tokenizer(Api):
    operations = {TOKENIZE: "tokenize", DETOKENIZE: "detokenize"}
    uses_tokens = False
