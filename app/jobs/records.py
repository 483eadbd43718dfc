"""Jobs as database rows. A job finishes in one conditional update, so it finishes once however often it runs."""

import hashlib
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import orjson
import sqlalchemy as sa

from app.framework.context import RawRequest, RequestContext
from app.framework.operation import Operation
from app.jobs.result_chunks import MAX_CHUNK_BYTES, Chunk, count_chunk_bytes, encode_chunk, split_text
from app.storage import sqlite
from app.storage.cleanup import delete_job_data
from app.storage.database import begin_volatile
from app.storage.keys import Caller
from app.storage.tables import UNFINISHED_STATUSES, cleanups, job_data, jobs, write_tickets
from schemas.errors import BusyError, ConflictError, ForbiddenError, NotFoundError, quote_text
from schemas.service.jobs import JobStatus, JobSummary

LATEST = "latest"
"""An alias of the id of the caller's newest job."""

# A request body or a response is stored in chunks, labelled "body", "body.1", "body.2" and so on.
_RESPONSE_LABEL = "answer"
_STORED_HEADERS = ("content-type", "if-match", "if-none-match")

_IS_UNFINISHED = jobs.c.status.in_(UNFINISHED_STATUSES)
_own_ticket = write_tickets.alias()
IS_BLOCKED = sa.exists().where(
    _own_ticket.c.job == jobs.c.id,
    write_tickets.c.target == _own_ticket.c.target,
    write_tickets.c.sequence < _own_ticket.c.sequence,
    ~write_tickets.c.is_revoked,
)
"""True of a job that must wait for an earlier writer of its resource."""

# An erasure has committed, but its bytes are still being removed from the files.
_IS_ERASING = sa.and_(
    jobs.c.status == "succeeded",
    ~jobs.c.is_erased,
    sa.exists().where(cleanups.c.target == jobs.c.target, cleanups.c.reason == "erasure"),
)
_VISIBLE_STATUS = sa.case((_IS_ERASING, "running"), else_=jobs.c.status)


class Assignment(NamedTuple):
    """What a worker needs to run a job."""

    operation: str
    message: RawRequest
    seed: int | None
    revision: str | None
    caller: Caller


class JobState(NamedTuple):
    """A job without its request and its response."""

    id: str
    operation: str
    status: JobStatus
    progress: float
    created_at: float
    finished_at: float | None
    http_status: int | None
    is_erased: bool
    owner: str

    @property
    def is_finished(self) -> bool:
        """Whether `status` is final."""
        return self.status not in UNFINISHED_STATUSES

    def build_summary(self) -> JobSummary:
        """The public fields."""
        finished_at = self.finished_at if self.is_finished else None
        return JobSummary(
            id=self.id,
            operation=self.operation,
            status=self.status,
            progress=self.progress,
            created_at=datetime.fromtimestamp(self.created_at, UTC),
            finished_at=datetime.fromtimestamp(finished_at, UTC) if finished_at else None,
        )


_SELECT_STATES = sa.select(
    *(_VISIBLE_STATUS if field == "status" else jobs.c[field] for field in JobState._fields)
).order_by(jobs.c.id.desc())

# Building a statement costs more than running it, so those that are polled or run per chunk are built once.
_SELECT_STATES_BY_ID = _SELECT_STATES.where(jobs.c.id.in_(sa.bindparam("job_ids")))
_IS_ACTIVE = (jobs.c.id == sa.bindparam("job_id")) & _IS_UNFINISHED
_SELECT_PROGRESS = sa.select(jobs.c.progress).where(_IS_ACTIVE)
_ADVANCE_PROGRESS = (
    jobs.update()
    .where(_IS_ACTIVE, jobs.c.progress < sa.bindparam("new_progress"))
    .values(progress=sa.bindparam("new_progress"))
)
_INSERT_CHUNK = job_data.insert()
_SELECT_CHUNK = sa.select(job_data.c.content).filter_by(job=sa.bindparam("job"), label=sa.bindparam("label"))


def get_write_target(operation: Operation, name: str) -> str:
    """The path of the resource `name` that `operation` writes."""
    return operation.path.partition("{")[0] + name


class JobRecords:
    """The jobs in the database of `engine`."""

    def __init__(self, engine: sa.Engine) -> None:
        self.engine = engine

    def accept_job(
        self,
        operation: Operation,
        context: RequestContext[Any],
        max_unfinished: int,
        enqueue: Callable[[sa.Connection, str], None],
    ) -> str:
        """Store and `enqueue` the request of `context` in one transaction, and return the job's id.

        A repeated `Idempotency-Key` returns the first job's id. `max_unfinished` limits the length of the queue.
        """
        message, reference = context.message, context.reference
        fingerprint = hashlib.sha256(orjson.dumps([operation.id, message.path, message.query]))
        # Only a request with a key is ever compared with another.
        if key := message.headers.get("idempotency-key"):
            fingerprint.update(message.body)
        target = get_write_target(operation, context.name) if operation.writes else None
        row = {
            "owner": context.caller.id,
            "idempotency_key": _hash_key(key) if key else None,
            "operation": operation.id,
            "fingerprint": fingerprint.hexdigest(),
            "target": target,
            "source": reference.kind.get_path(reference.name) if reference else None,
            "is_synchronous": message.is_synchronous,
            "status": "queued",
            "progress": 0.0,
        }
        envelope = {
            "path": message.path,
            "parameters": message.parameters,
            "query": message.query,
            "headers": {name: message.headers[name] for name in _STORED_HEADERS if name in message.headers},
            # The seed is drawn once, so that every attempt computes the same result.
            "seed": getattr(context.request, "seed", None),
            "prefix": context.caller.prefix,
        }
        while True:
            with self.engine.connect() as connection:
                if key and (job_id := _find_repeated_job(connection, key, row)):
                    return job_id
                # Synchronous requests are counted separately, so that a full queue of jobs does not reject them.
                count = sa.select(sa.func.count()).where(
                    _IS_UNFINISHED, jobs.c.is_synchronous == message.is_synchronous
                )
                if connection.execute(count).scalar_one() >= max_unfinished:
                    raise BusyError(
                        f"{max_unfinished:,} jobs are unfinished, which is DUBITO_QUEUED_JOBS. "
                        "Try again when some have finished."
                    )
                job_id = _generate_job_id(connection)
            sqlite.check_free_space(self.engine, 2 * len(message.body))
            revision_id = context.revision.id if reference else None
            try:
                with self.engine.begin() as connection:
                    connection.execute(
                        jobs.insert(),
                        {**row, "id": job_id, "revision": revision_id, "created_at": time.time()},
                    )
                    _insert_chunks(connection, job_id, "envelope", split_text(orjson.dumps(envelope)))
                    _insert_chunks(connection, job_id, "body", split_text(message.body))
                    if target:
                        connection.execute(write_tickets.insert(), {"target": target, "job": job_id})
                    enqueue(connection, job_id)
                return job_id
            except sa.exc.IntegrityError:
                # A concurrent request had the same key, or the revision has just been deleted.
                context.pinned = None

    def has_unfinished_writes(self, operation: Operation, name: str) -> bool:
        """Whether an unfinished job writes the resource `name` of `operation`."""
        condition = sa.exists().where(jobs.c.target == get_write_target(operation, name), _IS_UNFINISHED)
        with self.engine.connect() as connection:
            return bool(connection.scalar(sa.select(condition)))

    def measure_request(self, job_id: str) -> int:
        """The byte count of the request body of the job `job_id`; 0 once it has finished."""
        with self.engine.connect() as connection:
            return _measure_chunks(connection, job_id, "body")[1]

    def start_job(self, job_id: str) -> Assignment | None:
        """Mark the job `job_id` as running. None if it has finished, or must wait for an earlier writer."""
        update = (
            jobs.update().where(jobs.c.id == job_id, _IS_UNFINISHED, ~IS_BLOCKED).values(status="running")
        )
        with begin_volatile(self.engine) as connection:
            row = connection.execute(
                update.returning(jobs.c.operation, jobs.c.revision, jobs.c.owner)
            ).first()
        if row is None:
            return None
        try:
            with self.engine.connect() as connection:
                envelope = orjson.loads(_read_chunks(connection, job_id, "envelope"))
                body = _read_chunks(connection, job_id, "body")
                is_unfinished = connection.scalar(sa.select(_IS_UNFINISHED).where(jobs.c.id == job_id))
        except NotFoundError, orjson.JSONDecodeError:
            return None
        seed, caller = envelope.pop("seed"), Caller(row.owner, prefix=envelope.pop("prefix", ""))
        message = RawRequest(**envelope, body=body)
        return Assignment(row.operation, message, seed, row.revision, caller) if is_unfinished else None

    def find_successor(self, job_id: str) -> str | None:
        """If the job `job_id` has finished, the job that is now first in the write queue of its resource."""
        target = sa.select(jobs.c.target).where(jobs.c.id == job_id, ~_IS_UNFINISHED).scalar_subquery()
        query = sa.select(write_tickets.c.job).where(
            write_tickets.c.target == target, ~write_tickets.c.is_revoked
        )
        with self.engine.connect() as connection:
            successor_id: str | None = connection.scalar(query.order_by(write_tickets.c.sequence).limit(1))
        return successor_id

    def update_progress(self, job_id: str, progress: float) -> bool:
        """Store the `progress` of the job `job_id`, and return whether it is still unfinished."""
        with self.engine.connect() as connection:
            stored_progress = connection.scalar(_SELECT_PROGRESS, {"job_id": job_id})
        if stored_progress is not None and stored_progress < progress:
            with begin_volatile(self.engine) as connection:
                connection.execute(_ADVANCE_PROGRESS, {"job_id": job_id, "new_progress": progress})
        return stored_progress is not None

    @staticmethod
    def finish_job(
        connection: sa.Connection,
        job_id: str,
        status: JobStatus,
        http_status: int | None = None,
        response: Sequence[Chunk] = (b"",),
        revision_id: str | None = None,
    ) -> bool:
        """Finish the job `job_id`, replacing its request by `response`. False if it had already finished.

        `revision_id` is the current revision of the resource that the job has written.
        """
        values = {"status": status, "http_status": http_status, "revision": None, "finished_at": time.time()}
        if status == "succeeded":
            values["progress"] = 1.0
        # A 503 invites a retry, which must run again instead of replaying the failure.
        if http_status == 503:
            values["idempotency_key"] = None
        if (byte_count := count_chunk_bytes(response)) > MAX_CHUNK_BYTES:
            sqlite.check_free_space(connection.engine, 2 * byte_count)
        if not connection.execute(jobs.update().where(jobs.c.id == job_id, _IS_UNFINISHED), values).rowcount:
            return False
        connection.execute(write_tickets.delete().filter_by(job=job_id))
        connection.execute(job_data.delete().filter_by(job=job_id))
        _insert_chunks(connection, job_id, _RESPONSE_LABEL, response)
        if revision_id:
            _insert_chunks(connection, job_id, "revision", [revision_id.encode()])
        return True

    def cancel_job(self, job_id: str, caller: Caller) -> JobState:
        """Cancel the job `job_id` of `caller` unless it has finished, and return its new state."""
        state = self.find_job(job_id, caller._replace(role="admin"))
        if caller.role != "admin" and state.owner != caller.id:
            raise ForbiddenError("This key may cancel only its own jobs. Use a key of DUBITO_API_KEYS.")
        sqlite.release_reserve(self.engine)
        with self.engine.begin() as connection:
            self.finish_job(connection, state.id, "cancelled")
        return self.find_job(state.id, caller)

    def find_job(self, job_id: str, caller: Caller) -> JobState:
        """The state of the job `job_id`, or `NotFoundError` if it is absent or not visible to `caller`."""
        if job_id == LATEST:
            states = self._select_states(_SELECT_STATES.where(jobs.c.owner == caller.id).limit(1))
        else:
            states = self._select_states(_SELECT_STATES_BY_ID, job_ids=[job_id])
        if states and (caller.role == "admin" or states[0].owner == caller.id):
            return states[0]
        raise NotFoundError(
            f"There is no job {quote_text(job_id)}. Finished jobs expire; GET /v1/jobs lists the rest."
        )

    def list_jobs(
        self, caller: Caller, status: JobStatus | None, after: str | None, limit: int
    ) -> list[JobState]:
        """Up to `limit` jobs visible to `caller`, newest first, with `status` and older than the job `after`."""
        query = _SELECT_STATES.limit(limit)
        if caller.role != "admin":
            query = query.where(jobs.c.owner == caller.id)
        if status:
            query = query.where(_VISIBLE_STATUS.in_([status]))
        if after:
            query = query.where(jobs.c.id < after)
        return self._select_states(query)

    def fetch_states(self, job_ids: Collection[str]) -> dict[str, JobState]:
        """The states of those of `job_ids` that exist, by id."""
        return {state.id: state for state in self._select_states(_SELECT_STATES_BY_ID, job_ids=list(job_ids))}

    def count_response_chunks(self, job_id: str) -> int:
        """The number of chunks of the response of the job `job_id`."""
        with self.engine.connect() as connection:
            return _measure_chunks(connection, job_id, _RESPONSE_LABEL)[0]

    def read_response_chunk(self, job_id: str, index: int) -> bytes:
        """The chunk `index` of the response of the job `job_id`, or `NotFoundError`."""
        with self.engine.connect() as connection:
            return _read_chunk(connection, job_id, _RESPONSE_LABEL, index)

    def find_written_revision(self, job_id: str) -> str | None:
        """The `revision_id` with which the job `job_id` finished."""
        with self.engine.connect() as connection:
            content = connection.scalar(sa.select(job_data.c.content).filter_by(job=job_id, label="revision"))
        return content.decode() if content else None

    def expire_jobs(self, retention_seconds: float) -> None:
        """Delete the jobs that finished more than `retention_seconds` ago."""
        is_expired = jobs.c.finished_at < time.time() - retention_seconds
        with self.engine.connect() as connection:
            if not connection.scalar(sa.select(sa.exists().where(is_expired))):
                return
        sqlite.release_reserve(self.engine)
        delete_job_data(self.engine, is_expired)
        with self.engine.begin() as connection:
            connection.execute(jobs.delete().where(is_expired))

    def _select_states(self, query: sa.Select[*tuple[Any, ...]], **parameters: object) -> list[JobState]:
        with self.engine.connect() as connection:
            return [JobState(*row) for row in connection.execute(query, parameters)]


def _hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _find_repeated_job(connection: sa.Connection, key: str, row: dict[str, Any]) -> str | None:
    query = jobs.select().filter_by(owner=row["owner"], idempotency_key=row["idempotency_key"])
    first_job = connection.execute(query).first()
    if first_job and first_job.fingerprint != row["fingerprint"]:
        raise ConflictError(
            f"The Idempotency-Key {quote_text(key)} was used for another request; use a new one."
        )
    return str(first_job.id) if first_job else None


def _generate_job_id(connection: sa.Connection) -> str:
    """An id that sorts after every stored one, even if this host's clock is behind (a hybrid logical clock)."""
    newest_id = connection.scalar(sa.select(sa.func.max(jobs.c.id))) or "0"
    return f"{max(time.time_ns(), int(newest_id[:16], 16) + 1):016x}{secrets.token_hex(8)}"


def _format_label(label: str, index: int) -> str:
    return f"{label}.{index}" if index else label


def _insert_chunks(connection: sa.Connection, job_id: str, label: str, chunks: Sequence[Chunk]) -> None:
    for index, chunk in enumerate(chunks):
        row = {"job": job_id, "label": _format_label(label, index), "content": encode_chunk(chunk)}
        connection.execute(_INSERT_CHUNK, row)


def _measure_chunks(connection: sa.Connection, job_id: str, label: str) -> tuple[int, int]:
    query = sa.select(sa.func.count(), sa.func.sum(sa.func.length(job_data.c.content)))
    query = query.where(job_data.c.job == job_id, job_data.c.label.startswith(label))
    chunk_count, byte_count = connection.execute(query).one()
    return chunk_count, byte_count or 0


def _read_chunk(connection: sa.Connection, job_id: str, label: str, index: int) -> bytes:
    content: bytes | None = connection.scalar(
        _SELECT_CHUNK, {"job": job_id, "label": _format_label(label, index)}
    )
    if content is None:
        raise NotFoundError(f"The data of the job {job_id} has just expired, or has been erased.")
    return content


def _read_chunks(connection: sa.Connection, job_id: str, label: str) -> bytes:
    chunk_count, _ = _measure_chunks(connection, job_id, label)
    return b"".join(_read_chunk(connection, job_id, label, index) for index in range(max(1, chunk_count)))
