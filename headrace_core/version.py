"""Holds Headrace's version. The wheel, the command and the default image tags all take it."""

VERSION = "0.2.0"
