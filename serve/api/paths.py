"""Names the routes that an engine answers in a way of its own. `serve.api.apis` lists them all."""

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
EMBEDDINGS = "/v1/embeddings"
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
TOKENIZE = "/tokenize"
DETOKENIZE = "/detokenize"
KSERVE_PREFIX = "/openai"  # KServe serves the same routes under it
