"""The official vLLM as a child process on a Unix socket, with its API relayed."""
