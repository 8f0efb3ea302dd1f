"""Decides one service's replica count, by running the policy's stages in turn."""

from autoscaler.policy.config import PolicyConfig
from autoscaler.policy.decision import Decision, Terms
from autoscaler.policy.demand import DemandEstimator
from autoscaler.policy.observation import Observation
from autoscaler.policy.reasons import explain
from autoscaler.policy.recommend import recommend
from autoscaler.policy.stabilize import Stabilizer

_DEFAULT_CONFIG = PolicyConfig()


class Policy:
    """Keeps one service's history and decides its size. Call it about once a second."""

    def __init__(self, config: PolicyConfig = _DEFAULT_CONFIG) -> None:
        self._config = config
        self._estimator, self._stabilizer = DemandEstimator(config), Stabilizer(config)
        self._for_load: int | None = None

    def __call__(self, observation: Observation, now_s: float) -> Decision:
        demand = self._estimator.estimate(observation, now_s)
        # After a restart, the replicas that run are the best guess at what the load needs.
        previous = observation.size if self._for_load is None else self._for_load
        recommendation = recommend(demand, previous, observation, self._config)
        self._for_load = recommendation.for_load
        stabilized = self._stabilizer.stabilize(
            recommendation, demand, observation, self._estimator.idle_s, now_s
        )

        terms, scaling = Terms(demand, recommendation, stabilized), observation.scaling
        needed, kept = (
            min(max(claim.replicas, scaling.min_replicas), scaling.max_replicas)
            for claim in stabilized
        )
        return Decision(kept, explain(terms, observation, self._config), kept - needed, terms)
