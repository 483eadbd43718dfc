"""Conversion of a request's observations and controls, given as JSON lists or as a table, to a `Series`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from engines.io import Dates, Table, open_table, reject_sentinels
from engines.io.tables import (
    DATE_COLUMN_NAMES,
    MissingCodes,
    is_missing_marker,
    normalize_column_name,
    read_names,
)
from schemas.common.arrays import Float64Array, Int64Array
from schemas.common.base import check_limit
from schemas.common.tables import TableData, TableFile
from schemas.errors import InvalidRequestError, format_names, quote_text
from schemas.sequences.dbn import DynamicNetwork
from schemas.sequences.emissions import CategoricalEmission, Emission, LogLikelihoodEmission, PoissonEmission
from schemas.sequences.hmm import HiddenMarkovModel
from schemas.sequences.kalman import LinearGaussianModel
from schemas.sequences.observations import (
    CHUNKING_HINT,
    MAX_CELLS,
    MAX_STEPS,
    MISSING_CODE,
    JsonValue,
    Series,
    SeriesOptions,
    SeriesRequest,
    StepArray,
    SymbolCodes,
    build_symbol_codes,
    check_counts,
    read_numbers,
    read_records,
    read_symbols,
    read_vectors,
)
from schemas.sequences.state_space import StateSpaceModel

AnyModel = HiddenMarkovModel | DynamicNetwork | StateSpaceModel | LinearGaussianModel

_INDEX_NAMES = {
    *DATE_COLUMN_NAMES,
    "wateryear",
    "quarter",
    "month",
    "week",
    "day",
    "hour",
    "period",
    "step",
    "t",
}
_CONTROL_NAMES = ("control", "controls")
# The observations, labels, controls and sequences of an `hmm`.
_MAX_SYMBOL_COLUMNS = 4
# Local time goes back by this much when daylight saving time ends.
_CLOCK_CHANGE = np.timedelta64(1, "h")


def read_series(request: SeriesRequest, model: AnyModel, forecast: int = 0) -> Series:
    """Return the series of `request` for `model`, with `forecast` more controls. The request caches it."""
    if not request.has_series:
        request.series = SeriesReader(request, request.observations, model).read_series(model, forecast)
    return request.series


class SeriesReader:
    """Reads `observations` with `options`. `role_columns` name a table's columns that are not observed."""

    def __init__(
        self,
        options: SeriesOptions,
        observations: list[JsonValue] | StepArray | TableData | TableFile,
        model: AnyModel | None = None,
        role_columns: Iterable[str | None] = (),
    ) -> None:
        self.options, self.model = options, model
        self.requested_names = [options.column] if options.column else options.columns
        self.observed_names: list[str] = []
        self.table: Table | None = None
        self._steps: list[JsonValue] | StepArray = []
        roles = [
            name for name in (options.date_column, *(options.control_columns or ()), *role_columns) if name
        ]
        if isinstance(observations, list | np.ndarray):
            if names := [*(self.requested_names or ()), *roles]:
                raise InvalidRequestError(
                    f"The request names the column {quote_text(names[0])}, but `observations` is not a table."
                )
            self._steps = observations
        else:
            expected_names = [*(self.requested_names or _list_variable_names(model)), *roles]
            self.table = open_table(observations, options.missing, expected_names)
            if not self.table.has_header and (header := _find_text_header(self.table, model)):
                self.table = open_table(observations, options.missing, header)
            self.role_columns = set(map(self.table.resolve_column, roles))
            check_limit(MAX_STEPS, len(self.table), "steps", CHUNKING_HINT)
        options.check_limits(len(self))

    def __len__(self) -> int:
        return len(self._steps if self.table is None else self.table)

    @cached_property
    def entries(self) -> list[JsonValue]:
        """The observations that are not a table, with None for each declared missing-value code."""
        entries = self._steps if isinstance(self._steps, list) else self._steps.tolist()
        codes = MissingCodes(self.options.missing)
        return _replace_missing_codes(entries, codes) if codes else entries

    def read_series(self, model: AnyModel, forecast: int = 0, first_step: int = 0) -> Series:
        """Read one series for `model`. It starts at `first_step`, and has `forecast` more controls than steps."""
        controls = self.read_controls(model, forecast, [] if first_step else [0])
        match model:
            case HiddenMarkovModel():
                series = Series(self.read_emissions(model.emission, len(model.states)))
            case LinearGaussianModel():
                series = Series(self.read_measurements(model.observed_count))
            case DynamicNetwork():
                series = model.read_series(self._read_node_states(model), len(self))
            case StateSpaceModel():
                series = Series(self._read_variables(model))
        states = model.get_states() if isinstance(model, HiddenMarkovModel | DynamicNetwork) else {}
        return replace(
            series, controls=controls, names=self.observed_names, dates=self.read_dates(), states=states
        )

    def read_emissions(self, emission: Emission, state_count: int) -> Float64Array | Int64Array:
        """Return the observations of `emission`: (steps,) symbol codes, or (steps, dimensions) numbers."""
        if isinstance(emission, CategoricalEmission):
            return read_symbols(self.read_symbol_values(emission.codes), emission.codes)
        if not isinstance(emission, LogLikelihoodEmission):
            return self.read_measurements(
                emission.dimensions, are_counts=isinstance(emission, PoissonEmission)
            )
        rows = self._read_vectors(state_count)
        if isinstance(self._steps, np.ndarray):
            is_observed = np.ones(len(rows), np.bool_)
        elif self.table is None:
            is_observed = np.array([entry is not None for entry in self.entries])
        else:
            is_observed = np.asarray(~np.isnan(rows).all(axis=1))
        rows[np.isnan(rows) & is_observed[:, None]] = -np.inf
        return rows

    def read_measurements(self, width: int | None, *, are_counts: bool = False) -> Float64Array:
        """Return numbers of shape (steps, `width`), free of undeclared codes. None takes the data's width."""
        values = self._read_vectors(width)
        for index, name in enumerate(self.observed_names):
            reject_sentinels(values[:, index], f"column {quote_text(name)}", self.options.missing)
        if self.table is None:
            reject_sentinels(values, "observations", self.options.missing)
        if are_counts:
            check_counts(values)
        return values

    def read_symbol_values(self, codes: SymbolCodes) -> list[JsonValue]:
        """Return one symbol or None per step. `codes` holds the known symbols."""
        if self.table is None:
            return self.entries
        return read_symbol_column(self.table, self._select_columns(self.table, 1, numeric=False)[0], codes)

    def read_control_values(self, codes: SymbolCodes) -> list[JsonValue] | None:
        """Return the controls of an `hmm` as symbols, or None if there are none."""
        if self.table is None or not self._control_columns:
            return self.options.controls
        if len(self._control_columns) > 1:
            raise InvalidRequestError(
                "An hmm has one control per step, so give one name in `control_columns`."
            )
        return read_symbol_column(self.table, self._control_columns[0], codes)

    def read_controls(
        self, model: AnyModel, forecast: int, start_steps: Sequence[int]
    ) -> Float64Array | Int64Array | None:
        """Return the controls for `model`. Those at `start_steps` cause no transition, so they may be null."""
        has_controls = self.options.controls is not None or bool(self._control_columns)
        control_count = _count_controls(model)
        if has_controls != bool(control_count):
            raise InvalidRequestError(
                "The request has `controls`, but the model has no `transitions`, no `control_matrix` and no "
                "expression that names a control."
                if has_controls
                else "The model has controls, so give `controls`, one per step, or `control_columns`."
            )
        if not has_controls:
            return None
        controls: Float64Array | Int64Array
        if isinstance(model, HiddenMarkovModel):
            codes = build_symbol_codes(list(model.transitions or ()))
            controls = read_symbols(self.read_control_values(codes) or [], codes, "controls")
            is_null = controls == MISSING_CODE
        else:
            controls = self._read_numeric_controls(model, control_count)
            is_null = np.isnan(controls)
        if len(controls) != len(self) + forecast:
            raise InvalidRequestError(
                f"There are {len(controls):,} `controls`, but {len(self) + forecast:,} are needed: one for each "
                f"of the {len(self):,} observations and {forecast:,} forecast steps. That of step 0 may be null."
            )
        controls[is_null] = 0
        is_null[list(start_steps)] = False
        if is_null.any():
            raise InvalidRequestError(
                f"The control at step {np.argwhere(is_null)[0][0]} (counting from 0) is missing. Only that of "
                "the first step of a series may be."
            )
        return controls

    def read_dates(self, groups: Int64Array | None = None) -> Dates | None:
        """Return the table's dates, which must ascend within each of `groups`, (steps,); None if it has none."""
        table, name = self.table, self.options.date_column
        if table is None:
            return None
        column = table.resolve_column(name) if name else table.find_column(*DATE_COLUMN_NAMES)
        if column is None or (not name and table.names[column] in self.observed_names):
            return None
        try:
            dates = table.read_dates(column, self.options.date_order)
        except InvalidRequestError:
            if name:
                raise
            return None
        # Without `date_column`, a numeric column called "time" is more often seconds than spreadsheet dates.
        if not name and column in table.numeric_columns and column == table.find_column("time"):
            return None
        groups = np.zeros(len(dates), np.int64) if groups is None else groups
        order = np.argsort(groups, kind="stable")
        is_earlier = (np.diff(dates[order]) < -_CLOCK_CHANGE) & (np.diff(groups[order]) == 0)
        if is_earlier.any():
            raise InvalidRequestError(
                f"{table.locate_cell(int(order[is_earlier.argmax() + 1]), column)} is earlier than the date "
                "before it. Each row is the next step, so sort the rows by date. To fit an hmm to several "
                "series, give `sequence_column`."
            )
        return dates

    @cached_property
    def _control_columns(self) -> list[int]:
        table, model = self.table, self.model
        if table is None or self.options.controls is not None:
            return []
        names = model.control_names if isinstance(model, StateSpaceModel) else []
        if requested := self.options.control_columns:
            return list(map(table.resolve_column, names if set(names) == set(requested) else requested))
        if isinstance(model, StateSpaceModel) and model.controls:
            return list(map(table.resolve_column, names))
        column = table.find_column(*_CONTROL_NAMES) if model and _count_controls(model) else None
        return [] if column is None else [column]

    def _read_numeric_controls(self, model: AnyModel, control_count: int) -> Float64Array:
        entries = self.options.controls or []
        if self.table is not None and self._control_columns:
            if len(self._control_columns) != control_count:
                raise InvalidRequestError(
                    f"The model has {control_count} controls; name as many `control_columns`."
                )
            return self.table.read_numbers(self._control_columns, allow_missing=True)
        if not isinstance(model, StateSpaceModel) or dict not in set(map(type, entries)):
            return read_vectors(entries, control_count, "controls")
        columns = read_records(entries, model.control_names, "controls")
        return np.column_stack(
            [read_numbers(columns.get(name, [None] * len(entries)), name) for name in model.control_names]
        )

    def _read_vectors(self, width: int | None) -> Float64Array:
        # An array of another width is read as a list, which reports the step.
        if isinstance(self._steps, np.ndarray) and width in (None, self._steps[0].size):
            values = self._steps.astype(np.float64, order="C").reshape(len(self._steps), -1)
            if codes := MissingCodes(self.options.missing).numbers:
                values[np.isin(values, codes)] = np.nan
            return values
        if self.table is None:
            first_entry = next((entry for entry in self.entries if entry is not None), None)
            return read_vectors(
                self.entries,
                width or (len(first_entry) if first_entry and isinstance(first_entry, list) else 1),
            )
        columns = self._select_columns(self.table, width, numeric=True)
        return np.require(self.table.read_numbers(columns, allow_missing=True), np.float64, ["C", "W"])

    def _list_unassigned_columns(self, table: Table) -> list[int]:
        """Return the columns that are not dates, ids, indices or controls, and have no role."""
        excluded = {*self.role_columns, *self._control_columns}
        columns = [column for column in range(len(table.names)) if column not in excluded]
        if len(columns) == 1:
            return columns
        excluded.update(table.find_id_columns())
        return [
            column
            for column in columns
            if column not in excluded and normalize_column_name(table.names[column]) not in _INDEX_NAMES
        ]

    def _select_columns(self, table: Table, count: int | None, *, numeric: bool) -> list[int]:
        if self.requested_names:
            columns = list(map(table.resolve_column, self.requested_names))
        else:
            columns = self._list_unassigned_columns(table)
            if numeric and len(columns) > 1:
                columns = [column for column in columns if column in table.numeric_columns]
            if len(columns) > (count or 1) and table.is_row_counter(columns[0]):
                columns = columns[1:]
        self.observed_names = [table.names[column] for column in columns]
        if not columns or len(columns) != (count or len(columns)):
            raise InvalidRequestError(
                f"The model observes {count or 'at least 1'} of the table's columns, but {len(columns)} are "
                f"selected. Name them in `columns`; the table has {format_names(table.names)}."
            )
        return columns

    def _match_columns(self, table: Table, names: list[str]) -> dict[str, int]:
        """Return the column of each of the model's observable `names` that the table has."""
        matches = {name: column for name in names if (column := table.find_column(name)) is not None}
        exact_names = set(table.names).intersection(names)
        matches = {
            name: column
            for name, column in matches.items()
            if name in exact_names or table.names[column] not in exact_names
        }
        if len(names) == 1 and (self.requested_names or not matches):
            return {names[0]: self._select_columns(table, 1, numeric=False)[0]}
        if self.requested_names:
            selected = list(map(table.resolve_column, self.requested_names))
            matches = {name: column for name, column in matches.items() if column in selected}
        else:
            selected = self._list_unassigned_columns(table)
        unmatched = [table.names[column] for column in selected if column not in matches.values()]
        if not matches or (unmatched and (self.requested_names or len(matches) < len(names))):
            raise InvalidRequestError(
                f"The model can observe {format_names(names)}, but not {format_names(unmatched or table.names)}. "
                "Rename those columns, or list the observed ones in `columns`."
            )
        self.observed_names = [table.names[column] for column in matches.values()]
        check_limit(MAX_CELLS, len(table) * len(names), "values (steps × names)", CHUNKING_HINT)
        return matches

    def _read_node_states(self, model: DynamicNetwork) -> dict[str, list[JsonValue]]:
        nodes = {node.name: node for node in model.ordered}
        if self.table is None:
            return read_records(self.entries, list(nodes))
        return {
            name: read_symbol_column(self.table, column, build_symbol_codes(nodes[name].states))
            for name, column in self._match_columns(self.table, list(nodes)).items()
        }

    def _read_variables(self, model: StateSpaceModel) -> Float64Array:
        names = list(model.observation)
        if self.table is None:
            columns = {
                name: read_numbers(data, name) for name, data in read_records(self.entries, names).items()
            }
        else:
            matches = self._match_columns(self.table, names)
            numbers = self.table.read_numbers(list(matches.values()), allow_missing=True)
            columns = dict(zip(matches, numbers.T, strict=True))
        values = np.full((len(self), len(names)), np.nan)
        for name, column in columns.items():
            reject_sentinels(column, quote_text(name), self.options.missing)
            if model.observation[name].family == "poisson":
                check_counts(column, name)
            values[:, names.index(name)] = column
        return values


def read_symbol_column(table: Table, column: int, codes: SymbolCodes) -> list[JsonValue]:
    """Return the cells of `column` as symbols, with None for a missing one. `codes` holds the known symbols."""
    by_folded_text = {symbol.casefold(): symbol for symbol in codes if isinstance(symbol, str)}

    def convert_cell(text: str) -> JsonValue:
        if text in codes:
            return text
        if text.casefold() in by_folded_text:
            return by_folded_text[text.casefold()]
        # "None" is an ordinary category, although it marks a missing number.
        if is_missing_marker(text) and (codes or text.casefold() != "none"):
            return None
        # A dataframe writes the integers of a column with missing values as 1.0.
        return text.removesuffix(".0") if text.removesuffix(".0") in codes else text

    # Without known symbols, a variant such as "Sun" beside "sun" would become a symbol of its own.
    indices, texts = read_names(table, [column], "keep" if codes else table.similar_names, allow_blank=True)
    symbols: list[JsonValue] = np.array(list(map(convert_cell, texts)), object)[indices[:, 0]].tolist()
    return symbols


def _find_text_header(table: Table, model: AnyModel | None) -> list[str]:
    """Return the first row of a `table` of symbols if it names the columns: its cells occur once, and others repeat.

    The CSV reader cannot tell such a header from data, since every row is text.
    """
    emission = model.emission if isinstance(model, HiddenMarkovModel) else None
    symbols = emission.codes if isinstance(emission, CategoricalEmission) else {}
    if table.numeric_columns or len(table.names) > _MAX_SYMBOL_COLUMNS or not len(table):
        return []
    codes, texts = table.read_categories(range(len(table.names)), allow_blank=True)
    header, counts = [texts[code] for code in codes[0]], np.bincount(codes.ravel())
    is_header = (counts[codes[0]] == 1).all() and 2 * len(texts) <= codes.size
    return header if is_header and not any(name in symbols for name in header) else []


def _list_variable_names(model: AnyModel | None) -> list[str]:
    if isinstance(model, DynamicNetwork):
        return [node.name for node in model.nodes]
    return list(model.observation) if isinstance(model, StateSpaceModel) else []


def _count_controls(model: AnyModel) -> int:
    match model:
        case HiddenMarkovModel():
            return int(model.transitions is not None)
        case LinearGaussianModel() if model.control_matrix is not None:
            return int(model.control_matrix.shape[1])
        case StateSpaceModel():
            return len(model.control_names)
    return 0


def _replace_missing_codes(entries: list[JsonValue], codes: MissingCodes) -> list[JsonValue]:
    """Return `entries` with None for each declared code, also inside a step's list or object."""
    numbers = set(codes.numbers)

    def replace_scalar(value: JsonValue) -> JsonValue:
        if isinstance(value, str):
            return None if codes.matches_cell(value) else value
        return None if type(value) in (int, float) and value in numbers else value

    def replace_entry(entry: JsonValue) -> JsonValue:
        if isinstance(entry, dict):
            return {name: replace_scalar(value) for name, value in entry.items()}
        return list(map(replace_scalar, entry)) if isinstance(entry, list) else replace_scalar(entry)

    return list(map(replace_entry, entries))
