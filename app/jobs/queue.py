"""The durable job queue. This is the only module that imports DBOS.

A workflow is one worker's attempt at a job, and carries only the job's id. The request and the outcome are in
the job's own rows, so workflows of one job may be repeated, run concurrently, or be lost and created again.
"""

import threading
import uuid
from collections.abc import Callable, Collection
from typing import Any

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions

from app.storage.tables import jobs

JOBS = "jobs"
ASSISTS = "assists"
"""Workflows that join a job which another worker has started. They do not wait behind `JOBS`."""
SYNCHRONOUS = "synchronous"
"""Jobs on which a synchronous request is blocked. Every process runs them, whatever `DUBITO_RUN_JOBS` is."""

# Workflows that one process runs at once. With two jobs, one long job does not block the rest.
_CONCURRENCY = {JOBS: 2, ASSISTS: 1, SYNCHRONOUS: 16}
# A poll takes milliseconds, so it is rare. Maintenance calls `wake_workers` while there may be work to dequeue.
_POLL_SECONDS = 2.0
# Fixed, so that a new release takes over queued workflows. Change it only with the workflow's arguments.
_APPLICATION_VERSION = "1"
_APPLICATION_NAME = "dubito"
_WORKFLOW_NAME = "run_job"
_ACTIVE_STATUSES = ["ENQUEUED", "PENDING"]


class JobQueue:
    """The queue in the database of `engine`. Only a process that calls `start_workers` runs workflows."""

    def __init__(self, engine: sa.Engine) -> None:
        self.worker_id = uuid.uuid4().hex
        self._engine = engine
        self._queue_names: list[str] = []
        self._schema = _select_schema(engine)
        self._client = DBOSClient(
            system_database_engine=engine,
            dbos_system_schema=self._schema,
            serializer=DBOSPortableJSONSerializer(),
            application_name=_APPLICATION_NAME,
            retry_connection_errors=False,
        )

    def start_workers(self, run_job: Callable[[str], None], max_attempts: int, listen: bool) -> None:
        """Create the queue's tables, and call `run_job(job id)` for each workflow that this process dequeues.

        A workflow is recovered up to `max_attempts` times. Unless `listen`, only `SYNCHRONOUS` is dequeued.
        """

        def run_workflow(job_id: str) -> None:
            run_job(job_id)
            # The slot is free only after DBOS has recorded that this function returned.
            threading.Timer(0.02, self.wake_workers).start()

        # DBOS connects through the engine, but requires a URL with a database name.
        url = self._engine.url.set(database=self._engine.url.database or "default")
        DBOS(
            config={
                "name": _APPLICATION_NAME,
                "system_database_url": url.render_as_string(hide_password=False),
                "system_database_engine": self._engine,
                "dbos_system_schema": self._schema,
                "executor_id": self.worker_id,
                "application_version": _APPLICATION_VERSION,
                "serializer": DBOSPortableJSONSerializer(),
                "use_listen_notify": False,
                "log_level": "WARNING",
            }
        )
        queue_names = list(_CONCURRENCY) if listen else [SYNCHRONOUS]
        DBOS.workflow(name=_WORKFLOW_NAME, max_recovery_attempts=max_attempts)(run_workflow)
        DBOS.listen_queues(queue_names)
        DBOS.launch()
        for name, concurrency in _CONCURRENCY.items():
            DBOS.register_queue(name, worker_concurrency=concurrency, polling_interval_sec=_POLL_SECONDS)
        self._queue_names = queue_names

    def stop_workers(self, timeout_seconds: int) -> None:
        """Stop dequeuing, and wait up to `timeout_seconds` for running workflows."""
        self._queue_names = []
        DBOS.destroy(workflow_completion_timeout_sec=timeout_seconds)

    def enqueue_job(
        self, connection: sa.Connection, job_id: str, queue_name: str | None = None, suffix: str | None = None
    ) -> None:
        """Add a workflow of the job `job_id` to `queue_name` in the transaction of `connection`.

        By default the job's own row selects the queue. Of several calls with one `suffix`, only the first counts.
        """
        if queue_name is None:
            is_synchronous = connection.scalar(sa.select(jobs.c.is_synchronous).filter_by(id=job_id))
            queue_name = SYNCHRONOUS if is_synchronous else JOBS
        options = EnqueueOptions(
            queue_name=queue_name,
            workflow_name=_WORKFLOW_NAME,
            workflow_id=f"{job_id}:{suffix or uuid.uuid4().hex}",
            app_version=_APPLICATION_VERSION,
        )
        self._client.enqueue_in_transaction(connection, options, job_id)

    def wake_workers(self) -> None:
        """Poll the queues now."""
        for name in self._queue_names:
            DBOS.wake_queue(name)

    def promote_job(self, job_id: str) -> None:
        """Move the job `job_id` from `JOBS` to `SYNCHRONOUS`, if it is waiting there."""
        workflows = self._list_workflows(status=["ENQUEUED"], workflow_id_prefix=job_id, queue_name=JOBS)
        if workflows and not self._list_workflows(status=["PENDING"], workflow_id_prefix=job_id):
            with self._engine.begin() as connection:
                self.enqueue_job(connection, job_id, SYNCHRONOUS, "promoted")
            self._client.delete_workflows(list(workflows))
            self.wake_workers()

    def resume_jobs(self, job_ids: Collection[str]) -> None:
        """Enqueue each of `job_ids` that has no queued or running workflow."""
        if not job_ids:
            return
        active_ids = map(_get_job_id, self._list_workflows(status=_ACTIVE_STATUSES))
        if idle_ids := set(job_ids).difference(active_ids):
            with self._engine.begin() as connection:
                for job_id in sorted(idle_ids):
                    self.enqueue_job(connection, job_id, suffix="resumed")
            self.wake_workers()

    def withdraw_assists(self, job_id: str) -> None:
        """Delete the workflows of the job `job_id` that are waiting in `ASSISTS`."""
        if workflows := self._list_workflows(
            status=["ENQUEUED"], workflow_id_prefix=job_id, queue_name=ASSISTS
        ):
            self._client.delete_workflows(list(workflows))

    def list_busy_workers(self) -> set[str]:
        """The ids of the workers that have a running workflow."""
        return set(filter(None, self._list_workflows(status=["PENDING"]).values()))

    def recover_workflows(self, worker_id: str) -> None:
        """Requeue the workflows of the failed worker `worker_id`."""
        DBOS.recover_workflows([worker_id])
        self.wake_workers()

    def delete_finished_workflows(self, fail_job: Callable[[str], None]) -> None:
        """Delete the finished workflows, first calling `fail_job(job id)` for each that did not succeed."""
        failed_workflows = self._list_workflows(
            status=["MAX_RECOVERY_ATTEMPTS_EXCEEDED", "ERROR"], limit=5000
        )
        for workflow_id in failed_workflows:
            fail_job(_get_job_id(workflow_id))
        if workflows := failed_workflows | self._list_workflows(status=["SUCCESS"], limit=5000):
            self._client.delete_workflows(list(workflows))

    def _list_workflows(self, **filters: Any) -> dict[str, str | None]:
        """The worker id of each workflow that matches `filters`, by workflow id."""
        workflows = self._client.list_workflows(load_input=False, load_output=False, **filters)
        return {workflow.workflow_id: workflow.executor_id for workflow in workflows}


def _get_job_id(workflow_id: str) -> str:
    return workflow_id.partition(":")[0]


def _select_schema(engine: sa.Engine) -> str:
    """The PostgreSQL schema of the queue's tables. Installations in one database must not share it."""
    if engine.name != "postgresql":
        return "dbos"
    query = """
        SELECT CASE WHEN current_schema() = 'public' AND coalesce(
            has_schema_privilege(to_regnamespace('dbos'), 'CREATE'),
            has_database_privilege(current_database(), 'CREATE')
        ) THEN 'dbos' ELSE current_schema() END"""
    with engine.connect() as connection:
        return str(connection.scalar(sa.text(query)))
