"""Three teams with different limits, for tests of their bill under `up` and on a cluster."""

from collections import defaultdict

import anthropic
import openai

KEYS = """\
sk-search name=search rpm=3
sk-support name==SUM(A1) daily-tokens=200
sk-broken rpm=lots
sk-lab name=lab concurrency=4 tpm=100000
"""
SECRET = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}}
SECRET["stringData"] = {"teams": KEYS}
USES_SECRET = {"headrace.dev/api-keys-secret": "keys"}
HELLO = [{"role": "user", "content": "Hello there"}]


class Teams:
    """Sends each team's requests with a real client, and adds up the usage that they were told."""

    def __init__(self, url, model):
        self.url, self.model = url, model
        self.bill = defaultdict(lambda: [0, 0, 0])

    def search(self):
        """Streams a chat without asking for its usage, and counts the same one when it is not."""
        request = {"model": self.model, "messages": HELLO, "max_tokens": 6}
        with self._openai("sk-search") as client:
            usage = client.chat.completions.create(**request).usage
            self._add("search", usage.prompt_tokens, usage.completion_tokens)
            chunks = list(client.chat.completions.create(**request, stream=True))
            assert not any(chunk.usage for chunk in chunks)
            self._add("search", usage.prompt_tokens, usage.completion_tokens)

    def support(self):
        with self._openai("sk-support") as client:
            usage = client.completions.create(model=self.model, prompt="a b", max_tokens=110).usage
        self._add("=SUM(A1)", usage.prompt_tokens, usage.completion_tokens)

    def lab(self):
        with (
            anthropic.Anthropic(base_url=self.url, api_key="sk-lab", max_retries=0) as client,
            client.messages.stream(model=self.model, messages=HELLO, max_tokens=4) as stream,
        ):
            usage = stream.get_final_message().usage
        cached = usage.cache_read_input_tokens or 0
        self._add("lab", usage.input_tokens + cached, usage.output_tokens)

    def _openai(self, key):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def _add(self, name, prompt_tokens, completion_tokens):
        for index, count in enumerate((1, prompt_tokens, completion_tokens)):
            self.bill[name][index] += count


def bill_in(rows):
    return {r["key"]: [r["requests"], r["prompt_tokens"], r["completion_tokens"]] for r in rows}
