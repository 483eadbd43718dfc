"""Supervision of the jobs that the queue assigns to this server. Each runs in a worker process."""

import asyncio
import contextvars
import threading
import time
from dataclasses import dataclass, field

from app.core.metrics import count_finished_job
from app.core.serialization import to_json
from app.framework.problems import map_exception
from app.jobs.queue import JobQueue
from app.jobs.records import JobRecords
from app.jobs.responses import notify_followers
from app.jobs.task import JobTaskResult, execute_job
from app.storage.database import UNAVAILABLE_ERRORS
from app.storage.store import Store
from app.workers.pool import WorkerDiedError, WorkerPool
from app.workers.process import Task
from schemas.errors import BusyError
from schemas.service.problems import Problem

_RETRY_SECONDS = 1.0
# A job that crashes this many worker processes in a row is probably the cause.
_MAX_WORKER_DEATHS = 3


@dataclass
class _RunningJob:
    progress: float = 0.0
    worker_death_count: int = 0
    cancelled: asyncio.Event = field(default_factory=asyncio.Event)


class JobSupervisor:
    """Runs jobs in `pool`. It is created on the pool's event loop, and called from other threads."""

    def __init__(self, store: Store, queue: JobQueue, pool: WorkerPool) -> None:
        self._store, self._queue, self._pool = store, queue, pool
        self._loop = asyncio.get_running_loop()
        self._records = JobRecords(store.engine)
        self._jobs_changed = threading.Condition()
        self._running_jobs: dict[str, _RunningJob] = {}
        self._stopping = threading.Event()

    def run_job(self, job_id: str) -> None:
        """Run the job `job_id` until it ends, or until this server stops and requeues it."""
        with self._jobs_changed:
            # A second workflow of one job holds its slot meanwhile, which leaves the assists to other servers.
            self._jobs_changed.wait_for(lambda: job_id not in self._running_jobs)
            job = self._running_jobs[job_id] = _RunningJob()
        try:
            # In an empty context, DBOS does not record the calls to the queue as steps of the workflow.
            while not contextvars.Context().run(self._attempt_job, job_id, job):
                time.sleep(_RETRY_SECONDS)
        finally:
            with self._jobs_changed:
                del self._running_jobs[job_id]
                self._jobs_changed.notify_all()

    def list_running_jobs(self) -> list[str]:
        """Return the ids of the jobs that this server is running."""
        return list(self._running_jobs)

    def store_progress(self) -> None:
        """Store each running job's progress, and stop those that were cancelled or finished elsewhere."""
        for job_id, job in list(self._running_jobs.items()):
            if not self._records.update_progress(job_id, job.progress):
                self._loop.call_soon_threadsafe(job.cancelled.set)

    def interrupt_jobs(self) -> bool:
        """Interrupt the running jobs, which are then requeued. Returns whether there were any."""
        with self._jobs_changed:
            self._stopping.set()
            for job in self._running_jobs.values():
                self._loop.call_soon_threadsafe(job.cancelled.set)
            return bool(self._running_jobs)

    def fail_job(self, job_id: str, problem: Problem) -> None:
        """Fail the job `job_id` with `problem`, and enqueue the job that waits for it."""
        self._store_failure(job_id, problem)
        self._enqueue_successor(job_id)

    def _attempt_job(self, job_id: str, job: _RunningJob) -> bool:
        """Return False if the attempt must be repeated, because the database or the worker process failed."""
        try:
            body_bytes = self._records.measure_request(job_id)
            try:
                work = self._run_in_pool(job_id, job, body_bytes)
                result = asyncio.run_coroutine_threadsafe(work, self._loop).result()
            except Exception as error:
                problem = map_exception(error, job=job_id)
                job.worker_death_count += isinstance(error, WorkerDiedError)
                # An error of the job itself arrives as a plain ProblemError; BusyError means that no worker started.
                if (
                    isinstance(error, WorkerDiedError | BusyError)
                    and job.worker_death_count < _MAX_WORKER_DEATHS
                ):
                    return False
                self._store_failure(job_id, problem)
                result = "finished"
            if result == "database_unavailable":
                return False
            if result is None and self._stopping.is_set():
                with self._store.engine.begin() as connection:
                    self._queue.enqueue_job(connection, job_id)
            if result != "skipped":
                self._queue.withdraw_assists(job_id)
            self._enqueue_successor(job_id)
        except UNAVAILABLE_ERRORS as error:
            map_exception(error, job=job_id)
            return False
        return True

    async def _run_in_pool(self, job_id: str, job: _RunningJob, body_bytes: int) -> JobTaskResult | None:
        """Return the result of the job's task, or None if it was interrupted."""
        if self._stopping.is_set() or job.cancelled.is_set():
            return None

        def set_progress(progress: float) -> None:
            job.progress = progress

        task = Task(execute_job, (job_id,), {"job": job_id})
        running = asyncio.create_task(self._pool.run_task(task, body_bytes, on_progress=set_progress))
        cancellation = asyncio.create_task(job.cancelled.wait())
        cancellation.add_done_callback(lambda _: running.cancel())
        await asyncio.wait([running])
        cancellation.cancel()
        notify_followers(self._store.engine)
        return None if running.cancelled() else running.result()

    def _store_failure(self, job_id: str, problem: Problem) -> None:
        with self._store.engine.begin() as connection:
            if self._records.finish_job(connection, job_id, "failed", problem.status, [to_json(problem)]):
                count_finished_job("failed")

    def _enqueue_successor(self, job_id: str) -> None:
        """Enqueue the next writer of the same resource, which released its slot when it was dequeued too early."""
        if successor := self._records.find_successor(job_id):
            with self._store.engine.begin() as connection:
                self._queue.enqueue_job(connection, successor)
