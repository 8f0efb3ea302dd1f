"""Defines the latency profile, which sets the speed of synthetic and simulated replicas."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from headrace_core.errors import BadInput, dotted


class LatencyProfile(BaseModel):
    """A linear model of an engine's step time, with its scheduler's limits.

    The field names are a stored format. The defaults are round figures of the order of an 8B model
    on one data-centre GPU.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    version: Literal[1] = 1
    start_s: float = Field(0.0, ge=0)
    step_s: float = Field(0.020, gt=0)
    step_per_sequence_s: float = Field(0.0002, ge=0)
    prompt_token_s: float = Field(0.0001, ge=0)  # the prefill time of one token
    prompt_tokens_per_step: int = Field(2048, ge=1)  # the token budget of chunked prefill
    max_sequences: int = Field(256, ge=1)
    memory_tokens: int = Field(400_000, ge=2)  # the size of the KV cache
    context_tokens: int = Field(131_072, ge=2)

    def step_time_s(self, sequences: int, prompt_tokens: int) -> float:
        """Returns the duration of a step that runs `sequences` and prefills `prompt_tokens`."""
        decode_s = self.step_s + self.step_per_sequence_s * sequences
        return decode_s + self.prompt_token_s * prompt_tokens


def read_profile(file_or_json: str) -> LatencyProfile:
    """Parses a profile from a JSON object, or from the file of this name."""
    is_inline = file_or_json.lstrip().startswith("{")
    name = "the latency profile" if is_inline else file_or_json
    try:
        text = file_or_json if is_inline else Path(file_or_json).read_text("utf-8-sig", "replace")
        return LatencyProfile.model_validate_json(text)
    except OSError as error:
        raise BadInput(f"{name}: cannot be read: {error.strerror}") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        parts = [name, dotted(first_error["loc"]), first_error["msg"]]
        raise BadInput(": ".join(part for part in parts if part)) from None
