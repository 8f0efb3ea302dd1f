"""Reads the flags that are about vLLM's HTTP front, whose place the gateway takes."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from headrace_core.errors import FieldPath
from manifests.kinds.inference_service.server_inputs import ServerInputs, UnknownSetting
from manifests.parse.command_line import Flag, split_flags
from manifests.spec import Cors

_MAX_NAMES = 100


class FrontFlags(NamedTuple):
    """The fields of `ServiceSpec` that these flags set."""

    aliases: tuple[str, ...]
    cors: Cors | None
    context_tokens: int
    forces_usage: bool
    continuous_usage: bool


def read_front_flags(
    args: Sequence[str], inputs: ServerInputs, args_path: FieldPath, warnings: list[str]
) -> FrontFlags:
    """A value that cannot be used is warned of, since the first release ran with any."""
    flags: dict[str, Flag] = {flag.name: flag for flag in split_flags(args)}  # the last one wins

    def values(name: str) -> list[str]:
        try:
            stated = flags[name].values if name in flags else ()
            return [inputs.resolve(value, args_path) for value in stated]
        except UnknownSetting:  # `ServerInputs.warnings` tells of it
            return []

    def json_list(name: str) -> tuple[str, ...] | None:
        for text in values(name)[:1]:
            try:
                items = json.loads(text)
            except (ValueError, RecursionError):
                items = None
            if isinstance(items, list) and all(_is_header_text(item) for item in items):
                return tuple(items)
            warnings.append(f"""--{name} is ignored: it takes a JSON list, such as '["*"]'""")
        return None

    cors = None
    if origins := json_list("allowed-origins"):
        methods, headers = json_list("allowed-methods"), json_list("allowed-headers")
        cors = Cors(
            origins,
            ("*",) if methods is None else methods,
            ("*",) if headers is None else headers,
            credentials="allow-credentials" in flags,
        )
    names = list(dict.fromkeys(filter(None, values("served-model-name"))))
    if len(names) > _MAX_NAMES:
        warnings.append(f"only the first {_MAX_NAMES} values of --served-model-name are used")
    # Its other forms, such as `32k` or a reference, are known once a replica has run.
    length = "".join(flags["max-model-len"].values) if "max-model-len" in flags else ""
    return FrontFlags(
        aliases=tuple(names[1:_MAX_NAMES]),
        cors=cors,
        context_tokens=int(length) if re.fullmatch("[0-9]{1,9}", length) else 0,
        forces_usage="enable-force-include-usage" in flags,
        # With a reasoning parser, vLLM would count all the tokens so far again for each chunk.
        continuous_usage="reasoning-parser" not in flags,
    )


def _is_header_text(item: object) -> bool:
    return isinstance(item, str) and item.isascii() and item.isprintable()
