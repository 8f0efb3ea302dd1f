"""Load against a real server."""
