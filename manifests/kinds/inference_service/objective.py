"""Reads a service's latency objective from its `headrace.dev/slo-` annotations."""

import re
from contextlib import suppress

from headrace_core.errors import BadField, BadInput, FieldPath
from headrace_core.units import parse_duration
from manifests.kinds.inference_service.schema import PREDICTOR_PATH, Predictor
from manifests.parse.schema import Metadata
from manifests.spec import LatencyObjective

_TTFT_ANNOTATION = "headrace.dev/slo-ttft"
_TPOT_ANNOTATION = "headrace.dev/slo-tpot"
_PERCENT_ANNOTATION = "headrace.dev/slo-percent"
OBJECTIVE_ANNOTATIONS = (_TTFT_ANNOTATION, _TPOT_ANNOTATION, _PERCENT_ANNOTATION)

_MIN_LIMIT_S, _MAX_LIMIT_S = 0.0001, 3600
_NUMBER = re.compile(r"[0-9]{1,9}(\.[0-9]{1,9})?")


def read_objective(
    metadata: Metadata, predictor: Predictor, *, target_is_stated: bool
) -> LatencyObjective | None:
    """Returns the objective, or None if the manifest has none. Raises `BadField`."""
    found: dict[str, tuple[FieldPath, str]] = {
        name: ((*parent, "annotations", name), part.annotations[name].strip())
        for parent, part in ((("metadata",), metadata), (PREDICTOR_PATH, predictor))
        for name in OBJECTIVE_ANNOTATIONS
        if name in part.annotations
    }
    if not found:
        return None
    ttft, tpot, percent = map(found.get, OBJECTIVE_ANNOTATIONS)
    objective = LatencyObjective(
        ttft_s=_parse_limit_s(*ttft, example="2s") if ttft else None,
        tpot_s=_parse_limit_s(*tpot, example="50ms") if tpot else None,
        percent=_parse_percent(*percent) if percent else LatencyObjective.percent,
        target_is_ceiling=target_is_stated,
    )
    if percent and not ttft and not tpot:
        path, _ = percent
        problem = (
            f"has no limit to apply to; add {_TTFT_ANNOTATION}: 2s, or {_TPOT_ANNOTATION}: 50ms"
        )
        raise BadField(path, problem)
    return objective


def _parse_limit_s(path: FieldPath, text: str, example: str) -> float:
    if _NUMBER.fullmatch(text) and float(text):
        raise BadField(path, f"{text} has no unit; write {text}s or {text}ms")
    with suppress(BadInput):
        limit_s = parse_duration(text, require_unit=True)
        if _MIN_LIMIT_S <= limit_s <= _MAX_LIMIT_S:
            return limit_s
    raise BadField(path, f"must be a time from 0.1ms to 1h, not {text!r}; write it like {example}")


def _parse_percent(path: FieldPath, text: str) -> float:
    example = "99"
    if _NUMBER.fullmatch(text):
        percent = float(text)
        if 1 <= percent <= 100:
            return percent
        if 0.01 <= percent < 1:  # a fraction was meant
            example = f"{100 * percent:g}"
    raise BadField(path, f"must be a number from 1 to 100, not {text!r}; write it like {example}")
