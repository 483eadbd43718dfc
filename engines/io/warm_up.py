"""Compile the kernels of the file readers."""

from engines.io.graphs import read_graph_file, read_json_links
from schemas.markov.pagerank import EdgeCsvOptions


def warm_up() -> None:
    read_graph_file(b"source,target\n0,1\n", EdgeCsvOptions())
    read_json_links(b'{"edges":[[0,1]]}', len('{"edges":'))
