"""Gets a model's files onto this machine, and into S3."""
