"""Finds the replicas for a request that not every replica can take, or says why none will come."""

from collections.abc import Mapping
from typing import NamedTuple

from serve.gateway.balancer import Backend
from serve.gateway.fair_queue import FairQueue, ModelId, QueuedRequest
from serve.protocol import Route

_NO_SAME_MODEL = "no other replica has the weights, tokenizer and template that began this answer"


class Candidates(NamedTuple):
    """The replicas that may take a request."""

    ready: list[Backend]
    draining: list[Backend]  # tried only if no ready one has room
    unavailable_reason: str = ""  # why there will be none


class RetryNeed(NamedTuple):
    """What a request needs of a replica, beyond a free slot. Most often it is a retry."""

    resume_on: ModelId | None
    isolated: bool
    canary: bool
    chose_revision: bool
    only_on: str

    @classmethod
    def of(cls, request: QueuedRequest) -> "RetryNeed | None":
        if not request.resume_on and not request.isolation_s and not request.only_on:
            return None
        isolated = bool(request.isolation_s)
        return cls(
            request.resume_on, isolated, request.canary, request.chose_revision, request.only_on
        )

    def is_for_canary(self, route: Route) -> bool:
        return self.canary and (self.chose_revision or route.canary_percent > 0)

    def candidates(
        self,
        route: Route,
        ready: Mapping[str, Backend],
        draining: Mapping[str, Backend],
        share_queue: FairQueue,
    ) -> Candidates:
        """Chooses among replicas, by id. `share_queue` is that of its revision's other requests."""
        if self.only_on:
            backend = ready.get(self.only_on)
            return (
                Candidates([backend], []) if backend else Candidates([], [], "its replica has gone")
            )
        model = self.resume_on
        if not model:
            return Candidates(share_queue.backends, [], share_queue.unavailable_reason)
        found = Candidates(
            [backend for backend in ready.values() if model.can_resume_on(backend.endpoint)],
            [backend for backend in draining.values() if model.can_resume_on(backend.endpoint)],
        )
        if found.ready or found.draining:
            return found
        return Candidates(
            [], [], route.failure if _may_yet_resume(model, route) else _NO_SAME_MODEL
        )


def _may_yet_resume(model: ModelId, route: Route) -> bool:
    """Returns whether a replica that can resume a stream may come, though none is there now.

    What a revision loads is known only once one of its replicas is ready.
    """
    unknown = set(route.revisions) - {endpoint.revision for endpoint in route.endpoints}
    if model.revision in unknown:
        return True
    return bool(unknown and model.model_digest and (route.starting or not route.endpoints))
