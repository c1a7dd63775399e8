"""Every metric. docs/observability.md says what each means."""

from opentelemetry import metrics

_meter = metrics.get_meter("tenure")


def _seconds(name: str, shortest: float) -> metrics.Histogram:
    doubling = [shortest * 2**step for step in range(14)]
    return _meter.create_histogram(name, "s", explicit_bucket_boundaries_advisory=doubling)


queue_wait = _seconds("tenure.queue.wait", 0.0025)
turn_overhead = _seconds("tenure.turn.overhead", 0.0005)
model_duration = _seconds("gen_ai.client.operation.duration", 0.01)
tokens = _meter.create_histogram(
    "gen_ai.client.token.usage",
    "{token}",
    explicit_bucket_boundaries_advisory=[4**step for step in range(14)],
)
leases = _meter.create_up_down_counter("tenure.leases", "{lease}")
takeovers = _meter.create_counter("tenure.takeovers", "{session}")
compactions = _meter.create_counter("tenure.compactions", "{compaction}")
sync_lag = _meter.create_gauge("tenure.sync.lag", "s")
sync_behind = _meter.create_gauge("tenure.sync.behind", "{event}")
