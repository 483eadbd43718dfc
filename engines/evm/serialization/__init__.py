"""A model as JSON metadata and named arrays: the stored and exported format.

Every later release must open formats 1 and 2, and compute the same scores from them, so the keys never change.
An update only appends to the large arrays, so that versions share their bytes. A removed row keeps its index, and
is marked in `codes`.
"""

from engines.evm.serialization.reader import deserialize_model
from engines.evm.serialization.writer import DERIVED_ARRAYS, serialize_model

__all__ = ["DERIVED_ARRAYS", "deserialize_model", "serialize_model"]
