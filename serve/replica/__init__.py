"""One process, one model: it owns readiness, admission and draining, whatever the engine."""
