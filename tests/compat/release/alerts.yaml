# Recorded from e0fbdc6. Do not edit.
[HeadraceAtMaximumAndQueueing, HeadraceReplicaStuckStarting, HeadraceServiceHasProblem, HeadraceErrors, HeadraceNoLeader]
