"""The part of a job that runs in a worker process: parsing, computing, and storing the result."""

from contextlib import suppress
from functools import cache
from typing import Any, Literal

import sqlalchemy as sa

from app.core.logging import log
from app.core.metrics import count_finished_job
from app.framework.parsing import build_context
from app.framework.problems import map_exception
from app.jobs.queue import ASSISTS
from app.jobs.records import Assignment, JobRecords
from app.jobs.result_chunks import split_result
from app.jobs.sharing import SharedExecution
from app.jobs.submission import connect_queue
from app.storage.blocks import RevisionDeletedError
from app.storage.database import UNAVAILABLE_ERRORS
from app.storage.tables import workers
from app.workers.process import WorkerContext
from engines.core.execution import CancelledError

# Assists beyond one per live server, for servers that start while the job runs.
_SPARE_ASSIST_COUNT = 4

JobTaskResult = Literal["finished", "skipped", "database_unavailable"]
"""A job is skipped if it has ended, or must follow an unfinished one."""


def execute_job(worker: WorkerContext, job_id: str) -> JobTaskResult:
    """Run the job `job_id` and store its result. The caller stores an error that this raises."""
    try:
        assignment = JobRecords(worker.store.engine).start_job(job_id)
        if assignment is None:
            return "skipped"
        _compute_result(worker, job_id, assignment)
    except CancelledError:
        pass
    except UNAVAILABLE_ERRORS as error:
        map_exception(error, job=job_id)
        return "database_unavailable"
    return "finished"


def _compute_result(worker: WorkerContext, job_id: str, assignment: Assignment) -> None:
    """Raises `CancelledError` if the job has been cancelled, or finished by another server."""
    store, operation = worker.store, worker.operations[assignment.operation]
    is_stored = False

    def store_result(connection: sa.Connection, result: Any, status: int) -> None:
        nonlocal is_stored
        chunks = split_result(result, worker.settings.max_response_bytes)
        worker.begin_commit()
        revision_id = context.store.written_revision_id
        if not JobRecords.finish_job(connection, job_id, "succeeded", status, chunks, revision_id):
            raise CancelledError
        is_stored = True

    enqueue_assists_once = cache(lambda: _enqueue_assists(store.engine, job_id))
    execution = SharedExecution(
        worker.settings.threads, store.engine, job_id, enqueue_assists_once, worker.send_progress
    )
    pinned = None
    # An erasure has replaced the revision. It has also failed the job, unless that writes the resource.
    with suppress(RevisionDeletedError):
        pinned = store.get_revision(assignment.revision) if assignment.revision else None
    context = build_context(operation, assignment.message, execution, store, assignment.caller, pinned)
    if assignment.seed is not None:
        context.request.seed = assignment.seed
    context.on_commit = store_result
    result = operation.run(context)
    if not is_stored:
        with store.engine.begin() as connection:
            store_result(connection, result, context.status)
    count_finished_job("succeeded")
    log.info("job succeeded", extra={"job": job_id, "operation": operation.id})


def _enqueue_assists(engine: sa.Engine, job_id: str) -> None:
    """Enqueue a workflow of the job `job_id` for every other server."""
    queue = connect_queue(engine)
    with engine.begin() as connection:
        server_count = connection.execute(sa.select(sa.func.count()).select_from(workers)).scalar_one()
        for _ in range(server_count + _SPARE_ASSIST_COUNT):
            queue.enqueue_job(connection, job_id, ASSISTS)
