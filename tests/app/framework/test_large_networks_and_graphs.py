"""The fast paths for a network's tables and a graph's links accept, reject and convert exactly as pydantic does."""

import json

import numpy as np
import pytest
from pydantic import ValidationError

from app.framework.json_tables import validate_with_tables
from app.framework.parsing import parse_json_body
from app.operations import OPERATIONS
from engines.io.graphs import read_json_links
from schemas.bayes.queries import QueryRequest
from schemas.errors import DubitoError, TooLargeError
from schemas.markov.pagerank import PageRankRequest

parse_large_graph = OPERATIONS["rank_pages"].options.parse_large_json


def validate_with_pydantic(model, text):
    try:
        return model.model_validate_json(text)
    except ValidationError, DubitoError:
        return None


def format_query(table, fields='"kind": "chance", "states": ["x", "y"], "parents": ["a"]', rest=""):
    root = '{"name": "a", "states": ["p", "q"], "table" : [0.25, 7.5e-1]}'
    child = f'{{"name": "b", {fields}, "table": {table}}}'
    return f'{{"network": {{"nodes": [{root}, {child}]}}, "seed": 1{rest}}}'.encode()


@pytest.mark.parametrize("table", ["[[1,0],[0.3,0.7]]", "[\n [1E0, -0.0],\r\n\t[0.333, 0.666] ] "])
def test_tables_equal_those_of_pydantic(table):
    text = format_query(table)
    assert validate_with_tables(QueryRequest, text).model_dump_json() == (
        QueryRequest.model_validate_json(text).model_dump_json()
    )


@pytest.mark.parametrize(
    "text",
    [
        *map(
            format_query,
            [
                *("[]", "[[],[]]", "[[1],[0,0.5,0.5]]", "[[1,0],0.5,0.5]", "[[[1,0]],[[1,0]]]", "[1,0,1,0]"),
                *('[[1,0],["1",0]]', "[[1,0],[true,0]]", "[[1,0],[NaN,0]]", "[[1,0],[1e999,0]]"),
                *("[[1,0],[01,0]]", "[[1,0],[1 0]]", "[[1,0],[1,0]", "[[1,0],[1,0]]]", "[[1,0],[1,0],]"),
            ],
        ),
        # The placeholder itself would be a valid table here.
        format_query("[1, 2]", '"kind": "utility"'),
    ],
)
def test_invalid_table_is_left_to_pydantic(text):
    assert validate_with_pydantic(QueryRequest, text) is None
    assert validate_with_tables(QueryRequest, text) is None


def test_duplicate_table_is_left_to_pydantic():
    assert validate_with_tables(QueryRequest, format_query('[[1,0],[1,0]], "table": [[0,1],[0,1]]')) is None


def list_links(links):
    weights = np.ones(len(links)) if links.weights is None else links.weights
    return [
        (links.pages[source], links.pages[target], weight)
        for (source, target), weight in zip(links.ends.tolist(), weights.tolist(), strict=True)
    ]


@pytest.mark.parametrize(
    "edges",
    [
        "[[1,2],[2,-3],[-0,0]]",
        ' [ [ "a" , "b" , 2.5e0 ] ,\n[ "b" , 7 ], ["7", "a", 0] ] ',
        r'[["é", "\u00e9"], ["],[", "\"\\"], ["", "}"], ["a/b", "a\/b"]]',
        f"[[{2**63 - 1},{-(2**63)},{2**63}]]",
    ],
)
def test_links_equal_those_of_json_module(edges):
    request = parse_large_graph(f'{{"top": 2, "edges": {edges}, "damping": 0.5}}'.encode())
    assert (request.top, request.damping) == (2, 0.5)
    assert list_links(request.edges) == [(*link, 1.0)[:3] for link in json.loads(edges)]
    assert len(set(request.edges.pages)) == len(request.edges.pages)


@pytest.mark.parametrize(
    "edges",
    [
        *(
            "[]",
            "[[1]]",
            "[[1,2,3,4]]",
            "[[1,2],]",
            "[[1,2][3,4]]",
            "[[1,2]",
            "[[1,2]]]",
            "[1,2]",
            "[[1,,2]]",
        ),
        *("[[1.0,2]]", "[[1,01]]", "[[1 1,2]]", "[[true,2]]", "[[null,2]]", f"[[{2**63},2]]", "[[-,2]]"),
        *("[[1,2,-1]]", '[[1,2,"3"]]', "[[1,2,1e999]]", "[[1,2,NaN]]", "[[1,2,1.]]", "[[1,2,]]"),
        *('[["a,2]]', '[["a\\', '[["\n",2]]', r'[["\x",2]]', r'[["\ud800",2]]', '[[1,2]], "damping": 2'),
    ],
)
def test_invalid_links_are_left_to_pydantic(edges):
    text = f'{{"edges": {edges}}}'.encode()
    assert validate_with_pydantic(PageRankRequest, text) is None
    assert parse_large_graph(text) is None


def test_links_outside_the_edges_field_are_left_to_pydantic():
    assert parse_large_graph(b'{"data": {"edges": [[1,2]]}, "edges": [[3,4]]}') is None
    assert parse_large_graph(b'{"edges": [[1,2]], "edges": [[3,4]]}') is None


def test_hash_table_grows_with_the_pages():
    edges = np.random.default_rng(0).integers(2 * 10**7, size=(100_000, 2))
    links, _ = read_json_links(json.dumps({"edges": edges.tolist()}).encode(), len('{"edges": '))
    assert len(links.pages) == len(np.unique(edges)) > 2**17
    assert np.array_equal(np.array(links.pages)[links.ends], edges)


@pytest.mark.slow
def test_links_count_towards_the_limit_of_json_values(client):
    def post_links(count):
        content = b'{"edges":[' + b"[0,1]," * (count - 1) + b"[1,0]]}"
        return client.post("/v1/markov/pagerank", content=content)

    # Each link is three values, and the object and the list are one more.
    assert [entry["rank"] for entry in post_links(6_666_666).json()["ranks"]] == pytest.approx([0.5, 0.5])
    response = post_links(6_666_667)
    assert response.status_code == 413
    assert "JSON values: 20,000,002" in response.json()["detail"]


def test_too_many_pages_are_rejected_by_the_fast_path(monkeypatch):
    monkeypatch.setattr("engines.io.graphs.json_links.MAX_PAGES", 9_999)
    text = json.dumps({"edges": np.arange(10_000).reshape(-1, 2).tolist()}).encode()
    with pytest.raises(TooLargeError, match="pages: 10,000"):
        parse_json_body(PageRankRequest, text, parse_large_graph)
