"""The partition of buckets into mini-buckets. It uses only scopes, so its cost is known before any table is
built.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engines.bayes.exact.elimination_order import EliminationOrder
from engines.bayes.sampling.posterior import LogFactor
from engines.core.execution import Execution
from schemas.common.arrays import Int64Array

# Covers the input tables and messages of equal size, so that no budget splits a chain or a tree.
_MIN_BUDGET_PER_ENTRY = 2


class Budget(NamedTuple):
    """The maximum total number of entries in the buckets' tables."""

    exact: int
    """If no bucket is split."""
    split: int
    """Otherwise."""


@dataclass
class MiniBucket:
    """Variables are numbered by position in the order, so the eliminated one is the minimum of `scope`."""

    scope: set[int]
    entries: int
    inputs: list[int]
    """Factor ids: the input factors are numbered first, then each mini-bucket's message."""
    factor_id: int = -1
    """The id of its message."""


class BucketPlan(NamedTuple):
    order: list[int]
    """The nodes, as they are eliminated."""
    sizes: list[int]
    """Their numbers of states."""
    scopes: list[list[int]]
    """Each factor's scope, as positions in `order`."""
    buckets: list[list[MiniBucket]]

    @property
    def is_exact(self) -> bool:
        return all(len(mini_buckets) == 1 for mini_buckets in self.buckets)


def _partition_bucket(bucket: list[MiniBucket], sizes: list[int], limit: float) -> list[MiniBucket]:
    """Add each input, largest first, to the mini-bucket that grows least within `limit`, or to a new one."""
    mini_buckets: list[MiniBucket] = []
    for item in sorted(bucket, key=lambda item: -item.entries):
        growths = [
            math.prod([sizes[member] for member in item.scope - mini_bucket.scope])
            for mini_bucket in mini_buckets
        ]
        candidates = [
            i for i, growth in enumerate(growths) if growth == 1 or growth * mini_buckets[i].entries <= limit
        ]
        if candidates:
            best = min(candidates, key=growths.__getitem__)
            mini_buckets[best].scope |= item.scope
            mini_buckets[best].entries *= growths[best]
            mini_buckets[best].inputs += item.inputs
        else:
            mini_buckets.append(item)
    return mini_buckets


def _build_buckets(
    scopes: list[list[int]], sizes: list[int], limit: float, execution: Execution
) -> list[list[MiniBucket]]:
    buckets: list[list[MiniBucket]] = [[] for _ in sizes]
    for factor_id, scope in enumerate(scopes):
        if scope:
            buckets[min(scope)].append(
                MiniBucket(set(scope), math.prod([sizes[member] for member in scope]), [factor_id])
            )
    factor_id = len(scopes)
    for variable, size in enumerate(sizes):
        execution.report_progress()
        buckets[variable] = _partition_bucket(buckets[variable], sizes, limit)
        for mini_bucket in buckets[variable]:
            mini_bucket.factor_id, factor_id = factor_id, factor_id + 1
            if message_scope := mini_bucket.scope - {variable}:
                buckets[min(message_scope)].append(
                    MiniBucket(message_scope, mini_bucket.entries // size, [mini_bucket.factor_id])
                )
    return buckets


def _compute_min_budget(factors: Sequence[LogFactor]) -> int:
    return _MIN_BUDGET_PER_ENTRY * sum([factor.logs.size for factor in factors])


def fits_budget(factors: Sequence[LogFactor], order: EliminationOrder, budget: Budget) -> bool:
    """Return whether eliminating `factors` in `order` fits `budget` without splitting a bucket."""
    return order.size <= _compute_min_budget(factors) + budget.exact


def plan_buckets(
    factors: Sequence[LogFactor],
    cardinalities: Int64Array,
    budget: Budget,
    execution: Execution,
    elimination_order: EliminationOrder,
) -> BucketPlan:
    """Plan the elimination of `factors` in `elimination_order`, shrinking mini-buckets to fit `budget`."""
    order, is_exact = elimination_order.variables.tolist(), fits_budget(factors, elimination_order, budget)
    allowed = _compute_min_budget(factors) + (budget.exact if is_exact else budget.split)
    positions = {variable: position for position, variable in enumerate(order)}
    sizes = cardinalities[order].tolist()
    scopes = [[positions[node] for node in factor.scope] for factor in factors]
    limit = float(allowed)
    while True:
        buckets = _build_buckets(scopes, sizes, limit, execution)
        entries = [mini_bucket.entries for mini_buckets in buckets for mini_bucket in mini_buckets]
        if sum(entries) <= allowed or limit < 2:
            return BucketPlan(order, sizes, scopes, buckets)
        limit = min(limit, max(entries)) * min(0.5, allowed / sum(entries))
