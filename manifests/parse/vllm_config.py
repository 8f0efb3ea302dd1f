"""Reads the YAML file that vLLM's `--config` names, whose top-level fields are flags."""

import re

from headrace_core.errors import BadInput
from manifests.parse.command_line import API_KEY_FLAG, flag_name
from manifests.parse.documents import parse_documents

CONFIG_FLAG = "config"
CONFIG_PATH = re.compile(rf"(?<!\S)--{CONFIG_FLAG}[=\s]+[\"']?([^\s\"';&|]+)")  # in a command line


def config_flags(content: bytes) -> dict[str, list[str]]:
    """Returns the values of each flag that the file sets.

    Of a file that is malformed, it returns only whether it names an API key.
    """
    try:
        documents = parse_documents(content, CONFIG_FLAG)
    except BadInput:
        return {API_KEY_FLAG: []} if re.search(rb"(?m)^api[-_]k", content) else {}
    return {
        flag_name(f"--{name}"): list(map(str, value if isinstance(value, list) else [value]))
        for document in documents
        for name, value in document.body.items()
    }
