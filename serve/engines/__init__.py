"""What turns a request into tokens: vLLM, or our own batching loop."""
