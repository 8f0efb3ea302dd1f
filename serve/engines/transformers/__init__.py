"""A Hugging Face model under our batching loop. Only `engine` loads without torch."""
