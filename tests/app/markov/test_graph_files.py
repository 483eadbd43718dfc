"""Graph files as their publishers write them. Expected ranks come from a dense solve of the definition."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.data import DATA, needs_data

PATH = "/v1/markov/pagerank"
LINKS = [(2, 1), (3, 1), (3, 2), (4, 3)]
REVERSED = [(target, source) for source, target in LINKS]
LINES = "2 1\n3 1\n3 2\n4 3\n"
TABS = LINES.replace(" ", "\t")
WEIGHTED = [(2, 1, 1), (3, 1, 2.5), (3, 2, 1), (4, 3, 1)]
MATRIX = "%%MatrixMarket matrix coordinate "


def solve_ranks(links, pages=()):
    pages = sorted({*pages, *(page for link in links for page in link[:2])})
    matrix = np.zeros((len(pages), len(pages)))
    for source, target, *weight in links:
        matrix[pages.index(source), pages.index(target)] += weight[0] if weight else 1
    matrix[matrix.sum(axis=1) == 0] = 1
    system = np.eye(len(pages)) - 0.85 * (matrix / matrix.sum(axis=1, keepdims=True)).T
    ranks = np.linalg.solve(system, np.full(len(pages), 0.15 / len(pages)))
    return pytest.approx(dict(zip(map(str, pages), ranks, strict=True)), abs=1e-9)


def post_file(client, content, media_type="text/csv", **options):
    return client.post(PATH, content=content, params=options, headers={"Content-Type": media_type})


def read_ranks(response):
    assert response.is_success, response.text
    return {str(entry["page"]): entry["rank"] for entry in response.json()["ranks"]}


@pytest.mark.parametrize(
    ("text", "links"),
    [
        (
            "# Undirected graph: club.txt\n# Nodes: 4 Edges: 4\n# FromNodeId\tToNodeId\n" + TABS,
            LINKS + REVERSED,
        ),
        ("# Directed graph (each unordered pair of nodes is saved once)\n" + LINES, LINKS),
        ("#undirected\n" + LINES, LINKS + REVERSED),
        ("% sym unweighted\n" + LINES, LINKS + REVERSED),
        ("# sym unweighted\n" + TABS, LINKS + REVERSED),
        ("% asym unweighted\n% 4 4 4\n" + LINES, LINKS),
        ("% asym positive\n2 1 1 900\n3 1 2.5 901\n3 2 1 902\n4 3 1 903\n", WEIGHTED),
        ("# target source\n" + LINES, REVERSED),
        ("# To,From\n" + LINES.replace(" ", ","), REVERSED),
        ("007,7\n7,1\n1,007\n1,7\n", [("007", "7"), ("7", "1"), ("1", "007"), ("1", "7")]),
        (LINES.replace("\n", " {}\n"), LINKS),
        (
            "2 1 {}\n3 1 {'color': 'red', 'weight': 2.5}\n3 2 {'weight': np.int64(1)}\n4 3 {'a': 7}\n",
            WEIGHTED,
        ),
        ("2 1\n# added later\n3 1\n#4 1\n% note\n3 2\n4 3\n# end\n", LINKS),
        ("a,b\n# added\nb,c\nc,a\n", [("a", "b"), ("b", "c"), ("c", "a")]),
        ("source,target\n#python,#rust\n#rust,go\n", [("#python", "#rust"), ("#rust", "go")]),
        ("2 1\n3\t1\n3\t2\n4\t3\n", LINKS),
        (
            "Source,Target,Type\n2,1,Undirected\n3,1,Directed\n3,3,undirected\n",
            [(2, 1), (1, 2), (3, 1), (3, 3)],
        ),
        (MATRIX + "pattern symmetric\n% note\n4 4 4\n" + LINES, LINKS + REVERSED),
        (MATRIX + "real general\n4 4 4\n2 1 1\n3 1 2.5\n3 2 1\n4 3 1", WEIGHTED),
        ("%%MatrixMarket matrix array integer general\n2 2\n0\n1\n3\n1\n", [(2, 1), (1, 2, 3), (2, 2)]),
    ],
)
def test_graph_file_gives_ranks_of_its_links(client, text, links):
    assert read_ranks(post_file(client, text)) == solve_ranks(links)


def test_matrix_market_keeps_isolated_pages(client):
    assert read_ranks(post_file(client, MATRIX + "pattern general\n6 6 4\n" + LINES)) == solve_ranks(
        LINKS, [5, 6]
    )


def test_directed_option_overrides_default_and_file(client):
    undirected = solve_ranks(LINKS + REVERSED)
    assert read_ranks(post_file(client, LINES, directed=False)) == undirected
    assert read_ranks(post_file(client, "% sym\n" + LINES, directed=True)) == solve_ranks(LINKS)
    assert read_ranks(client.post(PATH, json={"edges": LINKS, "directed": False})) == undirected
    data = {"columns": ["source", "target"], "rows": LINKS}
    assert read_ranks(client.post(PATH, json={"data": data, "directed": False})) == undirected


def test_parquet_gives_ranks_of_its_links(client):
    file = io.BytesIO()
    pq.write_table(
        pa.table(dict(zip(["from", "to", "weight"], zip(*WEIGHTED, strict=True), strict=True))), file
    )
    assert read_ranks(post_file(client, file.getvalue(), "application/vnd.apache.parquet")) == solve_ranks(
        WEIGHTED
    )


@pytest.mark.parametrize(
    ("text", "status", "cause"),
    [
        ("target,weight\nshop,3.5\nblog,2\nhome,1\n", 422, "no source column"),
        ("source,count\nshop,3\nblog,2\n", 422, "target column"),
        ("1 2\n2,3\n3,1\n3,4\n4,1\n", 422, "Line 1"),
        ("a b\nb\tc\nc\ta\nc\td\n", 422, "Line 1"),
        ("a\tb\t1\nb\tc\t1\nc\ta\t1\nc b 2\n", 422, "Line 4"),
        ("source,target,weight\na,b,1\nb,c,1\nc,a,1\nc b 2\n", 422, "Line 5"),
        ("% bip unweighted\n1 1\n1 2\n", 422, "bipartite"),
        ("# Directed, from an undirected graph\n" + LINES, 422, "?directed="),
        ("# only\n# comments\n", 422, "no links"),
        (MATRIX + "real general\n2 3 1\n1 1 1\n", 422, "square"),
        (MATRIX + "real general\n2 2 1\n1 2 -1\n", 422, "Entry (1, 2)"),
        (MATRIX + "real general\n2 2 3\n1 2 1\n", 422, "Matrix Market"),
        (MATRIX + "real general\n2 2 1\n1 9 1\n", 422, "Line 3"),
        (MATRIX + "real general\n2 2 999999999999\n1 2 1\n", 413, "links"),
    ],
)
def test_ambiguous_or_invalid_graph_file_is_rejected(client, text, status, cause):
    response = post_file(client, text)
    assert (response.status_code, cause in response.json().get("detail", "")) == (status, True), response.text


@needs_data
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *(
            (name, [0.245928, 0.245928, 0.366736, 0.141408])
            for name in ["undirected-comment.txt", "konect-sym.txt", "symmetric.mtx"]
        ),
        *(
            (name, [0.416149, 0.224945, 0.232974, 0.125932])
            for name in ["konect-size-comment.txt", "networkx-edgelist.txt"]
        ),
        ("general.mtx", [0.301010, 0.293359, 0.286855, 0.118776]),
        ("comment-between-links.txt", [1 / 3] * 3),
        ("first-link-space-separated.txt", [0.286898, 0.281363, 0.276659, 0.155080]),
    ],
)
def test_reference_file_gives_reference_ranks(client, name, expected):
    ranks = read_ranks(post_file(client, (DATA / "faults" / name).read_bytes()))
    assert [ranks[page] for page in sorted(ranks)] == pytest.approx(expected, abs=1e-6)


@needs_data
@pytest.mark.parametrize(
    ("name", "skipped_count", "separator", "columns", "is_directed"),
    [
        ("out.dolphins", 0, None, (0, 1), False),
        ("karate.mtx", 1, None, (0, 1), False),
        ("ldbc-directed-example.mtx", 1, None, (0, 1, 2), True),
        ("asoiaf-book1-edges.csv", 1, ",", (0, 1, 3), False),
    ],
)
def test_published_graph_gives_ranks_of_its_links(
    client, name, skipped_count, separator, columns, is_directed
):
    path = DATA / "published" / name
    rows = [line.split(separator) for line in path.read_text().splitlines() if line[0] not in "#%"][
        skipped_count:
    ]
    links = [(row[0], row[1], *(float(row[column]) for column in columns[2:])) for row in rows]
    links += [] if is_directed else [(target, source, *weight) for source, target, *weight in links]
    assert read_ranks(post_file(client, path.read_bytes())) == solve_ranks(links)
