"""All SQL.

Every write is one statement, so no lock is held across a round trip: a process that freezes
blocks nobody. Writes that take several steps are the functions in `routines/`.
"""
