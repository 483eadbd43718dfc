"""The main loop of a worker process, which runs one task at a time."""

import gc
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from app.core.metrics import MetricUpdate, forward_metric_updates
from app.core.settings import Settings
from app.framework.operation import Operation
from app.framework.problems import map_exception
from app.storage.store import Store
from app.workers.channel import MessageReader, encode_message
from schemas.service.problems import Problem

_OOM_SCORE_FILE = Path("/proc/self/oom_score_adj")


class Task(NamedTuple):
    """The call `function(worker, *arguments)`. The function is defined at module level; the rest is picklable."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    log_fields: dict[str, str]
    """Identifies the request or the job in the log."""


class ProgressEvent(NamedTuple):
    progress: float


class CommitEvent(NamedTuple):
    """The task is about to commit a write."""


class TaskOutcome(NamedTuple):
    value: Any
    problem: Problem | None
    metric_updates: list[MetricUpdate]
    cached_bytes: int
    """The size of the resources that the worker keeps loaded."""


class WorkerContext:
    """What a task can use in a worker process, which is connected to the server by `connection`."""

    def __init__(
        self, settings: Settings, operations: Mapping[str, Operation], store: Store, connection: socket.socket
    ) -> None:
        self.settings, self.operations, self.store = settings, operations, store
        self._connection = connection
        self._send_lock = threading.Lock()

    def send_progress(self, progress: float) -> None:
        """Report the task's completed fraction `progress`, from any thread."""
        self._send_message(ProgressEvent(progress))

    def begin_commit(self) -> None:
        """Declare that the task is about to commit, after which the server neither kills nor retries it."""
        self._send_message(CommitEvent())

    def serve_tasks(self) -> None:
        """Run tasks until the server closes the connection."""
        # If the kernel runs out of memory first, it should kill a worker rather than the server.
        with suppress(OSError):
            _OOM_SCORE_FILE.write_text("1000")
        reader = MessageReader(self._connection)
        with suppress(EOFError, ConnectionError):
            while True:
                # An idle worker must hold no reference to a task, whose spool occupies the disk.
                tasks = reader.receive_messages()
                while tasks:
                    self._send_message(self._run_task(tasks.pop()))
                    # A plot leaves megabytes in reference cycles. This visits only the objects of the last task.
                    gc.collect(1)

    def _run_task(self, task: Task) -> TaskOutcome:
        metric_updates: list[MetricUpdate] = []
        forward_metric_updates(metric_updates.append)
        value = problem = None
        try:
            value = task.function(self, *task.arguments)
        except Exception as error:
            problem = map_exception(error, **task.log_fields)
        return TaskOutcome(value, problem, metric_updates, self.store.cache.size_bytes)

    def _send_message(self, message: object) -> None:
        frame, descriptors = encode_message(message)
        with self._send_lock:
            sent_bytes = socket.send_fds(self._connection, [frame], descriptors) if descriptors else 0
            if sent_bytes < len(frame):
                self._connection.sendall(memoryview(frame)[sent_bytes:])
