"""Worker processes: the memory budget, crashes, and cleanup after SIGKILL."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import orjson
import psutil
import pytest

from tests.app.jobs.helpers import (
    LONG_QUERY,
    build_chain_network,
    build_fit_request,
    build_sampling_query,
    submit_job,
    wait_for_job,
    wait_until,
)
from tests.support.server import ServerProcess

pytestmark = pytest.mark.slow

MEMORY_BYTES = 768 * 2**20
LOST_FOR_MEMORY = 'dubito_workers_lost_total{cause="memory"}'
UNCOMPRESSED = {"Accept-Encoding": "identity"}
DRAW = "/v1/distributions/sample"


@pytest.fixture(scope="module")
def budget_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("budget")
    (directory / "tmp").mkdir()
    server = ServerProcess(directory, memory_bytes=MEMORY_BYTES, concurrent_calls=8, threads=1)
    server.environment["TMPDIR"] = str(directory / "tmp")
    with server:
        yield server


def build_bloating_body(object_count):
    """A job request of 3 bytes per object, which takes about 170 bytes per object to parse and reject."""
    return b'{"operation": "absent", "body": {"objects": [' + b"{}," * object_count + b"{}]}}"


def post_concurrently(server, path, bodies):
    """Return the responses to `bodies`, and the peak memory of `server` meanwhile."""
    with ThreadPoolExecutor(len(bodies)) as executor:
        futures = [
            executor.submit(server.client.post, path, content=body, headers=UNCOMPRESSED) for body in bodies
        ]
        peak_bytes = 0
        while not all(future.done() for future in futures):
            peak_bytes = max(peak_bytes, server.measure_memory())
            assert server.client.get("/health/live").status_code == 200
            time.sleep(0.1)
    return [future.result() for future in futures], peak_bytes


def wait_for_busy_worker(server):
    """Return the worker that is using the processor."""
    initial_seconds = {}

    def find_busy_worker():
        for worker in server.list_workers():
            with suppress(psutil.NoSuchProcess):
                seconds = worker.cpu_times().user
                if seconds > initial_seconds.setdefault(worker.pid, seconds) + 0.3:
                    return worker
        return None

    return wait_until(find_busy_worker)


def test_requests_that_fit_only_in_turn_all_succeed_within_budget(budget_server):
    body = orjson.dumps({"distribution": {"family": "normal"}, "samples": 10_000_000, "seed": 1})
    lost_count = budget_server.read_metric(LOST_FOR_MEMORY)
    responses, peak_bytes = post_concurrently(budget_server, DRAW, [body] * 4)
    assert [response.status_code for response in responses] == [200] * 4
    assert len({response.content for response in responses}) == 1
    assert peak_bytes < MEMORY_BYTES
    assert budget_server.read_metric(LOST_FOR_MEMORY) > lost_count


def test_requests_that_can_never_fit_are_too_large(budget_server):
    responses, peak_bytes = post_concurrently(budget_server, "/v1/jobs", [build_bloating_body(9_000_000)] * 2)
    assert [response.status_code for response in responses] == [413] * 2
    assert "DUBITO_MEMORY_BYTES" in responses[0].json()["detail"]
    assert peak_bytes < MEMORY_BYTES


def test_job_beyond_budget_fails_alone(budget_server):
    client = budget_server.client
    # The particles of two consecutive steps take 800 MB.
    noise = {name: {"family": "normal"} for name in "abcde"}
    model = {"kind": "state_space", "initial": noise, "transition": noise, "observation": {"y": noise["a"]}}
    body = {"model": model, "observations": [{"y": 0}] * 3, "particles": 10**7}
    job_id = submit_job(client, "POST", "/v1/particles/filter", body)
    error = wait_for_job(client, job_id)["error"]
    assert error["status"] == 413
    assert "DUBITO_MEMORY_BYTES" in error["detail"]
    assert client.post("/v1/bayes/query", json=build_sampling_query(1000)).status_code == 200


def test_predictions_in_worker_reach_metrics(budget_server):
    client = budget_server.client
    client.put("/v1/evm/counted", json=build_fit_request()).raise_for_status()
    client.post("/v1/evm/counted/predict", json={"vectors": [[0.5]] * 30_000}).raise_for_status()
    assert budget_server.read_metric('dubito_evm_predictions_total{model="counted"}') == 30_000


def test_killed_worker_fails_only_its_request(budget_server):
    client = budget_server.client
    with ThreadPoolExecutor(1) as executor:
        request = executor.submit(client.post, "/v1/bayes/query", json=LONG_QUERY)
        wait_for_busy_worker(budget_server).kill()
        assert request.result().status_code == 503
    assert "SIGKILL" in request.result().json()["detail"]
    assert client.post("/v1/bayes/query", json=build_sampling_query(1000)).status_code == 200


def test_job_is_retried_after_worker_death_and_fails_after_three(budget_server):
    job_id = submit_job(budget_server.client, "POST", "/v1/bayes/query", LONG_QUERY)
    for _ in range(3):
        wait_for_busy_worker(budget_server).kill()
    assert "SIGKILL" in wait_for_job(budget_server.client, job_id)["error"]["detail"]


def test_cancellation_kills_worker(budget_server):
    job_id = submit_job(budget_server.client, "POST", "/v1/bayes/query", LONG_QUERY)
    worker = wait_for_busy_worker(budget_server)
    budget_server.client.delete(f"/v1/jobs/{job_id}").raise_for_status()
    wait_until(lambda: not worker.is_running(), 60)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_sigkill_of_server_leaves_no_process_or_file_and_loses_no_write(budget_server):
    budget_server.client.put("/v1/networks/kept", json=build_chain_network(2)).raise_for_status()
    with ThreadPoolExecutor(1) as executor:
        url, body = f"{budget_server.url}/v1/bayes/query", orjson.dumps(LONG_QUERY).ljust(2**21)
        request = executor.submit(httpx.post, url, content=body, timeout=120, trust_env=False)
        wait_for_busy_worker(budget_server)
        processes = budget_server.list_processes()
        budget_server.kill()
        assert isinstance(request.exception(), httpx.TransportError)
    wait_until(lambda: all(map(has_exited, processes)), 60)
    assert list((budget_server.directory / "tmp").iterdir()) == []
    assert budget_server.start().client.get("/v1/networks/kept").status_code == 200


def test_fork_server_is_restarted(budget_server):
    descendants = budget_server.list_processes()[1:]
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: all(map(has_exited, descendants)))
    wait_until(lambda: budget_server.read_metric("dubito_worker_memory_bytes") == 0)
    assert budget_server.client.post("/v1/bayes/query", json=build_sampling_query(1000)).status_code == 200
