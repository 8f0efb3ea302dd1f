"""Defines the settings of one replica."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from manifests.spec import Mount

# The prefill of a long prompt on a large model shows no progress for tens of seconds.
_DEFAULT_HANG_TIMEOUT_S = 180.0


@dataclass(frozen=True)
class ReplicaSettings:
    """The options of `headrace serve` that do not depend on the engine."""

    uri: str
    served_name: str
    max_concurrency: int | None = None
    drain_timeout_s: float = 300
    hang_timeout_s: float = _DEFAULT_HANG_TIMEOUT_S
    token_digest: str = ""  # of the token that the gateway must send; empty admits anyone
    link_dir: Path | None = None  # gets symlinks to the weights, for a custom container
    hold_file: Path | None = None  # while it exists this is a spare, which only does its imports
    launched_s: float = field(default_factory=time.monotonic)  # when its start began
    subfolder: str = ""  # the folder or GGUF file inside the weights that is the model
    mounts: tuple[Mount, ...] = ()  # more to pull, such as adapters, each linked at its path
    engine_args: tuple[str, ...] = ()
    images: str = ""  # in a pod, the model images from which its folders are mounted
    sibling_host: str = ""  # the address at which it gives to siblings; empty if it shares nothing
    model_on_cpu: bool = True  # or else the cores have time to spare while it serves
