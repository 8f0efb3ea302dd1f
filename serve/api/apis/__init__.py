"""Lists the APIs that are relayed, each in a file that holds what is particular to it.

Nothing else reaches an engine: vLLM also has routes that put it to sleep or load adapters.
"""

from serve.api.apis.anthropic import Messages, TokenCount
from serve.api.apis.api import Api
from serve.api.apis.audio import Audio
from serve.api.apis.completions import Completions
from serve.api.apis.pooling import Pooling
from serve.api.apis.responses import STORED_RESPONSE_PATH, Responses, StoredResponse
from serve.api.apis.tokenizer import Tokenizer

_APIS = (Completions(), Responses(), Messages(), TokenCount(), Pooling(), Tokenizer(), Audio())
_BY_PATH = {path: api for api in _APIS for path in api.operations}
_STORED_RESPONSE = StoredResponse()


def find_api(path: str) -> tuple[Api, str] | None:
    """Returns the API that has a path, and the one method that the path takes."""
    if api := _BY_PATH.get(path):
        return api, "POST"
    if stored := STORED_RESPONSE_PATH.fullmatch(path):
        return _STORED_RESPONSE, "POST" if stored["cancel"] else "GET"
    return None
