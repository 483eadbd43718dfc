"""A sampler is a program: a list of steps, each an opcode and a table, packed into arrays for the kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engines.bayes.network import compute_offsets
from engines.bayes.sampling.kernels.alias_method import UInt32Array, build_alias_tables
from engines.bayes.sampling.kernels.forward_sampling import (
    ACCEPT,
    DRAW,
    DRAW_PRODUCT,
    MAX_THRESHOLD,
    MULTIPLY,
    Block,
    Program,
)
from engines.bayes.simd import LANES
from schemas.common.arrays import Float64Array, Int64Array


class Step(NamedTuple):
    """An opcode of `kernels.forward_sampling`, with its table of shape (rows, width)."""

    opcode: int
    node: int
    parents: Sequence[int]
    table: Float64Array | UInt32Array


def build_accept_step(node: int, probabilities: Float64Array) -> Step:
    """Build a step that accepts a case with the entry of `probabilities`, (states,), for its state of
    `node`.
    """
    return Step(ACCEPT, node, [node], np.rint(probabilities[:, None] * MAX_THRESHOLD).astype(np.uint32))


def build_draw_step(node: int, parents: Sequence[int], table: Float64Array) -> Step:
    """Build a step that draws `node` in proportion to the row of `table`, (rows, states), that `parents`
    select.

    A zero is never drawn, unless its whole row is zero.
    """
    # Always a writable C-order copy, so that the kernel is compiled for one array type.
    rows = np.array(table, np.float64, order="C").reshape(-1, table.shape[-1])
    return Step(DRAW, node, parents, build_alias_tables(rows))


def pack_program(steps: Sequence[Step], cardinalities: Int64Array) -> Program:
    """Pack `steps` into arrays. `cardinalities`, (slots,), has the number of states of each slot."""
    tables = [step.table for step in steps]
    sizes = np.array([table.size for table in tables], np.int64)
    is_integer = np.array([table.dtype == np.uint32 for table in tables], np.bool_)
    integers = [
        table for table, is_threshold_table in zip(tables, is_integer, strict=True) if is_threshold_table
    ]
    logs = [
        table for table, is_threshold_table in zip(tables, is_integer, strict=True) if not is_threshold_table
    ]
    return Program(
        opcodes=np.array([step.opcode for step in steps], np.int64),
        nodes=np.array([step.node for step in steps], np.int64),
        widths=np.array([table.shape[1] for table in tables], np.int64),
        parent_starts=compute_offsets([len(step.parents) for step in steps]),
        parents=np.array([parent for step in steps for parent in step.parents], np.int64),
        threshold_starts=compute_offsets(sizes * is_integer),
        thresholds=np.concatenate([np.empty(0, np.uint32), *integers], axis=None),
        log_starts=compute_offsets(sizes * ~is_integer),
        logs=np.concatenate([*logs, np.zeros(LANES)], axis=None),
        cardinalities=cardinalities,
    )


def get_max_product_width(program: Program) -> int:
    return int(program.widths[program.opcodes == DRAW_PRODUCT].max(initial=0))


def estimate_program_work(program: Program) -> int:
    """Estimate the nanoseconds that `program` takes for one case."""
    products = program.widths[program.opcodes >= MULTIPLY].sum()
    return len(program.cardinalities) + len(program.parents) // 4 + int(products) + 4


def build_product_steps(node: int, tables: Sequence[tuple[Sequence[int], Float64Array]]) -> list[Step]:
    """Build the steps that draw `node` from a product of `tables`: pairs of parents and logarithms, (rows,
    states).
    """
    steps = [Step(MULTIPLY, node, parents, logs) for parents, logs in tables]
    return [*steps[:-1], steps[-1]._replace(opcode=DRAW_PRODUCT)]


def allocate_block(program: Program, initial_states: Int64Array, case_count: int) -> Block:
    """Allocate a block for an even `case_count`, with every case in `initial_states`, (slots,)."""
    words, states = (
        np.empty(case_count // 2, np.uint64),
        np.empty((len(initial_states), case_count), np.uint16),
    )
    states[:] = initial_states.astype(np.uint16)[:, None]
    width = get_max_product_width(program)
    return Block(
        states=states,
        log_weights=np.empty(case_count),
        rows=np.empty(case_count, np.uint32),
        words=words,
        bits=words.view(np.uint32),
        entries=np.empty(case_count, np.uint32),
        product=np.empty((width + LANES, case_count)),
        row_sums=np.zeros((-(-width // LANES), case_count * LANES)),
        scales=np.ones(case_count),
    )
