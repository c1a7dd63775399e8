"""The rules of a session, with no I/O: events to state, and state to what happens next."""
