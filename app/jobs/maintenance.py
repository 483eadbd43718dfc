"""The periodic tasks of every server and worker: heartbeats, failure detection and garbage collection."""

import threading
import time
from collections.abc import Callable

import sqlalchemy as sa

from app.core.settings import Settings
from app.framework.problems import build_problem, map_exception
from app.jobs.queue import JobQueue
from app.jobs.records import IS_BLOCKED, JobRecords
from app.jobs.supervisor import JobSupervisor
from app.storage.database import begin_volatile
from app.storage.store import Store
from app.storage.tables import UNFINISHED_STATUSES, jobs, workers, write_tickets
from schemas.errors import TooLargeError

_PROGRESS_INTERVAL_SECONDS = 0.1
_POLL_INTERVAL_SECONDS = 0.2
_CLEANUP_INTERVAL_SECONDS = 2.0
_HEARTBEATS_PER_TIMEOUT = 5

_HAS_OTHER_UNFINISHED_JOB = sa.select(
    sa.exists().where(jobs.c.status.in_(UNFINISHED_STATUSES), jobs.c.id.not_in(sa.bindparam("running_ids")))
)


class Maintenance:
    """Runs each periodic task in a daemon thread."""

    def __init__(self, settings: Settings, store: Store, queue: JobQueue, supervisor: JobSupervisor) -> None:
        self._settings, self._store, self._queue, self._supervisor = settings, store, queue, supervisor
        self._stopping = threading.Event()
        # Each worker's heartbeat counter, and the local time of its last change. No two clocks are compared.
        self._last_heartbeats: dict[str, tuple[int | None, float]] = {}

    def start_tasks(self) -> None:
        """Start the periodic tasks."""
        intervals: dict[Callable[[], None], float] = {
            self._supervisor.store_progress: _PROGRESS_INTERVAL_SECONDS,
            self._poll_jobs: _POLL_INTERVAL_SECONDS,
            self._monitor_workers: self._settings.worker_timeout_seconds / _HEARTBEATS_PER_TIMEOUT,
            self._reconcile_workflows: _CLEANUP_INTERVAL_SECONDS,
            self._collect_garbage: _CLEANUP_INTERVAL_SECONDS,
        }
        for task, interval_seconds in intervals.items():
            threading.Thread(target=self._repeat_task, args=(task, interval_seconds), daemon=True).start()

    def stop_tasks(self) -> None:
        """Stop the periodic tasks after their current run."""
        self._stopping.set()

    def _repeat_task(self, task: Callable[[], None], interval_seconds: float) -> None:
        while not self._stopping.wait(interval_seconds):
            try:
                task()
            except Exception as error:
                map_exception(error, task=task.__name__)
                self._stopping.wait(_CLEANUP_INTERVAL_SECONDS)

    def _poll_jobs(self) -> None:
        """Wake the queues if there may be work from another process."""
        parameters = {"running_ids": self._supervisor.list_running_jobs()}
        with self._store.engine.connect() as connection:
            has_other_job = connection.scalar(_HAS_OTHER_UNFINISHED_JOB, parameters)
        if has_other_job:
            self._queue.wake_workers()

    def _monitor_workers(self) -> None:
        """Send a heartbeat, and recover the work of each worker whose heartbeat has timed out."""
        own_id, timeout_seconds = self._queue.worker_id, self._settings.worker_timeout_seconds
        # Reset on failure: while the database is unavailable, no worker can send a heartbeat.
        previous_heartbeats, self._last_heartbeats = self._last_heartbeats, {}
        start_time = time.monotonic()
        with begin_volatile(self._store.engine) as connection:
            increment = workers.update().filter_by(id=own_id).values(beats=workers.c.beats + 1)
            if not connection.execute(increment).rowcount:
                connection.execute(workers.insert(), {"id": own_id, "beats": 0})
            counters: dict[str, int] = {row.id: row.beats for row in connection.execute(sa.select(workers))}
            ticket_holders = set(
                filter(None, connection.scalars(sa.select(write_tickets.c.server).distinct()))
            )
        now = time.monotonic()
        # The lock that delayed this heartbeat has delayed the others too.
        if now - start_time > timeout_seconds / 2:
            previous_heartbeats = {}
        heartbeats = {}
        for worker_id in (counters.keys() | ticket_holders | self._queue.list_busy_workers()) - {own_id}:
            previous, counter = previous_heartbeats.get(worker_id), counters.get(worker_id)
            heartbeats[worker_id] = previous if previous and previous[0] == counter else (counter, now)
            if now - heartbeats[worker_id][1] > timeout_seconds:
                self._queue.recover_workflows(worker_id)
                with self._store.engine.begin() as connection:
                    connection.execute(write_tickets.delete().filter_by(server=worker_id))
                    connection.execute(workers.delete().filter_by(id=worker_id))
        self._last_heartbeats = heartbeats

    def _reconcile_workflows(self) -> None:
        """Fail the jobs whose attempts are exhausted, and enqueue the runnable jobs that have no workflow."""
        detail = (
            f"The job's worker was terminated in each of {self._settings.job_attempts} attempts "
            "(DUBITO_JOB_ATTEMPTS), possibly for lack of memory. Split the request."
        )
        problem = build_problem(413, TooLargeError.code, detail)
        self._queue.delete_finished_workflows(lambda job_id: self._supervisor.fail_job(job_id, problem))
        runnable = sa.select(jobs.c.id).where(jobs.c.status.in_(UNFINISHED_STATUSES), ~IS_BLOCKED)
        with self._store.engine.connect() as connection:
            job_ids = connection.scalars(runnable).all()
        self._queue.resume_jobs(job_ids)

    def _collect_garbage(self) -> None:
        JobRecords(self._store.engine).expire_jobs(self._settings.job_retention_seconds)
        self._store.garbage_collector.collect_garbage()
