"""Holds the numbers that the allocator uses."""

# A replica that is needed is not preempted by its own priority until it is this many start times
# old, the start itself included. Otherwise its GPUs would mostly be starting replicas.
MIN_AGE_STARTS = 3
# A turn lasts this many start times, so that taking turns costs at most a tenth of the GPUs' time.
TURN_STARTS = 10
# A service asks for a turn after waiting this many start times. Most shortages pass sooner, and
# without a wait one turn would set off the next, through every replica that is old enough.
TURN_AFTER_STARTS = 1
# A namespace that already holds its share gains at most this part of it by turns of a further
# replica. With no gain at all, that replica would never run.
TURN_GAIN = 0.1
# GPUs stay set aside for this long for a replica that could take them and does not. That covers a
# job's default grace period of 30 s, and the scheduler's next attempt within 10 s.
NOMINATION_S = 45
# A start is taken to last at least this long, since the control loop acts once a second.
MIN_START_S = 1.0
# One allocation preempts needed replicas for at most this many others. The next follows within a
# second, and the limit keeps its time linear in the size of the cluster.
MAX_PREEMPTIONS = 8
