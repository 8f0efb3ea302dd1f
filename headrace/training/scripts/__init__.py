"""Holds programs that run in the user's image. They import no Headrace, and suit Python 3.8."""
