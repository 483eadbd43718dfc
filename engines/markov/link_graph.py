"""The links and the teleport distribution of a PageRank request, as arrays."""

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from scipy.sparse import block_array, csr_array

from engines.io import open_table
from engines.io.graphs import add_reverse_links, read_edge_table
from engines.io.tables import factorize_strings
from engines.markov.link_kernels import group_links_by_target
from engines.markov.solvers.graph_kernels import SparseMatrix
from schemas.common.arrays import Float64Array, Int64Array
from schemas.common.base import check_limit
from schemas.errors import InvalidRequestError, quote_text, suggest_name
from schemas.markov.pagerank import (
    MAX_PAGES,
    EdgeCsvOptions,
    Link,
    NumberedLinks,
    PageRankRequest,
)


class LinkGraph(NamedTuple):
    pages: Sequence[int | str]
    inward: SparseMatrix
    """(pages, pages): entry (j, i) is the probability of following a link from i to j. Entries may repeat."""
    teleport: Float64Array
    """(pages,): the teleport distribution."""

    def compute_teleport_probabilities(self, damping: float) -> Float64Array:
        """Return the probability of teleporting from each page: 1 − `damping`, or 1 from a dangling page."""
        probabilities = np.ones(len(self.pages))
        probabilities[self.inward.indices] = 1 - damping
        return probabilities

    def build_surfer_chain(self, damping: float) -> SparseMatrix:
        """Return the surfer's transition matrix, kept sparse by one last state through which teleports pass."""
        blocks: list[list[SparseMatrix]] = [
            [damping * self.inward.T, csr_array(self.compute_teleport_probabilities(damping)[:, None])],
            [csr_array(self.teleport[None]), None],
        ]
        transition: SparseMatrix = block_array(blocks, format="csr")
        transition.sum_duplicates()
        transition.eliminate_zeros()
        return transition


def build_link_graph(request: PageRankRequest) -> LinkGraph:
    """Convert the `edges` or the `data` of `request` to a matrix."""
    if request.data is not None:
        links = read_edge_table(open_table(request.data), EdgeCsvOptions(directed=request.directed))
    else:
        links = _convert_links(request.edges)
    pages, ends = links.pages, links.ends
    if request.pages or len(set(map(type, pages))) > 1:
        pages, recoding = _merge_equivalent_names([*pages, *request.pages])
        ends = recoding[ends]
    check_limit(MAX_PAGES, len(pages), "pages")
    links = NumberedLinks(pages, ends, links.weights)
    if request.directed is False and request.data is None:
        links = add_reverse_links(links)
    weights = np.empty(0) if links.weights is None else links.weights
    starts, sources, fractions = group_links_by_target(
        np.ascontiguousarray(links.ends, np.int64), np.ascontiguousarray(weights), len(pages)
    )
    inward = csr_array((fractions, sources, starts), shape=(len(pages), len(pages)))
    return LinkGraph(pages, inward, _build_teleport_distribution(pages, request.personalization))


def _convert_links(edges: list[Link] | NumberedLinks) -> NumberedLinks:
    if isinstance(edges, NumberedLinks):
        return edges
    names, weights = list(chain.from_iterable(edges)), None
    if len(names) > 2 * len(edges):
        names = list(chain.from_iterable(map(itemgetter(0, 1), edges)))
        weights = np.array([edge[2] if len(edge) > 2 else 1.0 for edge in edges])
    ends, pages = factorize_strings(names)
    return NumberedLinks(pages, ends.reshape(-1, 2), weights)


def _merge_equivalent_names(pages: list[int | str]) -> tuple[list[int | str], Int64Array]:
    """7 and "7" are one page, as they must be among the keys of `personalization`."""
    codes, _ = factorize_strings(list(map(str, pages)))
    return [pages[first_index] for first_index in np.unique(codes, return_index=True)[1].tolist()], codes


def _build_teleport_distribution(
    pages: Sequence[int | str], personalization: dict[str, float] | None
) -> Float64Array:
    weights = np.ones(len(pages))
    if personalization is not None:
        names = list(map(str, pages))
        if (unknown := min(personalization.keys() - names, default=None)) is not None:
            raise InvalidRequestError(
                f"`personalization` names {quote_text(unknown)}, which is in no edge and not in `pages`."
                + suggest_name(unknown, names)
            )
        weights = np.array([personalization.get(name, 0.0) for name in names])
        weights /= weights.max()
    return weights / float(weights.sum())
