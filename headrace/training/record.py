"""Stores a job's state in a ConfigMap. The record and the labels here are a stored format."""

import json
from dataclasses import asdict
from typing import NamedTuple

from pydantic import TypeAdapter

from headrace.training.job import JobPolicy, Role
from headrace.training.lifecycle import JobState
from headrace_core.errors import HeadraceError
from headrace_core.kube.objects import Object

JOB_LABEL = "headrace.dev/job"
RANK_LABEL = "headrace.dev/rank"
ATTEMPT_LABEL = "headrace.dev/attempt"
RECORD_LABEL = "headrace.dev/job-record"
_KEY = "record.json"
_VERSION = 1
_SUSPENDED_KEY = "held"  # the stored name of `JobState.suspended_by_user`


def record_name(job: str) -> str:
    return f"{job}-record"


class UnreadableRecord(HeadraceError):
    """A ConfigMap is labelled as a job's record, and does not hold one that can be read."""


class JobRecord(NamedTuple):
    """What a cluster keeps of a job.

    It holds no pod template, so the right to write a ConfigMap is no right to run a pod.
    """

    kind: str
    roles: tuple[Role, ...]
    policy: JobPolicy
    state: JobState

    @classmethod
    def from_object(cls, config_map: Object) -> "JobRecord":
        """Reads the record in a ConfigMap. Raises `UnreadableRecord`."""
        try:
            stored = json.loads(config_map["data"][_KEY])
            if stored.pop("version") != _VERSION:
                raise ValueError("it was written by a later release")
            state = stored["state"]
            state["suspended_by_user"] = state.pop(_SUSPENDED_KEY, False)
            record = _ADAPTER.validate_python([stored[field] for field in cls._fields])
            if not any(role.part == "lead" for role in record.roles):
                raise ValueError("it has no leading rank")
            return record
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            name, cause = config_map["metadata"]["name"], str(error).splitlines()[0]
            message = f"the ConfigMap {name} cannot be read as a job: {cause}"
            raise UnreadableRecord(message) from None

    def data(self) -> dict[str, str]:
        """Returns the ConfigMap's `data`."""
        state = {
            _SUSPENDED_KEY if field == "suspended_by_user" else field: value
            for field, value in asdict(self.state).items()
        }
        policy = asdict(self.policy)
        if not self.policy.waits_for_nodes:
            del policy["waits_for_nodes"]  # so that a record of the first release stays as it is
        parts = {"policy": policy, "state": state}
        return {_KEY: json.dumps({"version": _VERSION, **self._asdict(), **parts})}


_ADAPTER = TypeAdapter(JobRecord)
