"""Graph files: edge tables, edge lists and Matrix Market."""

from engines.io.graphs.edge_list import read_graph_file
from engines.io.graphs.edge_table import add_reverse_links, read_edge_table
from engines.io.graphs.json_links import read_json_links

__all__ = ["add_reverse_links", "read_edge_table", "read_graph_file", "read_json_links"]
