"""Names the inference routes."""

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
GENERATING_PATHS = frozenset({CHAT, COMPLETIONS, "/v1/responses"})
# Nothing else reaches an engine: vLLM also has routes that put it to sleep or load adapters.
INFERENCE_PATHS = GENERATING_PATHS | {"/v1/embeddings", "/v1/rerank", "/v1/score"}
KSERVE_PREFIX = "/openai"  # KServe serves the same routes under it
