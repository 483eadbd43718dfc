"""Every computing route over HTTP, beside its floor: the engine called directly, and a bare parse and dump.

The floor parses JSON with simdjson, tables with pyarrow and archives with NumPy, and stores nothing.
Both sides run the same handler, so their results are not compared. Set `ONLY` to a regular expression to time
only the workloads whose names match it, and `SCALES` to a list such as 1,10 to select the sizes.
"""

import io
import os
import re
import tempfile
from collections import defaultdict
from contextlib import suppress
from functools import partial
from http.client import HTTPConnection
from urllib.parse import parse_qsl

import numpy as np
import orjson
import pyarrow.csv
import pyarrow.parquet
import simdjson
from starlette.routing import compile_path

from app.core.serialization import to_json
from app.framework.context import Caller, RawRequest
from app.framework.operation import Download
from app.framework.parsing import build_context
from app.operations import OPERATIONS
from app.storage.database import open_database
from app.storage.kinds import ResourceReference
from app.storage.store import Store
from benchmarks.timing import measure_seconds
from benchmarks.workloads import CSV, JSON, NPZ, PARQUET, Workload, generate_workloads
from engines.core.execution import Execution
from schemas.errors import NotFoundError
from tests.support.server import ServerProcess

SCALES = [float(scale) for scale in os.environ.get("SCALES", "0.0001,1,10").split(",")]
# The target applies where the engine computes for longer than this.
MIN_ENGINE_SECONDS, MAX_RATIO = 0.1, 1.3
BUDGET_SECONDS = 0.3
PARSERS = {
    JSON: lambda body: simdjson.Parser().parse(body),
    CSV: lambda body: pyarrow.csv.read_csv(io.BytesIO(body), pyarrow.csv.ReadOptions(use_threads=False)),
    PARQUET: lambda body: pyarrow.parquet.read_table(io.BytesIO(body), use_threads=False),
    NPZ: lambda body: dict(np.load(io.BytesIO(body))),
}
JOB_WORKLOADS = ("Query by likelihood_weighting", "HMM smooth", "Fit a classifier, archive")


def bind_handler(workload, store):
    """Return the handler of `workload`, bound to its parsed request, and with its writes discarded."""
    path, _, query = workload.path.partition("?")
    operation, match = next(
        (operation, match)
        for operation in OPERATIONS.values()
        if operation.method == workload.method and (match := compile_path(operation.path)[0].match(path))
    )
    headers = {name.lower(): value for name, value in workload.headers.items()}
    message = RawRequest(path, match.groupdict(), parse_qsl(query), headers, workload.body)
    context = build_context(operation, message, Execution(), store, Caller())

    def discard_write(kind, change):
        current = None
        with suppress(NotFoundError):
            current = store.resolve(ResourceReference(kind, context.name))
        return change(current, 1).result

    context.write_resource = discard_write
    return partial(operation.options.alternatives.get(headers.get("accept"), operation.run), context)


def measure_floor(workload, store):
    """Return the engine's seconds, and those plus the parse and the dump."""
    handler, results = bind_handler(workload, store), []

    def run_handler():
        results[:] = [handler()]
        if isinstance(results[0], Download) and not isinstance(results[0].content, bytes | str):
            b"".join(results[0].content)

    engine = measure_seconds(run_handler, BUDGET_SECONDS)
    dump = 0 if isinstance(results[0], Download) else measure_seconds(partial(to_json, results[0]), 0.05)
    parse = PARSERS.get(workload.headers.get("Content-Type"), len)
    return engine, engine + dump + measure_seconds(partial(parse, workload.body), 0.05)


def send_request(connection, workload, **headers):
    connection.request(workload.method, workload.path, workload.body, workload.headers | headers)
    response = connection.getresponse()
    content = response.read()
    assert response.status < 300, (workload.name, content)
    return content


def run_job(connection, workload):
    job_id = orjson.loads(send_request(connection, workload, Prefer="respond-async"))["id"]
    events = send_request(connection, Workload("Events", "GET", f"/v1/jobs/{job_id}/events"))
    final_event_start = events.index(b"id: finished")
    assert b'"status":"succeeded"' in events[final_event_start : final_event_start + 200]


def format_cell(seconds, engine_seconds, floor_seconds):
    is_missed = engine_seconds > MIN_ENGINE_SECONDS and seconds > MAX_RATIO * floor_seconds
    return (
        f"{seconds * 1000:,.{int(seconds < 0.01)}f} ms, {seconds / floor_seconds:.2f}"
        + " **missed**" * is_missed
    )


def generate_rows():
    cells = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory, ServerProcess(directory, threads=1) as server:
        store = Store(open_database(f"sqlite:///{directory}/dubito.db"), 2**30)
        for scale in SCALES:
            for workload in generate_workloads(scale):
                connection = HTTPConnection(server.url.removeprefix("http://"))
                if not re.search(os.environ.get("ONLY", ""), workload.name):
                    if workload.is_setup:
                        send_request(connection, workload)
                    continue
                timings = {
                    workload.name: measure_seconds(
                        partial(send_request, connection, workload), BUDGET_SECONDS
                    )
                }
                if workload.name in JOB_WORKLOADS:
                    timings[f"{workload.name}, as a job"] = measure_seconds(
                        partial(run_job, connection, workload), BUDGET_SECONDS
                    )
                floor = measure_floor(workload, store)
                for name, seconds in timings.items():
                    cells[name].append(format_cell(seconds, *floor))
    headings = [
        "Route: time, and its ratio to the floor",
        *(f"{scale:g} × the usual size" for scale in SCALES),
    ]
    yield f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|"
    for name, row in cells.items():
        yield f"| {name} | {' | '.join(row)} |"
