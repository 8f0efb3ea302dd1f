"""Floods a gateway that has 512 MiB, and times how long the largest bodies hold an event loop."""
