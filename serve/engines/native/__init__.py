"""Implements the inference APIs in this process, for the transformers and synthetic engines.

`engine` takes a request through `request` (validation), `sequences` (tokenization), `batcher` (the
loop of steps, each planned by `schedule`), `detokenizer` and `response`. Anthropic's requests are
translated at both ends. `embeddings` and `tokenize` answer the routes that generate nothing.
"""
