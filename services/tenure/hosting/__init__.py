"""What every service shares: config, start-up, tokens, errors and telemetry."""
