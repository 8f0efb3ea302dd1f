"""Our own OpenAI server and batching loop, under the transformers and synthetic engines."""
