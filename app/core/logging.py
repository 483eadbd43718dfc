"""Structured logging: one JSON object per line on standard error, for this project and its libraries."""

import asyncio
import atexit
import logging
import sys
from datetime import UTC, datetime
from typing import Any

import orjson

log = logging.getLogger("dubito")
"""The `extra` of a call becomes fields of its line."""

_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message"}

_pending_access_lines: list[bytes] = []


def log_access(fields: dict[str, Any]) -> None:
    """Log a request with `fields`, without the cost of a `LogRecord`. Call this on the event loop.

    The lines of one loop iteration are written with one system call.
    """
    if not _pending_access_lines:
        asyncio.get_running_loop().call_soon(_flush_access_lines)
    _pending_access_lines.append(_encode_line(fields, "request", "info", datetime.now(UTC)))


@atexit.register
def _flush_access_lines() -> None:
    if _pending_access_lines:
        content = b"\n".join([*_pending_access_lines, b""])
        _pending_access_lines.clear()
        sys.stderr.buffer.write(content)
        sys.stderr.buffer.flush()


def configure_logging(level: str) -> None:
    """Send all log records to standard error as JSON, with this project's at `level` and above."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging.logAsyncioTasks = False  # type: ignore[attr-defined]
    log.setLevel(level.upper())
    # DBOS installs a plain-text handler unless its logger has one.
    logging.getLogger("dbos").handlers = [handler]
    logging.getLogger("dbos").propagate = False
    logging.captureWarnings(True)


def _encode_line(fields: dict[str, Any], event: str, level: str, timestamp: datetime) -> bytes:
    return orjson.dumps({**fields, "event": event, "level": level, "time": timestamp}, repr, orjson.OPT_UTC_Z)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {name: value for name, value in vars(record).items() if name not in _STANDARD_ATTRIBUTES}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        timestamp = datetime.fromtimestamp(record.created, UTC)
        return _encode_line(fields, record.getMessage(), record.levelname.lower(), timestamp).decode()
