"""Defines how far a canary has come through its steps. Fleets store this, and never the spec."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from autoscaler.canary.evidence import Evidence
from manifests.spec import CanaryPlan

Phase = Literal["progressing", "promoted", "rolled back"]
ROLLED_BACK_REASON = "CanaryRolledBack"


def _stored_name(field: str) -> str:
    return to_camel(re.sub("_s$", "_seconds", field))


class _Stored(BaseModel):
    """A stored format, whose names are spelt as in a Kubernetes object."""

    model_config = ConfigDict(frozen=True, alias_generator=_stored_name, populate_by_name=True)


class CanaryEvent(_Stored):
    time_s: int  # Unix time
    reason: str  # as of a Kubernetes Event
    message: str

    @property
    def is_warning(self) -> bool:
        return self.reason == ROLLED_BACK_REASON


class Trials(_Stored):
    """The requests of one revision that have been judged, and those on which it failed."""

    count: int = 0
    failed: int = 0


class Progress(_Stored):
    """One canary's step, the evidence against it, and the verdict once there is one."""

    revision: str
    plan: CanaryPlan
    phase: Phase = "progressing"
    step: Annotated[int, Field(ge=1)] = 1
    requests: int = 0  # of this step, that it answered and was judged by
    compared: int = 0  # those of them whose latency had a stable request's to be compared with
    served_s: float = 0  # how long it has had this step's share, up to the step's time
    evidence: Evidence = Evidence()
    canary_trials: Trials = Trials()
    stable_trials: Trials = Trials()
    events: tuple[CanaryEvent, ...] = ()  # oldest first; at most one more than the steps

    @model_validator(mode="after")
    def _require_known_step(self) -> Self:
        if self.step > len(self.plan.steps):
            raise ValueError("the plan has no such step")
        return self

    @property
    def percent(self) -> int:
        return self.plan.steps[self.step - 1]

    @property
    def message(self) -> str:
        """Gives the verdict with its reason, or says what the present step still lacks."""
        if not self.events:
            return f"waiting for the canary to be ready for its first {self.percent}%"
        if self.phase != "progressing":
            return self.events[-1].message
        plan = self.plan
        message = (
            f"step {self.step} of {len(plan.steps)}, at {self.percent}%: {self.requests} of "
            f"{plan.step_requests} requests judged, {self.served_s:.0f} of {plan.step_s:g} s"
        )
        if self.requests >= plan.step_requests and self.served_s >= plan.step_s:
            return f"{message}; it may be worse, so more requests are awaited"
        return message

    def events_since(self, earlier: "Progress | None") -> list[CanaryEvent]:
        return [event for event in self.events if not earlier or event not in earlier.events]

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True) | {"message": self.message}

    @classmethod
    def from_json(cls, stored: object) -> "Progress | None":
        """Reads what `to_json` wrote. Returns None if that is missing or damaged."""
        try:
            return cls.model_validate(stored) if stored else None
        except ValidationError:
            return None
