"""Checked access to the arrays of a stored or imported model."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from engines.evm.core.arrays import FloatArray, Int32Array
from engines.evm.data.dataset import REMOVED, Dataset
from schemas.common.arrays import Float64Array, Int64Array
from schemas.errors import InvalidRequestError, quote_text
from schemas.evm.model import (
    MAX_MAGNITUDE,
)


def reject_model(cause: str) -> NoReturn:
    """Raise the error for an invalid model, naming `cause`."""
    raise InvalidRequestError(
        f"This is not a valid model: {cause}. Export it again, and send the file unchanged."
    )


class ArrayReader:
    """Returns each array after checking its shape, its type and, unless trusted, its range. Kernels check nothing."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]], is_trusted: bool) -> None:
        self.unread, self.is_trusted = dict(arrays), is_trusted

    def read_floats(self, name: str, *shape: int | None, limit: float = 1e300) -> Float64Array:
        return self.read_array(name, shape, "f", -limit, limit).astype(np.float64, copy=False)

    def read_float32(self, name: str, *shape: int | None, limit: float) -> NDArray[np.float32]:
        return self.read_array(name, shape, "f", -limit, limit).astype(np.float32, copy=False)

    def read_vectors(self, name: str, *shape: int | None) -> FloatArray:
        return self.read_array(name, shape, "f", -MAX_MAGNITUDE, MAX_MAGNITUDE)

    def read_integers(self, name: str, *shape: int | None, below: int, low: int = 0) -> Int32Array:
        return self.read_array(name, shape, "iu", low, below - 1).astype(np.int32, copy=False)

    def read_active_rows(self, name: str, dataset: Dataset) -> Int64Array:
        rows = self.read_integers(name, None, below=len(dataset.codes)).astype(np.int64)
        if not len(rows) or (np.diff(rows) <= 0).any() or (dataset.codes[rows] == REMOVED).any():
            reject_model(f"the array {name} does not list active rows in ascending order")
        return rows

    def read_array(
        self, name: str, shape: tuple[int | None, ...], kinds: str, low: float, high: float
    ) -> NDArray[Any]:
        if name not in self.unread:
            reject_model(f"the array {name} is missing")
        array = self.unread.pop(name)
        if array.dtype.kind not in kinds or array.itemsize > 8:
            reject_model(f"the array {name} has the type {quote_text(array.dtype)}")
        if array.ndim != len(shape) or any(
            expected not in (None, length) for expected, length in zip(shape, array.shape, strict=True)
        ):
            reject_model(f"the array {name} has the shape {array.shape}, which does not match the others")
        if not self.is_trusted and array.size and not low <= array.min().item() <= array.max().item() <= high:
            reject_model(f"the array {name} holds a number that is not between {low:g} and {high:g}")
        return np.require(array, array.dtype.newbyteorder("="), ["C_CONTIGUOUS", "WRITEABLE", "ALIGNED"])
