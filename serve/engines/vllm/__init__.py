"""Runs the official vLLM as a child process on a Unix socket, and proxies requests to it."""
