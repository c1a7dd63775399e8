"""This code against the last release: its stored data, and its processes."""
