"""Selection of a request's execution mode: on the event loop, in a thread, in a worker process, or as a job."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive

from app.core.metrics import CALLS_IN_FLIGHT
from app.core.spool import Spool
from app.framework.context import Caller, RawRequest, RequestContext
from app.framework.operation import Deferred, Operation
from app.framework.parsing import build_context, select_upload_format
from app.framework.responses import JSON, RawResponse, run_operation
from app.http.concurrency import ConcurrencyLimiter, run_until_disconnect
from app.http.headers import prefers_async
from app.http.services import Services
from app.http.tasks import run_request
from app.jobs.records import get_write_target
from app.jobs.responses import render_job, replay_response
from app.jobs.submission import submit_job
from app.workers.process import Task
from engines.core.execution import Execution
from schemas.errors import BusyError

# JSON of this size is parsed in about a millisecond. A file of any size may expand without bound.
_MAX_INLINE_BODY_BYTES = 128 * 1024
# The server process decodes or serializes at most this much of a resource, since that holds the GIL.
_MAX_DECODED_BYTES = 2 * 2**20
# Arrays are copied or mapped without the GIL, so the server process may load more of them.
_MAX_INLINE_ARRAY_BYTES = 256 * 2**20
# Job submissions and large reads have their own slots, so that they never queue behind a computation.
_SHORT_TASK_SLOTS, _SHORT_TASK_QUEUE_LENGTH = 2, 1024
_MEMORY_TIMEOUT_SECONDS = 120


class IncomingRequest(NamedTuple):
    operation: Operation
    message: RawRequest
    """The request without its body."""
    body: Spool
    caller: Caller
    media_type: str
    """The negotiated media type of the response."""
    request_id: str
    receive: Receive


class Dispatcher:
    def __init__(self, services: Services) -> None:
        self._services = services
        settings = services.settings
        self._computations = ConcurrencyLimiter(settings.concurrent_calls, settings.queued_calls)
        self._short_tasks = ConcurrencyLimiter(_SHORT_TASK_SLOTS, _SHORT_TASK_QUEUE_LENGTH)
        CALLS_IN_FLIGHT.set_function(lambda: self._computations.in_flight_count)

    async def dispatch_request(self, request: IncomingRequest) -> RawResponse:
        """Run `request` in the execution mode that its operation, headers and size select."""
        operation, headers = request.operation, request.message.headers
        if operation.result is Deferred or (
            operation.may_be_job and "prefer" in headers and prefers_async(headers["prefer"])
        ):
            job_id = await self._submit_job(request)
            return await run_in_threadpool(self._build_accepted_response, job_id, request.caller)
        # A write with an idempotency key must be applied exactly once, which a job guarantees.
        if operation.may_be_job and operation.writes and headers.get("idempotency-key"):
            request = request._replace(message=request.message._replace(is_synchronous=True))
            job_id = await self._submit_job(request)
            return await run_until_disconnect(self._wait_for_job(job_id, request), request.receive)

        affinity_key = request.message.parameters.get("name")
        if _is_inline_candidate(request):
            context = self._build_context(request)
            if response := await self._try_inline(operation, context):
                return response
            affinity_key = context.reference and context.reference.name
        if operation.computes or request.media_type != JSON:
            work = self._compute_in_worker(request, affinity_key)
        elif response := await run_in_threadpool(self._try_in_thread, request):
            return response
        else:
            work = self._run_in_worker(request, self._short_tasks, affinity_key)
        return await run_until_disconnect(work, request.receive)

    async def _try_inline(self, operation: Operation, context: RequestContext[Any]) -> RawResponse | None:
        """Run `operation` without queueing if its `run_inline` option allows it, and otherwise return None."""
        store = self._services.store
        if context.reference and store.is_local:
            # Requests that arrive together yield once, and then share one check for commits.
            arrival_time = time.monotonic()
            await asyncio.sleep(0)
            context.pinned = context.store.resolve(context.reference, since=arrival_time)
        if context.reference and not (context.pinned and context.pinned.id in store.cache):
            return await run_in_threadpool(self._load_and_run_if_fast, operation, context)
        response = self._run_if_fast(operation, context)
        # They also all compute before any is sent, which keeps each stage's code in the CPU cache.
        await asyncio.sleep(0)
        return response

    def _load_and_run_if_fast(self, operation: Operation, context: RequestContext[Any]) -> RawResponse | None:
        """Like `_run_if_fast`, but may block on the database. A large resource is left to the workers."""
        store = self._services.store
        if context.revision.id not in store.cache:
            metadata_bytes, array_bytes = store.measure_revision(context.revision)
            max_array_bytes = min(_MAX_INLINE_ARRAY_BYTES, self._services.cache_bytes)
            if metadata_bytes > _MAX_DECODED_BYTES or array_bytes > max_array_bytes:
                return None
        return self._run_if_fast(operation, context)

    def _run_if_fast(self, operation: Operation, context: RequestContext[Any]) -> RawResponse | None:
        if operation.options.run_inline and operation.options.run_inline(context):
            return run_operation(operation, context, JSON, self._services.settings.max_response_bytes)
        return None

    def _try_in_thread(self, request: IncomingRequest) -> RawResponse | None:
        """Run a `request` that does not compute. Returns None if it reads a resource that is too large."""
        context = self._build_context(request)
        if (
            context.reference
            and not request.operation.writes
            and sum(self._services.store.measure_revision(context.revision)) > _MAX_DECODED_BYTES
        ):
            return None
        return run_operation(request.operation, context, JSON, self._services.settings.max_response_bytes)

    def _build_context(self, request: IncomingRequest) -> RequestContext[Any]:
        message = request.message._replace(body=request.body.read())
        return build_context(request.operation, message, Execution(), self._services.store, request.caller)

    async def _compute_in_worker(self, request: IncomingRequest, affinity_key: str | None) -> RawResponse:
        if not request.operation.writes:
            return await self._run_in_worker(request, self._computations, affinity_key)
        # Writers of one resource are served in order, and hold no worker while they wait.
        target = get_write_target(request.operation, request.message.parameters["name"])
        async with self._services.write_queue.acquire_ticket(target) as ticket:
            request = request._replace(message=request.message._replace(write_ticket=ticket))
            return await self._run_in_worker(request, self._computations, affinity_key)

    async def _run_in_worker(
        self, request: IncomingRequest, limiter: ConcurrencyLimiter, affinity_key: str | None
    ) -> RawResponse:
        arguments = (request.operation.id, request.message, request.body, request.caller, request.media_type)
        task = Task(run_request, arguments, {"request_id": request.request_id})
        response: RawResponse = await self._run_task(task, limiter, request.body.size, affinity_key)
        return response

    async def _run_task(
        self, task: Task, limiter: ConcurrencyLimiter, input_bytes: int, affinity_key: str | None
    ) -> Any:
        async with limiter.acquire_slot():
            return await self._services.pool.run_task(
                task, input_bytes, affinity_key, _MEMORY_TIMEOUT_SECONDS
            )

    async def _submit_job(self, request: IncomingRequest) -> str:
        arguments = (request.operation.id, request.message, request.body, request.caller)
        task = Task(submit_job, arguments, {"request_id": request.request_id})
        is_small = request.body.size <= _MAX_INLINE_BODY_BYTES
        limiter = self._short_tasks if is_small else self._computations
        work = self._run_task(task, limiter, request.body.size, request.message.parameters.get("name"))
        job_id: str = await (work if is_small else run_until_disconnect(work, request.receive))
        self._services.queue.wake_workers()
        return job_id

    def _build_accepted_response(self, job_id: str, caller: Caller) -> RawResponse:
        records = self._services.jobs
        job = render_job(records, records.find_job(job_id, caller))
        assert isinstance(job.content, bytes | AsyncIterator)
        location = f"{self._services.settings.root_path}/v1/jobs/{job_id}"
        headers = {"Location": location, "Preference-Applied": "respond-async"}
        return RawResponse(202, headers, JSON, job.content)

    async def _wait_for_job(self, job_id: str, request: IncomingRequest) -> RawResponse:
        records = self._services.jobs
        target = get_write_target(request.operation, request.message.parameters["name"])
        state = await run_in_threadpool(records.find_job, job_id, request.caller)
        while not state.is_finished:
            if self._services.stopping.is_set():
                raise BusyError(
                    "The service is stopping. Send the request again with the same Idempotency-Key."
                )
            state = await self._services.write_queue.wait_for_job(records, state, target)
        return await run_in_threadpool(replay_response, records, state)


def _is_inline_candidate(request: IncomingRequest) -> bool:
    operation = request.operation
    return (
        operation.options.run_inline is not None
        and not operation.writes
        and request.media_type == JSON
        and request.body.size <= _MAX_INLINE_BODY_BYTES
        and select_upload_format(operation, request.message) is None
    )
