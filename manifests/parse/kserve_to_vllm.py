"""Translates the flags of KServe's huggingfaceserver into vLLM's.

vLLM refuses to start with a flag that it does not know. A replica translates as it starts vLLM, so
its pod has the flags as the manifest wrote them.
"""

from collections.abc import Sequence

from manifests.parse.adapters import ADAPTERS_FLAG
from manifests.parse.command_line import flag_value, split_flags

_POOLING = ("--runner=pooling",)
# The values of `--task` that can be served, each with the flags that vLLM takes in its place.
VLLM_FLAGS_BY_TASK: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("auto", "generate", "text_generation"), ()),
    **dict.fromkeys(("embed", "embedding", "text_embedding"), (*_POOLING, "--convert=embed")),
    "score": _POOLING,
}
_SERVER_FLAGS = """
    access-log-format configure-logging enable-docs-url enable-grpc enable-latency-logging
    enable-predictor-health-check event-loop grpc-max-receive-message-length
    grpc-max-send-message-length grpc-port log-config-file max-asyncio-workers max-threads
    predictor-host predictor-protocol predictor-request-retries predictor-request-timeout-seconds
    predictor-use-ssl protocol workers
"""
_ENCODER_FLAGS = """
    disable-lower-case disable-postprocess disable-special-tokens return-offsets-mapping
    return-probabilities return-token-type-ids tensor-input-names
"""
# The flags that are dropped, each with the reason that its warning gives.
KSERVE_ONLY_FLAGS = {
    **dict.fromkeys(_SERVER_FLAGS.split(), "it sets up KServe's own server"),
    **dict.fromkeys(
        _ENCODER_FLAGS.split(), "it is for KServe's :predict route, which is not served"
    ),
}


def to_vllm_args(args: Sequence[str]) -> list[str]:
    """Translates `--task`, drops KServe's own flags, and enables LoRA if there are adapters."""
    vllm_args: list[str] = []
    adapters: list[str] = []
    for flag in split_flags(args):
        if flag.name == ADAPTERS_FLAG:  # joined into one flag, since vLLM keeps only the last
            adapters += flag.values
        elif flag.name == "task":
            vllm_args += VLLM_FLAGS_BY_TASK.get("".join(flag.values), flag.raw_args)
        elif flag.name not in KSERVE_ONLY_FLAGS:
            vllm_args += flag.raw_args
    if adapters:
        if flag_value(args, "enable-lora") is None:
            vllm_args.append("--enable-lora")
        vllm_args += [f"--{ADAPTERS_FLAG}", *adapters]
    return vllm_args
