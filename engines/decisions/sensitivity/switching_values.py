"""The point on a segment of parameter values at which the best action changes.

A policy's expected utility, times the probability of the evidence, is linear along the segment. An action's value
is the maximum over the later policies, so it is convex and piecewise linear. Newton's method from the far end
(Dinkelbach, 1967) finds where another action's value first rises above the line of the current best policy.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from schemas.common.arrays import Float64Array, Int64Array

Position = tuple[float, float]
"""The weights of the segment's start and end. Both are stored, so that a point near either end keeps its digits."""

START, END = (1.0, 0.0), (0.0, 1.0)

FindLines = Callable[[Position], Float64Array]
"""Returns, for each configuration and first action, the value at the start and at the end of the policy that is best
at the position. The shape is (configurations, actions, 2)."""

_RELATIVE_TOLERANCE = 1e-12
# The step in the odds of a position that tells a kink in the best action's value from a switch.
_RELATIVE_STEP, _ABSOLUTE_STEP = 1e-6, 1e-9
# Stopping early gives an interval that is too short, never too long.
_MAX_KINKS = 300


class Switch(NamedTuple):
    """Where, in `configuration`, `action` overtakes the best action."""

    position: Position
    configuration: int
    action: int


def _compute_advantages(lines: Float64Array, reference: Float64Array, position: Position) -> Float64Array:
    """Return by how much `lines` (..., 2) exceed the line `reference` at `position`; 0 within rounding error."""
    advantages, magnitudes = (
        (lines - reference) @ position,
        np.maximum(np.abs(lines), np.abs(reference)) @ position,
    )
    return np.where(advantages > _RELATIVE_TOLERANCE * magnitudes, advantages, 0.0)


def _intersect_lines(line: Float64Array, other_line: Float64Array) -> Position:
    start_advantage, end_advantage = (
        max(0.0, float(line[0] - other_line[0])),
        max(0.0, float(other_line[1] - line[1])),
    )
    total = start_advantage + end_advantage
    return (end_advantage / total, start_advantage / total) if total else START


def _compute_odds(position: Position) -> float:
    return position[1] / position[0] if position[0] else np.inf


def _find_first_switch(
    find_lines: FindLines, configuration: int, best: int, limit: Position
) -> Switch | None:
    """Return the first switch away from the action `best` in `configuration` before `limit`, if there is one."""
    line, min_odds, step = find_lines(START)[configuration, best], 0.0, 1.0
    switch = None
    for _ in range(_MAX_KINKS):
        position, switch = limit, None
        while _compute_odds(position) > min_odds:
            lines = find_lines(position)[configuration]
            advantages = _compute_advantages(lines, line, position)
            advantages[best] = 0
            if not advantages.any():
                break
            action = int(advantages.argmax())
            previous, position = position, _intersect_lines(line, lines[action])
            switch = Switch(position, configuration, action)
            if _compute_odds(position) >= _compute_odds(previous):
                break
        if switch is None or not position[0]:
            return switch
        min_odds = (
            max(min_odds, _compute_odds(position)) * (1 + step * _RELATIVE_STEP) + step * _ABSOLUTE_STEP
        )
        probe = (1 / (1 + min_odds), min_odds / (1 + min_odds))
        lines = find_lines(probe)[configuration]
        if _compute_advantages(lines, lines[best], probe).any():
            return switch
        # If the best policy has not changed either, the step was lost in rounding error.
        step = 10 * step if np.array_equal(lines[best], line) else 1.0
        line = lines[best]
    return switch


def find_switch(find_lines: FindLines, best_actions: Int64Array, is_linear: bool) -> Switch | None:
    """Return the first switch away from `best_actions` (configurations,) along a segment, or None if there is none.

    A configuration whose best action is negative is ignored. `is_linear` says that there are no later decisions.
    """
    find_lines, rows = cache(find_lines), np.flatnonzero(best_actions >= 0)
    own_lines, end_lines = find_lines(START)[rows, best_actions[rows]], find_lines(END)[rows]
    end_advantages = _compute_advantages(end_lines, own_lines[:, None], END)
    end_advantages[np.arange(len(rows)), best_actions[rows]] = 0
    indices, actions = np.nonzero(end_advantages)
    if not len(indices):
        return None
    if is_linear:
        first_index = int(
            (
                (own_lines[indices, 0] - end_lines[indices, actions, 0]) / end_advantages[indices, actions]
            ).argmin()
        )
        index, action = indices[first_index], int(actions[first_index])
        return Switch(_intersect_lines(own_lines[index], end_lines[index, action]), int(rows[index]), action)
    # Only the first switch counts, so one solution, at the first so far, rules out most of the configurations.
    first_switch = None
    for row in np.unique(rows[indices]).tolist():
        limit = first_switch.position if first_switch else END
        first_switch = _find_first_switch(find_lines, row, int(best_actions[row]), limit) or first_switch
    return first_switch
