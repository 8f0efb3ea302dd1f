"""Learns the concurrency that one replica carries within a latency objective.

It does no I/O and is given the time. Start at `learner`, which calls the others in this order:

- `load_history`: the load that each request met, and whether it is a closed loop
- `requests`: today's prompt lengths, answer lengths and cache hits
- `step_time` and `batch_curve`: the engine's step time, fitted and as measured at each batch size
- `latency`: the latency that those predict at a given concurrency
- `residuals`: how far single requests stray from that prediction
- `capacity`: the highest load at which enough of them are within the objective
- `attainment` and `correction`: what users saw, and the slow correction by it

`learnt` is what is stored, and `config` has every tuning number.
"""
