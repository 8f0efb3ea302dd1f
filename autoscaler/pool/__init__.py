"""Shares the GPUs that exist among the services. It does no I/O and is given the time.

allocate.py is the allocator, a pure function from the needs to the grants, both in model.py. It
counts in ledger.py, finds room in placement.py, and takes victims by the rules in preemption.py
and turns.py. pending.py says which pods may be left Pending. pool.py calls the allocator for the
control loop and the simulator, with the needs that needs.py reads. Its result for a service is in
service_grant.py, and reasons.py words it.
"""
