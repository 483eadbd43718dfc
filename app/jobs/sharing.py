"""Distribution of one job's map-reduce over several servers.

Every server on the job runs the whole engine. At the same `map_reduce` call, each claims partitions and stores
their accumulators, which also serve as checkpoints. An accumulator depends only on its partition. So a server
that finds nothing left to claim computes the missing partitions itself, and needs no list of live servers.
"""

import io
import threading
import time
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import sqlalchemy as sa

from app.storage.database import begin_volatile
from app.storage.tables import job_data
from engines.core.execution import Accumulator, Execution, merge_accumulators

# A reduction is shared if, after the measurement period, its remaining time is enough for another server to join.
_MEASUREMENT_SECONDS = 0.1
_MIN_REMAINING_SECONDS = 1.5
_PROGRESS_INTERVAL_SECONDS = 0.05


class SharedExecution(Execution):
    """The execution of the job `job_id`, whose partitions are stored in the database of `engine`.

    `request_assists` asks the other servers to join, and `send_progress` receives the completed fraction.
    """

    def __init__(
        self,
        threads: int,
        engine: sa.Engine,
        job_id: str,
        request_assists: Callable[[], None],
        send_progress: Callable[[float], None],
    ) -> None:
        super().__init__(threads)
        self.engine, self.job_id, self.request_assists = engine, job_id, request_assists
        self.start_time = time.monotonic()
        self._send_progress = send_progress
        self._sent_progress = self._sent_time = 0.0
        self._reduction_count = 0
        self._reduction: _SharedReduction[Any] | None = None

    def report_progress(self, progress: float = 0.0) -> None:
        super().report_progress(progress)
        now = time.monotonic()
        if self.progress > self._sent_progress and now > self._sent_time + _PROGRESS_INTERVAL_SECONDS:
            self._sent_progress, self._sent_time = self.progress, now
            self._send_progress(float(self.progress))
        if self._reduction:
            self._reduction.distribute_remaining_partitions()

    def reduce_partitions[S: Accumulator](
        self,
        accumulator_type: type[S],
        compute_chunk: Callable[[int], S],
        partitions: list[range],
        progress_range: tuple[float, float],
    ) -> list[S]:
        self._reduction_count += 1
        reduction = self._reduction = _SharedReduction(
            self, self._reduction_count, accumulator_type, compute_chunk, partitions, progress_range
        )
        indices = range(len(partitions))
        self.map(reduction.compute_unclaimed_partition, indices)
        self._reduction = None
        return self.map(reduction.collect_accumulator, indices)


class _SharedReduction[S: Accumulator]:
    """The `map_reduce` call of `execution` with the position `sequence_number`."""

    def __init__(
        self,
        execution: SharedExecution,
        sequence_number: int,
        accumulator_type: type[S],
        compute_chunk: Callable[[int], S],
        partitions: list[range],
        progress_range: tuple[float, float],
    ) -> None:
        self._execution, self._accumulator_type = execution, accumulator_type
        self._compute_chunk, self._partitions, self._progress_range = (
            compute_chunk,
            partitions,
            progress_range,
        )
        self._labels = [f"part {sequence_number}.{index}" for index in range(len(partitions))]
        self._start_time = time.monotonic()
        self._started_indices: list[int] = []
        self._accumulators: dict[int, S] = {}
        self._chunk_count, self._handled_chunk_count = sum(map(len, partitions)), 0
        self._lock = threading.Lock()
        self._is_shared = self._read_row(0) is not None

    def compute_unclaimed_partition(self, index: int) -> None:
        """Compute the partition `index`, unless another server has claimed it."""
        with self._lock:
            if self._is_shared and not self._claim_partition(index):
                self._handled_chunk_count += len(self._partitions[index])
                return
            self._started_indices.append(index)
        self._compute_partition(index)

    def collect_accumulator(self, index: int) -> S:
        """Return the accumulator of the partition `index`: local, stored by another server, or computed now."""
        if index not in self._accumulators:
            if (row := self._read_row(index)) and row.content:
                with np.load(io.BytesIO(row.content), allow_pickle=False) as archive:
                    fields = [array if array.ndim else array.item() for array in archive.values()]
                return self._accumulator_type(*fields)
            self._compute_partition(index)
        return self._accumulators[index]

    def distribute_remaining_partitions(self) -> None:
        """Start storing claims and accumulators, and request assists, if enough work remains."""
        elapsed_seconds = time.monotonic() - self._start_time
        if self._is_shared or elapsed_seconds < _MEASUREMENT_SECONDS:
            return
        completed_count = len(self._accumulators)
        remaining_count = len(self._partitions) - completed_count
        if completed_count and elapsed_seconds * remaining_count / completed_count < _MIN_REMAINING_SECONDS:
            return
        with self._lock:
            if self._is_shared:
                return
            self._is_shared = True
            for index in self._started_indices:
                self._claim_partition(index)
            for index in list(self._accumulators):
                self._store_accumulator(index)
        # Another server must first repeat the set-up, so it is of no use to a reduction that ends sooner.
        setup_seconds = self._start_time - self._execution.start_time
        remaining_chunk_count = self._chunk_count - self._handled_chunk_count
        if elapsed_seconds * remaining_chunk_count >= setup_seconds * self._handled_chunk_count:
            self._execution.request_assists()

    def _compute_partition(self, index: int) -> None:
        def compute_and_report(chunk_index: int) -> S:
            accumulator = self._compute_chunk(chunk_index)
            with self._lock:
                self._handled_chunk_count += 1
            self._report_progress()
            return accumulator

        self._accumulators[index] = merge_accumulators(map(compute_and_report, self._partitions[index]))
        if self._is_shared:
            with self._lock:
                self._store_accumulator(index)
        self._report_progress()

    def _report_progress(self) -> None:
        """Count the chunks that this server has computed or another has claimed. The last may yet be recomputed."""
        low, high = self._progress_range
        fraction = min(self._handled_chunk_count, self._chunk_count - 1) / self._chunk_count
        self._execution.report_progress(low + (high - low) * fraction)

    def _build_row_key(self, index: int) -> dict[str, str]:
        return {"job": self._execution.job_id, "label": self._labels[index]}

    def _read_row(self, index: int) -> sa.Row[bytes | None] | None:
        query = sa.select(job_data.c.content).filter_by(**self._build_row_key(index))
        with self._execution.engine.connect() as connection:
            return connection.execute(query).first()

    def _claim_partition(self, index: int) -> bool:
        if self._read_row(index):
            return False
        try:
            with begin_volatile(self._execution.engine) as connection:
                connection.execute(job_data.insert(), self._build_row_key(index))
        except sa.exc.IntegrityError:
            return False
        return True

    def _store_accumulator(self, index: int) -> None:
        content = io.BytesIO()
        np.savez(content, *cast(tuple[Any, ...], self._accumulators[index]), allow_pickle=False)
        update = job_data.update().filter_by(**self._build_row_key(index))
        with begin_volatile(self._execution.engine) as connection:
            connection.execute(update, {"content": content.getvalue()})
