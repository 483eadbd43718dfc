"""Jobs as HTTP responses. A large result is streamed from the database, one chunk at a time."""

import asyncio
import time
from collections.abc import AsyncIterator
from functools import cache, lru_cache

import sqlalchemy as sa
from fastapi.concurrency import run_in_threadpool

from app.core.serialization import to_json
from app.framework.operation import Download
from app.framework.problems import build_problem
from app.framework.responses import JSON, PROBLEM, RawResponse
from app.jobs.records import JobRecords, JobState
from app.jobs.result_chunks import iterate_chunk_text
from app.jobs.watcher import Watcher
from app.storage.preconditions import format_etag
from schemas.errors import ConflictError, NotFoundError

EVENT_STREAM = "text/event-stream"
FINAL_EVENT_ID = "finished"

_POLL_SECONDS = 0.05
# A waiting coroutine resumes this often, so that the server can stop it at shutdown.
_WAIT_TIMEOUT_SECONDS = 1.0
# Proxies close a connection that is idle for about a minute.
_KEEP_ALIVE_SECONDS = 15

_ABORTED = build_problem(
    409,
    ConflictError.code,
    "The job's resource was deleted or erased before the job finished. Nothing was stored.",
)
_ERASED = build_problem(
    410, "erased", "The job's response was removed when its resource was deleted or had rows erased."
)


@cache
def _get_job_watcher(engine: sa.Engine) -> Watcher[str, JobState]:
    return Watcher(JobRecords(engine).fetch_states, _POLL_SECONDS)


def notify_followers(engine: sa.Engine) -> None:
    """Make the coroutines in `wait_for_update` check the database of `engine` now. Call this on the event loop."""
    _get_job_watcher(engine).request_poll()


async def wait_for_update(records: JobRecords, state: JobState) -> JobState:
    """The next state of the job after `state`, or `state` itself after about a second."""
    watcher = _get_job_watcher(records.engine)
    if new_state := await watcher.wait_for_change(state.id, state, _WAIT_TIMEOUT_SECONDS):
        return new_state
    raise NotFoundError(f"The job {state.id} has expired.")


def render_job(records: JobRecords, state: JobState) -> Download:
    """The job in `state` as the JSON of the schema `Job`."""
    summary = to_json(state.build_summary()).removesuffix(b"}")
    if not state.is_finished or state.status == "cancelled":
        return Download(JSON, summary + b',"result":null,"error":null}')
    if state.status == "succeeded" and not state.is_erased:
        return _read_response(records, state, summary + b',"result":', b',"error":null}')
    return _read_response(records, state, summary + b',"result":null,"error":', b"}")


def replay_response(records: JobRecords, state: JobState) -> RawResponse:
    """The response of the synchronous request that the finished job in `state` ran."""
    if state.status == "cancelled":
        raise ConflictError(
            f"The job {state.id}, which has this Idempotency-Key, was cancelled; use a new key."
        )
    if state.is_erased:
        raise ConflictError(
            f"The resource of the job {state.id}, which has this Idempotency-Key, has been deleted or had rows "
            f"erased. The job {state.status}, and its response is no longer stored. Use a new key to write again."
        )
    assert state.http_status is not None
    download = _read_response(records, state, b"", b"")
    assert isinstance(download.content, bytes | AsyncIterator)
    headers = {}
    if state.http_status == 503:
        headers["Retry-After"] = "1"
    if revision_id := records.find_written_revision(state.id):
        headers["ETag"] = format_etag(revision_id)
    return RawResponse(
        state.http_status, headers, JSON if state.http_status < 400 else PROBLEM, download.content
    )


async def stream_job_events(records: JobRecords, state: JobState) -> AsyncIterator[bytes]:
    """A server-sent event for `state` and for each later state of its job. Empty chunks occur in between."""
    sent_state, sent_time = None, 0.0
    while not state.is_finished:
        if state != sent_state or time.monotonic() > sent_time + _KEEP_ALIVE_SECONDS:
            sent_state, sent_time = state, time.monotonic()
            yield _format_progress_event(records.engine, state)
        else:
            yield b""
        state = await wait_for_update(records, state)
    content = (await run_in_threadpool(render_job, records, state)).content
    header = f"id: {FINAL_EVENT_ID}\ndata: ".encode()
    if isinstance(content, bytes):
        yield header + content + b"\n\n"
    else:
        assert isinstance(content, AsyncIterator)
        yield header
        async for chunk in content:
            yield chunk
        yield b"\n\n"


@lru_cache(maxsize=64)
def _format_progress_event(engine: sa.Engine, state: JobState) -> bytes:
    content = render_job(JobRecords(engine), state).content
    assert isinstance(content, bytes)
    return b"data: " + content + b"\n\n"


def _read_response(records: JobRecords, state: JobState, prefix: bytes, suffix: bytes) -> Download:
    """The stored response of the job in `state`, between `prefix` and `suffix`."""
    if state.is_erased:
        return Download(JSON, prefix + to_json(_ERASED if state.http_status else _ABORTED) + suffix)
    chunk_count = records.count_response_chunks(state.id)
    if chunk_count <= 1:
        return Download(JSON, prefix + records.read_response_chunk(state.id, 0) + suffix)

    async def stream_chunks() -> AsyncIterator[bytes]:
        yield prefix
        for index in range(chunk_count):
            content = await run_in_threadpool(records.read_response_chunk, state.id, index)
            for text in iterate_chunk_text(content):
                yield text
                # Sending does not yield to the event loop while the client keeps up.
                await asyncio.sleep(0)
        yield suffix

    return Download(JSON, stream_chunks())
