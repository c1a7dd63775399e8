"""A service's log: a line of JSON for each record, on standard error."""

import json
import logging
from datetime import UTC, datetime

from tenure.hosting.telemetry import traceparent_of


class JsonLines(logging.Formatter):
    """A record may bring a `session_id`, and a `traceparent` in place of the current span's."""

    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        traceparent = getattr(record, "traceparent", "") or traceparent_of()
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
            "session_id": getattr(record, "session_id", ""),
            "trace_id": traceparent[3:35],
            "span_id": traceparent[36:52],
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({key: value for key, value in line.items() if value})


def start_logging(role: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines(f"tenure-{role}"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("tenure").setLevel(logging.INFO)
    logging.captureWarnings(True)
