"""A large fit and a batch prediction as jobs, on two workers against one. Each worker has one thread."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from benchmarks.open_set_methods import NPZ_HEADERS, encode_archive
from benchmarks.rows.classifier.evm import time_call
from benchmarks.rows.classifier.evm_large import DIMENSIONS, make_embeddings
from benchmarks.timing import Row
from tests.app.jobs.helpers import RESPOND_ASYNC
from tests.support.server import ServerProcess

ROW_COUNT, QUERY_COUNT = 150_000, 60_000


def run_job(client, method: str, path: str, content: bytes) -> dict:
    """Send a NumPy archive as a job, and return its result."""
    response = client.request(
        method, path, content=content, headers=NPZ_HEADERS | RESPOND_ASYNC, timeout=None
    )
    location = response.raise_for_status().headers["Location"]
    client.get(f"{location}/events", timeout=None).raise_for_status()
    job = client.get(location).json()
    assert job["status"] == "succeeded", job
    return job["result"]


def generate_rows() -> Iterator[Row]:
    vectors, labels = make_embeddings(ROW_COUNT, seed=0)
    training = encode_archive(vectors=vectors, labels=labels)
    queries, runs = encode_archive(vectors=make_embeddings(QUERY_COUNT, seed=1)[0]), []
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        database_url = f"sqlite:///{directory}/shared.db"
        client = stack.enter_context(
            ServerProcess(directory, database_url=database_url, run_jobs=False)
        ).client
        for name in ("one", "two"):
            stack.enter_context(ServerProcess(directory, "worker", database_url=database_url, threads=1))
            fit_seconds, _ = time_call(partial(run_job, client, "PUT", f"/v1/evm/{name}", training))
            seconds, result = time_call(partial(run_job, client, "POST", f"/v1/evm/{name}/predict", queries))
            runs.append((fit_seconds, seconds, result["predictions"]))
    fit_times, prediction_times, (predictions, expected) = zip(*reversed(runs), strict=True)
    assert predictions == expected
    for work, times in [
        (f"A fit of {ROW_COUNT:,} × {DIMENSIONS}", fit_times),
        (f"{QUERY_COUNT:,} predictions from it", prediction_times),
    ]:
        yield Row(
            f"{work}, on two workers", "one worker", *times, min_speedup=1.7, compared="identical predictions"
        )
