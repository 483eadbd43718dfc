"""Structure search: iterated local search over orderings (Teyssier and Koller, 2005; Lee and van Beek, 2017)."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from engines.bayes.learning.structure.constraints import Constraints
from engines.bayes.learning.structure.order_kernels import (
    EXTENSION,
    FAMILY,
    FAMILY_COUNT,
    IS_FULL,
    MAX_EXTENSIONS,
    MIN_GAIN,
    NO_VARIABLE,
    WORK,
    FamilyCache,
    Ordering,
    add_pair_extension,
    find_family,
    relocate_variables,
    select_families,
)
from engines.bayes.learning.structure.score_kernels import (
    ScoringData,
    find_interacting_parent,
    score_extensions,
)
from engines.bayes.learning.structure.scoring import allocate_lazy_zeros
from engines.core.execution import Execution
from schemas.bayes.network import sort_topologically
from schemas.common.arrays import Int64Array
from schemas.common.base import check_limit

# Of 2, 4 and 8, this needed the fewest restarts to reach the optimum on hailfinder.
_SWAPS_PER_RESTART = 4
_MIN_COUNTED_VARIABLES = 20
# Pairs of parents are screened on this many distinct rows, with half the penalty.
_SCREENING_ROWS = 4096
_MAX_FAMILIES = 2**19
_FAMILIES_PER_VARIABLE = 4096
# Work is in approximate nanoseconds, and is counted, not timed, so that results do not depend on the machine.
_CALL_WORK = 2e7
_MAX_PAIR_WORK = 2e9
_MAX_DESCENT_WORK = 3e11


class SearchBudget(NamedTuple):
    """When restarts stop: after so many without improvement, or after so much work in total."""

    restarts_per_variable: float
    work: float


class SearchResult(NamedTuple):
    parents: list[list[int]]
    ordering: Int64Array
    is_local_optimum: bool
    """False if a limit on work or memory ended the first descent."""


def _estimate_pass_work(data: ScoringData) -> int:
    return int(len(data.weights) * (2 + 2 * data.bits.shape[1]))


class OrderSearch:
    """The state of one search over `data` under `constraints`."""

    def __init__(
        self, data: ScoringData, constraints: Constraints, random: np.random.Generator, execution: Execution
    ) -> None:
        self._data, self._random, self._execution = data, random, execution
        count = len(data.cardinalities)
        capacity = min(_MAX_FAMILIES, _FAMILIES_PER_VARIABLE * count)
        self._cache = FamilyCache(
            families=allocate_lazy_zeros(capacity, FAMILY),
            extensions=allocate_lazy_zeros(capacity * min(count, 16) + 4 * MAX_EXTENSIONS, EXTENSION),
            counters=np.zeros(4, np.int64),
            hash_table=np.zeros(2 * capacity, np.int32),
            keys=random.integers(2**64, size=(2, count), dtype=np.uint64),
            is_candidate=np.zeros((count, count), np.bool_),
            is_allowed=constraints.is_allowed,
            is_required=constraints.is_required,
            max_parents=constraints.max_parents,
            scores=np.empty(count + 1),
        )
        self._cache.counters[FAMILY_COUNT] = 1
        self._ordering = Ordering(*np.zeros((4, count), np.int64), constraints.must_precede)  # type: ignore[call-arg]
        self._predecessors = [np.flatnonzero(column).tolist() for column in constraints.must_precede.T]
        self._screening_data = data._replace(
            columns=np.ascontiguousarray(data.columns[:, :_SCREENING_ROWS]),
            weights=data.weights[:_SCREENING_ROWS],
            bits=data.bits[:_SCREENING_ROWS],
            cells=data.cells[:_SCREENING_ROWS],
            penalty=data.penalty / 2,
        )

    def _create_roots(self, with_pairs: bool) -> None:
        """Score each variable with its required parents."""
        data, cache = self._data, self._cache
        for child, is_required in enumerate(cache.is_required):
            self._execution.report_progress()
            parents = np.flatnonzero(is_required).tolist()
            cell_count = math.prod(data.cardinalities[[child, *parents]].tolist())
            check_limit(data.max_cells, cell_count, "table entries for one node's required_arcs")
            root = find_family(data, cache, child, 0, NO_VARIABLE, NO_VARIABLE)
            for parent in parents:
                root = find_family(data, cache, child, root, parent, NO_VARIABLE)
            self._ordering.roots[child] = root
            if with_pairs and len(parents) + 2 <= cache.max_parents:
                for score, first, second in self._find_interacting_pairs(child, parents):
                    add_pair_extension(cache, child, root, score, first, second)

    def _find_interacting_pairs(self, child: int, parents: list[int]) -> Iterator[tuple[float, int, int]]:
        """Yield the pairs of parents that improve the score of `child` though neither does alone, as in an XOR."""
        cache, scores = self._cache, self._cache.scores
        threshold = scores[-1] + MIN_GAIN
        is_unused = cache.is_allowed[child] & (scores[:-1] > -np.inf) & (scores[:-1] <= threshold)
        score_extensions(self._screening_data, child, np.array(parents, np.int16), scores)
        screening_threshold, extended = scores[-1], np.array([*parents, 0], np.int16)
        while find_interacting_parent(
            self._screening_data, child, extended, is_unused, screening_threshold, scores
        ):
            self._execution.report_progress()
            score_extensions(self._data, child, extended, scores)
            for second in np.flatnonzero(is_unused & (scores[:-1] > threshold)).tolist():
                yield scores[second], int(extended[-1]), second

    def _split_variables(self, variables: Int64Array) -> Iterator[Int64Array]:
        """Yield slices of `variables` that are short enough for a cancellation to be noticed."""
        size = max(1, int(_CALL_WORK / (10 * _estimate_pass_work(self._data))))
        for start in range(0, len(variables), size):
            self._execution.report_progress()
            yield variables[start : start + size]

    def _is_exhausted(self, max_work: float) -> bool:
        return bool(self._cache.counters[WORK] > max_work or self._cache.counters[IS_FULL])

    def _get_score(self) -> float:
        return float(self._cache.families["score"][self._ordering.selected].sum())

    def _get_parents(self) -> list[list[int]]:
        families = self._cache.families[self._ordering.selected]
        counts = families["parent_count"].tolist()
        return [
            sorted(parent_set[:count])
            for parent_set, count in zip(families["parents"].tolist(), counts, strict=True)
        ]

    def _run_local_search(
        self, variables: Int64Array, max_work: float, known_optimum: float = np.inf
    ) -> float:
        """Relocate variables, from the ordering `variables`, until none moves or the score is `known_optimum`."""
        data, cache, ordering = self._data, self._cache, self._ordering
        ordering.variables[:], ordering.positions[variables] = variables, np.arange(len(variables))
        for children in self._split_variables(variables):
            select_families(data, cache, ordering, children)
        while sum(
            relocate_variables(data, cache, ordering, variable_group)
            for variable_group in self._split_variables(self._random.permutation(len(variables)))
            if not self._is_exhausted(max_work)
        ):
            if abs(self._get_score() - known_optimum) < MIN_GAIN:
                break
        return self._get_score()

    def _perturb_ordering(self, parents: list[list[int]]) -> Int64Array:
        """Return a random topological order of the graph `parents`, after swaps that respect the constraints."""
        shuffled, must_precede = self._random.permutation(len(parents)).tolist(), self._ordering.must_precede
        predecessors = {
            child: sorted(parents[child], key=shuffled.__getitem__) + self._predecessors[child]
            for child in shuffled
        }
        variables, swap_count = np.array(sort_topologically(predecessors)), 0
        for pair in self._random.integers(len(variables), size=(16 * _SWAPS_PER_RESTART, 2)).tolist():
            low, high = sorted(pair)
            span = variables[low : high + 1]
            if not (must_precede[span[0], span].any() or must_precede[span, span[-1]].any()):
                span[0], span[-1] = span[-1], span[0]
                if (swap_count := swap_count + 1) == _SWAPS_PER_RESTART:
                    break
        return variables

    def search_graph(self, initial_ordering: Int64Array, budget: SearchBudget) -> SearchResult:
        """Descend from `initial_ordering`, then from perturbations of the best graph while `budget` allows."""
        count = len(initial_ordering)
        self._create_roots(with_pairs=count**2 * _estimate_pass_work(self._screening_data) <= _MAX_PAIR_WORK)
        best_score, stalled_count = self._run_local_search(initial_ordering, _MAX_DESCENT_WORK), 0
        best = SearchResult(
            self._get_parents(), self._ordering.variables.copy(), not self._is_exhausted(_MAX_DESCENT_WORK)
        )
        max_stalled_count = budget.restarts_per_variable * max(count, _MIN_COUNTED_VARIABLES)
        while stalled_count < max_stalled_count and not self._is_exhausted(budget.work):
            score = self._run_local_search(self._perturb_ordering(best.parents), budget.work, best_score)
            stalled_count = 0 if score > best_score + MIN_GAIN else stalled_count + 1
            if score > best_score - MIN_GAIN:
                best_score = max(best_score, score)
                best = best._replace(parents=self._get_parents(), ordering=self._ordering.variables.copy())
        return best
