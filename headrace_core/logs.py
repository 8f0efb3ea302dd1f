"""Writes logs as JSON lines, each with the id of the request that it is about."""

import logging
import os
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

import orjson

FORMAT_VARIABLE = "HEADRACE_LOG_FORMAT"
request_id: ContextVar[str] = ContextVar("request_id", default="")


def wants_json() -> bool:
    """Returns whether logs are to be JSON, which is the default in a cluster."""
    in_cluster = "KUBERNETES_SERVICE_HOST" in os.environ
    return os.environ.get(FORMAT_VARIABLE, "json" if in_cluster else "text") == "json"


def write_json(level: str, logger: str, message: str, **log_fields: Any) -> None:
    """Writes one log line to standard error.

    Request logs call this directly, since `logging` would cost more than the rest of a request.
    """
    line = {"time": datetime.now(UTC), "level": level, "logger": logger, "message": message}
    if id := request_id.get():
        line["request_id"] = id
    sys.stderr.buffer.write(orjson.dumps(line | log_fields, option=orjson.OPT_APPEND_NEWLINE))
    sys.stderr.buffer.flush()


class JsonHandler(logging.Handler):
    """Sends the records of `logging` through `write_json`."""

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record).encode(errors="replace").decode()
        write_json(record.levelname.lower(), record.name, message.rstrip())
