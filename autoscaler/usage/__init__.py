"""Collects what each API key uses, stores it by day, and shares teams' limits among the gateways.

collector.py does that once a second. ledger.py holds the days, day.py is the stored format of one,
and shares.py divides a limit. The fleets have the stores.
"""
