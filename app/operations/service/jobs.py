"""Submitting, listing, following and cancelling jobs."""

import pydantic_core

from app.framework.context import RequestContext
from app.framework.operation import Deferred, Download, Section
from app.jobs.records import LATEST, JobRecords
from app.jobs.responses import EVENT_STREAM, FINAL_EVENT_ID, render_job, stream_job_events
from schemas.common.pagination import NoOptions, Page
from schemas.errors import ConflictError, ForbiddenError, NotFoundError
from schemas.service.jobs import Job, JobListRequest, JobRequest, JobSummary

section = Section(
    "Jobs",
    "A computing request becomes a job with the header `Prefer: respond-async`. A job survives a crash, and "
    f"more workers finish it sooner. The id `{LATEST}` denotes the newest job of your key.",
    example={"id": LATEST},
)


@section.route("POST", "/v1/jobs", jobs=False, errors=(ConflictError, NotFoundError))
def submit_job(context: RequestContext[JobRequest]) -> Deferred:
    """Start a job

    Equivalent to calling the operation's own route with `Prefer: respond-async`.
    """
    # Unlike orjson, this encoder reproduces whatever was parsed: NaN, or an integer of any length.
    return Deferred(
        context.request.operation, context.request.name, pydantic_core.to_json(context.request.body)
    )


@section.route("GET", "/v1/jobs", required_role="predict")
def list_jobs(context: RequestContext[JobListRequest]) -> Page[JobSummary]:
    """List jobs, newest first

    A key of `DUBITO_API_KEYS` sees every job, and any other key only its own.
    """
    request = context.request
    states = JobRecords(context.store.engine).list_jobs(
        context.caller, request.status, request.after, request.limit + 1
    )
    return context.build_page([state.build_summary() for state in states], request.limit, lambda job: job.id)


@section.route("GET", "/v1/jobs/{id}/events", required_role="predict", downloads=(EVENT_STREAM,))
def follow_job(context: RequestContext[NoOptions]) -> Download:
    """Follow a job until it finishes

    Server-sent events, with the job as their data, whenever its status or progress changes. A client that
    reconnects after the final event gets 204, which stops an `EventSource`.
    """
    records = JobRecords(context.store.engine)
    state = records.find_job(context.message.parameters["id"], context.caller)
    if state.is_finished and context.message.headers.get("last-event-id") == FINAL_EVENT_ID:
        context.status = 204
        return Download(EVENT_STREAM, b"")
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return Download(EVENT_STREAM, stream_job_events(records, state), headers=headers)


@section.route("GET", "/v1/jobs/{id}", required_role="predict")
def read_job(context: RequestContext[NoOptions]) -> Job | Download:
    """Read a job, with its result"""
    records = JobRecords(context.store.engine)
    return render_job(records, records.find_job(context.message.parameters["id"], context.caller))


@section.route("DELETE", "/v1/jobs/{id}", required_role="predict", writes=False, errors=(ForbiddenError,))
def cancel_job(context: RequestContext[NoOptions]) -> Job | Download:
    """Cancel a job

    Its computation stops, and it stores nothing. A finished job is left unchanged.
    """
    records = JobRecords(context.store.engine)
    return render_job(records, records.cancel_job(context.message.parameters["id"], context.caller))
