"""Describes OpenAI's chat completions and completions."""

from collections.abc import Mapping
from typing import Any

from serve.api.apis.api import Api
from serve.api.paths import CHAT, COMPLETIONS
from serve.api.prefixes import prefix_hashes


class Completions(Api):
    operations = {CHAT: "chat", COMPLETIONS: "text_completion"}
    has_stream_options = True
    max_tokens_fields = ("max_completion_tokens", "max_tokens")

    def prefix_hashes(self, fields: Mapping[str, Any]) -> tuple[int, ...]:
        return prefix_hashes(fields)
