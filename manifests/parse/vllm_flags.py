"""Turns the flags of KServe's huggingfaceserver into vLLM's, which refuses any it does not know."""

from collections.abc import Sequence

from manifests.parse.adapters import ADAPTERS_FLAG
from manifests.parse.flags import flag_value, split_flags

_POOLING = ("--runner=pooling",)
TASKS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("auto", "generate", "text_generation"), ()),
    **dict.fromkeys(("embed", "embedding", "text_embedding"), (*_POOLING, "--convert=embed")),
    "score": _POOLING,
}
_SERVER = """
    access-log-format configure-logging enable-docs-url enable-grpc enable-latency-logging
    enable-predictor-health-check event-loop grpc-max-receive-message-length
    grpc-max-send-message-length grpc-port log-config-file max-asyncio-workers max-threads
    predictor-host predictor-protocol predictor-request-retries predictor-request-timeout-seconds
    predictor-use-ssl protocol workers
"""
_ENCODERS = """
    disable-lower-case disable-postprocess disable-special-tokens return-offsets-mapping
    return-probabilities return-token-type-ids tensor-input-names
"""
KSERVE_ONLY = {
    **dict.fromkeys(_SERVER.split(), "it sets up KServe's own server"),
    **dict.fromkeys(_ENCODERS.split(), "it is for KServe's :predict route, which is not served"),
}


def for_vllm(args: Sequence[str]) -> list[str]:
    result: list[str] = []
    adapters: list[str] = []
    for flag in split_flags(args):
        if flag.name == ADAPTERS_FLAG:  # vLLM would keep only the last of several
            adapters += flag.values
        elif flag.name == "task":
            result += TASKS.get("".join(flag.values), flag.written)
        elif flag.name not in KSERVE_ONLY:
            result += flag.written
    if adapters and flag_value(args, "enable-lora") is None:
        result.append("--enable-lora")
    return [*result, f"--{ADAPTERS_FLAG}", *adapters] if adapters else result
