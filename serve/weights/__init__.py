"""Pulls a model's files from S3, the Hugging Face Hub or a folder, and pushes them to S3."""
