"""Weighted mini-bucket elimination (Liu and Ihler, 2011): elimination that keeps within a budget.

A variable's bucket holds the factors that mention it. Where their product would be too large, the bucket is
split into R mini-buckets, and each is eliminated alone. By Hölder's inequality

    Σₓ Πᵣ ψᵣ(x) ≤ Πᵣ (Σₓ ψᵣ(x)ᴿ)^(1/R),

so the result is an upper bound on the sum of the factors' product, and is that sum if nothing was split.
The bound is tightest where the mini-buckets agree on its variable's marginal, so a function of the variable
is moved between them until they do. A backward pass gives the weight of each one's rows.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from engines.bayes.factors import to_ragged_array
from engines.bayes.network import compute_offsets
from engines.bayes.sampling.kernels.mini_bucket_passes import (
    MiniBucketArrays,
    run_backward_pass,
    run_forward_pass,
)
from engines.bayes.sampling.methods.bucket_plan import BucketPlan
from engines.bayes.sampling.posterior import LogFactor
from engines.core.execution import Execution
from schemas.common.arrays import Float64Array

# Some hundredths of a second of a pass, between checks for cancellation.
_ENTRIES_PER_CALL = 2**20


class Elimination(NamedTuple):
    log_bound: float
    conditionals: dict[int, Float64Array]
    """By the mini-bucket's `factor_id`, (states, rows): the logarithm of ψᴿ / Σₓ ψᴿ."""


def _pack_plan(factors: Sequence[LogFactor], plan: BucketPlan) -> MiniBucketArrays:
    sizes, bucket_lengths = np.array(plan.sizes, np.int64), [len(bucket) for bucket in plan.buckets]
    mini_buckets = [mini_bucket for bucket in plan.buckets for mini_bucket in bucket]
    entries = np.array([mini_bucket.entries for mini_bucket in mini_buckets], np.int64)
    message_sizes = entries // sizes.repeat(bucket_lengths)
    tables = np.concatenate([*(factor.logs for factor in factors), np.zeros(message_sizes.sum())], axis=None)
    return MiniBucketArrays(
        sizes=sizes,
        bucket_starts=compute_offsets(bucket_lengths),
        inputs=to_ragged_array([mini_bucket.inputs for mini_bucket in mini_buckets]),
        scopes=to_ragged_array(
            [*plan.scopes, *(sorted(mini_bucket.scope)[1:] for mini_bucket in mini_buckets)]
        ),
        table_starts=compute_offsets([*(factor.logs.size for factor in factors), *message_sizes.tolist()]),
        tables=tables,
        contexts=np.zeros(len(tables)),
        conditional_starts=compute_offsets(entries),
        conditionals=np.empty(entries.sum()),
        offsets=np.empty(entries.max(initial=1), np.uint32),
    )


def eliminate_mini_buckets(
    factors: Sequence[LogFactor], plan: BucketPlan, execution: Execution, passes: int = 1
) -> Elimination:
    """Eliminate every variable of `factors` by `plan`. Further `passes` usually tighten the bound."""
    arrays = _pack_plan(factors, plan)
    calls = arrays.conditional_starts[arrays.bucket_starts[:-1]] // _ENTRIES_PER_CALL
    spans = list(pairwise([*np.unique(calls, return_index=True)[1].tolist(), len(plan.sizes)]))
    for index in range(1 if plan.is_exact else passes):
        if index:
            arrays.contexts[:] = 0
            for start, stop in reversed(spans):
                execution.report_progress()
                run_backward_pass(arrays, start, stop)
        for start, stop in spans:
            execution.report_progress()
            run_forward_pass(arrays, start, stop)
    is_constant = np.diff(arrays.scopes.starts) == 0
    bounds = pairwise(arrays.conditional_starts.tolist())
    conditionals = {
        mini_bucket.factor_id: arrays.conditionals[slice(*next(bounds))].reshape(size, -1)
        for size, bucket in zip(plan.sizes, plan.buckets, strict=True)
        for mini_bucket in bucket
    }
    return Elimination(float(arrays.tables[arrays.table_starts[:-1][is_constant]].sum()), conditionals)
