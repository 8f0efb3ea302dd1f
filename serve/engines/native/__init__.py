"""Implements the OpenAI API with continuous batching, for the transformers and synthetic engines.

`engine` takes a request through `request` (validation), `batcher` (the loop of steps, each planned
by `schedule`), `detokenizer` and `response`.
"""
