"""Presents runs as a table of figures, and as one HTML file that needs no network."""
