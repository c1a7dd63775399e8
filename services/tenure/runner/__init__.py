"""The runner: answers clients, and runs the sessions that it holds leases for."""
