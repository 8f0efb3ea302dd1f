"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class EngineChoice(StrEnum):
    auto = "auto"
    vllm = "vllm"
    transformers = "transformers"
    synthetic = "synthetic"


class GroupChoice(StrEnum):
    kserve = "serving.kserve.io"
    own = "headrace.dev"


Context = Annotated[str | None, Option(help="A kubeconfig context. Default: the current one.")]
Files = Annotated[
    list[Path],
    Argument(metavar="FILE...", help="Manifests, folders of them, or - for standard input."),
]
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="The port to listen on.")]
AdminPort = Annotated[int, Option(min=0, max=65535, help="The port for status and metrics.")]
EngineOption = Annotated[
    EngineChoice, Option(help="auto takes vLLM if it and a GPU are present, and else transformers.")
]
MaxQueue = Annotated[int, Option(min=0, help="How many requests may wait for each service.")]
Json = Annotated[bool, Option("--json", help="Print JSON alone.")]
