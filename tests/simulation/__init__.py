"""Runs the real gateway, replica and control loop on a virtual clock, under faults that overlap.

Only the network, the engines and the processes are simulated. A seed decides everything, so a
failing run replays:

    python -m tests.simulation --seed 7 --requests 20000
"""
