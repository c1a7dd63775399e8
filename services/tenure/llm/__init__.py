"""History to model requests, and provider streams to answers."""
