"""Defines what is stored of a service's learning, so that it outlives the autoscaler."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from autoscaler.policy.objective.attainment import Limits
from autoscaler.policy.objective.config import CONFIG
from autoscaler.policy.objective.step_time import MOMENTS
from manifests.spec import Scaling

_Positive = Annotated[float, Field(ge=1e-9, le=1e12)]
_Sum = Annotated[float, Field(ge=0, le=1e60)]
_Bin = tuple[_Positive, _Sum, _Sum, _Sum, _Positive, _Sum]  # the fields of a `BatchBin`
_MAX_BINS = 200


class Learnt(BaseModel):
    """A stored format, whose keys are in camel case like the rest of an object's status."""

    model_config = ConfigDict(frozen=True, alias_generator=to_camel, populate_by_name=True)

    version: Literal[1] = 1
    # These hold only for this revision.
    revision: str
    fit_moments: tuple[_Sum, ...] = Field(min_length=MOMENTS, max_length=MOMENTS)
    fit_requests: _Positive
    batch_bins: tuple[_Bin, ...] = Field(min_length=1, max_length=_MAX_BINS)
    # And these only for this objective.
    objective: str
    capacity: _Positive
    correction: float = Field(ge=CONFIG.min_correction, le=CONFIG.max_correction)
    # What an idle replica achieves, where that is over the objective's limit.
    best_ttft_seconds: _Positive | None = None
    best_tpot_seconds: _Positive | None = None

    @property
    def unreachable(self) -> Limits:
        return Limits(self.best_ttft_seconds, self.best_tpot_seconds)

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    @classmethod
    def from_json(cls, stored: object) -> "Learnt | None":
        """Returns None for what is missing, damaged or of another version: it is learnt again."""
        try:
            return cls.model_validate(stored)
        except ValidationError:
            return None

    def is_worth_storing_over(self, stored: "Learnt | None") -> bool:
        if not stored or self._terms() != stored._terms():
            return True
        ratio = self.capacity / stored.capacity
        return max(ratio, 1 / ratio) > CONFIG.store_change_ratio

    def _terms(self) -> tuple[object, ...]:
        return self.revision, self.objective, *map(bool, self.unreachable)


def objective_terms(scaling: Scaling) -> str:
    """Describes all of a manifest that a capacity depends on. The text is stored."""
    objective = scaling.objective
    assert objective
    terms = f"ttft={objective.ttft_s or 0:g} tpot={objective.tpot_s or 0:g} p={objective.percent:g}"
    return f"{terms} {scaling.metric}<={scaling.target:g}" if objective.target_is_ceiling else terms
