"""Each file format, in and out.

A network's floor is the same network as JSON over HTTP, and its peer is pyAgrum. A CSV file's floor is Python's
`csv`, which only splits it into cells, and its peer is pandas, told the separator and the date format.
"""

import csv
import gc
import io
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyagrum

from benchmarks.networks import read_published_network
from benchmarks.timing import Row, measure_seconds
from engines.extremes import load_series
from engines.io.csv.reader import read_csv
from engines.io.graphs import read_graph_file
from engines.io.networks.formats import FORMATS, read_network, write_network
from schemas.common.csv import CsvOptions
from schemas.common.tables import TableFile
from schemas.extremes.fit import ExtremesRequest
from schemas.markov.pagerank import EdgeCsvOptions
from tests.support.server import ServerProcess

PYAGRUM_EXTENSIONS = {"xmlbif": "bifxml", "xdsl": "xdsl", "bif": "bif", "net": "net", "uai": "uai"}

measure_briefly = partial(measure_seconds, budget=0.2)


def format_cell(dubito_seconds, peer_seconds):
    return f"{dubito_seconds * 1000:,.1f} ms, {dubito_seconds / peer_seconds:.2f}"


def measure_peer_cells(directory, network, format, body):
    if format not in PYAGRUM_EXTENSIONS:
        return ["–", "–"]
    path = str(directory / f"network.{PYAGRUM_EXTENSIONS[format]}")
    Path(path).write_bytes(body)
    peer_network = pyagrum.loadBN(path)
    entry_count = sum(node.table.size for node in read_network(body, format).nodes)
    assert entry_count == sum(peer_network.cpt(node).domainSize() for node in peer_network.nodes())
    pairs = [
        (partial(read_network, body, format), partial(pyagrum.loadBN, path)),
        (partial(write_network, network, format), partial(pyagrum.saveBN, peer_network, path, True)),
    ]
    return [format_cell(*map(measure_briefly, pair)) for pair in pairs]


def measure_http_cells(client, network, format, body):
    def put_network(format, content):
        client.put("/v1/networks/timed", params={"format": format}, content=content).raise_for_status()

    def get_network(format):
        client.get("/v1/networks/timed", params={"format": format}).raise_for_status()

    pairs = [
        (partial(put_network, format, body), partial(put_network, "json", network.model_dump_json())),
        (partial(get_network, format), partial(get_network, "json")),
    ]
    return [format_cell(*map(measure_briefly, pair)) for pair in pairs]


def measure_csv_rows(work, frame, read_last_column, date_format=None, **dialect):
    """Time `read_last_column(body)`, which returns the numbers of the last column of `frame` from its CSV."""
    body = frame.to_csv(index=False, date_format=date_format, **dialect).encode()
    np.testing.assert_array_equal(read_last_column(body), frame.iloc[:, -1])
    dates = {"parse_dates": [0], "date_format": date_format} if date_format else {}
    our_seconds = measure_briefly(lambda: read_last_column(body))
    floor = measure_briefly(
        lambda: all(csv.reader(io.StringIO(body.decode()), delimiter=dialect.get("sep", ",")))
    )
    yield Row(work, "`csv.reader`", our_seconds, floor)
    yield Row(
        work,
        "pandas",
        our_seconds,
        measure_briefly(lambda: pd.read_csv(io.BytesIO(body), **dates, **dialect)),
        compared="values equal",
    )


def read_flows(body):
    request = ExtremesRequest(data=TableFile(body, CsvOptions()), column="flow", date_column="date")
    return load_series(request).values[:, 0]


def read_link_targets(body):
    links = read_graph_file(body, EdgeCsvOptions())["edges"]
    return np.array(links.pages, float)[links.ends[:, 1]]


def generate_rows():
    gc.freeze()  # Else a collection that walks all of the peers' modules is charged to one short call.
    yield (
        "| Network: time, and its ratio to | pyAgrum's reading | pyAgrum's writing | a PUT of JSON | a GET of JSON |"
        "\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as directory, ServerProcess(directory, threads=1) as server:
        for name in ("alarm", "link"):
            network = read_published_network(name)
            for format in FORMATS:
                body = write_network(network, format)
                cells = measure_peer_cells(Path(directory), network, format, body)
                cells += measure_http_cells(server.client, network, format, body)
                yield f"| {name}, {format} | {' | '.join(cells)} |"
    yield ""

    generator = np.random.default_rng(0)
    for count in (20_000, 500_000):
        flows = np.where(generator.random(count) < 0.02, np.nan, generator.gumbel(90, 30, count).round(1))
        frame = pd.DataFrame({"date": pd.date_range("1960-01-01", periods=count, freq="h"), "flow": flows})
        yield from measure_csv_rows(
            f"{count:,} dated values with missing values", frame, read_flows, "%Y-%m-%d %H:%M:%S"
        )
        yield from measure_csv_rows(
            "The same, from a German spreadsheet", frame, read_flows, "%d.%m.%Y %H:%M", sep=";", decimal=","
        )
    links = pd.DataFrame(generator.integers(100_000, size=(1_000_000, 2)), columns=["source", "target"])
    yield from measure_csv_rows("1,000,000 links", links, read_link_targets)
    vectors = pd.DataFrame(generator.normal(size=(5000, 384)).round(6)).add_prefix("x")
    yield from measure_csv_rows(
        "5,000 × 384 numbers", vectors, lambda body: read_csv(body).read_numbers(range(384))[:, -1]
    )
