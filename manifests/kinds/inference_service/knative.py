"""Knative's autoscaling annotations, in both of their spellings."""

import math
import re
from contextlib import suppress

from headrace_core.errors import BadField, BadInput
from headrace_core.units import parse_duration
from manifests.kinds.inference_service.schema import MAX_REPLICAS, InferenceService

KNATIVE = "autoscaling.knative.dev/"
_LONGEST_S = 3600  # Knative's own limit


class Annotations:
    """Each is taken once, and what is left over at the end was not understood."""

    def __init__(self, manifest: InferenceService) -> None:
        holders = {
            ("metadata", "annotations"): manifest.metadata.annotations,
            ("spec", "predictor", "annotations"): manifest.spec.predictor.annotations,
        }
        self._found = {
            _dashed(name.removeprefix(KNATIVE)): ((*at, name), value.strip())
            for at, annotations in holders.items()
            for name, value in annotations.items()
            if name.startswith(KNATIVE)
        }

    def text(self, name: str) -> str | None:
        return self._found.pop(name)[1].lower() if name in self._found else None

    def number(self, name: str, most: float = math.inf) -> float | None:
        if name not in self._found:
            return None
        at, text = self._found.pop(name)
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (0.01 <= value <= most and math.isfinite(value)):
            bound = f" and at most {most:g}" if math.isfinite(most) else ""
            raise BadField(at, f"must be a number above 0{bound}, not {text!r}")
        return int(value) if value.is_integer() else value

    def replicas(self, name: str) -> int | None:
        if name not in self._found:
            return None
        at, text = self._found.pop(name)
        if not re.fullmatch("[0-9]{1,9}", text) or int(text) > MAX_REPLICAS:
            raise BadField(at, f"must be a whole number from 0 to {MAX_REPLICAS:,}, not {text!r}")
        return int(text)

    def seconds(self, name: str, least_s: int = 0) -> float | None:
        if name not in self._found:
            return None
        at, text = self._found.pop(name)
        with suppress(BadInput):
            if least_s <= (total_s := parse_duration(text, require_unit=True)) <= _LONGEST_S:
                return total_s
        raise BadField(at, f"must be from {least_s}s to 1h, like 90s or 1m30s, not {text!r}")

    def left_over(self) -> list[str]:
        return [at[-1] for at, _ in self._found.values()]


def _dashed(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "-", name).lower()
