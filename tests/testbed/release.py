"""The last release, taken from this repository's history."""

COMMIT = "e0fbdc6a134f60325fbff485f26f3544f2234cb2"
