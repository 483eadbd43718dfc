from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engines.evm import RowEditor, deserialize_model, export_model, import_model, serialize_model
from engines.evm.serialization import DERIVED_ARRAYS
from schemas.errors import DubitoError
from tests.engines.evm.helpers import add_rows, classify_rows, fit_rows, make_blobs, remove_rows

OPTIONS = [
    {"variant": "textbook"},
    {},
    {"max_vectors": 20},
    {"distance": "cosine"},
    {"search": "approximate"},
    {"search": "approximate", "max_vectors": 20},
]


def make_noisy_blobs(count, seed):
    """Columns of noise, for which a learned projection is selected."""
    vectors, labels = make_blobs(count, dimensions=2, separation=4.0, seed=seed)
    return np.hstack([vectors, 9 * np.random.default_rng(seed).normal(size=(count, 10))]), labels


QUERIES = make_noisy_blobs(50, seed=2)[0]


@cache
def build_updated_model(index):
    vectors, labels = make_noisy_blobs(300, seed=0)
    labels[-1] = 9  # A small class.
    model = fit_rows(vectors, labels, ids=list(range(300)), **OPTIONS[index])
    return remove_rows(add_rows(model, *make_noisy_blobs(4, seed=1)), indices=[3, 301])


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(OPTIONS)))
def test_imported_model_predicts_and_updates_identically(index):
    model = build_updated_model(index)
    copy = import_model(export_model(model, RowEditor()))
    for pair in [
        (model, copy),
        [add_rows(model_variant, *make_noisy_blobs(5, seed=3)) for model_variant in (model, copy)],
    ]:
        for actual, expected in zip(
            *(classify_rows(model_variant, QUERIES, top=3)[1:] for model_variant in pair), strict=True
        ):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("error", "default::ResourceWarning")
@settings(max_examples=250)
@given(data=st.data(), number=st.sampled_from([0, -1, 1, 5, 255, 303, 1e-300, 1e14, 1e99, -1e290, np.nan]))
def test_modified_array_is_rejected_or_gives_valid_model(data, number):
    metadata, arrays = serialize_model(build_updated_model(data.draw(st.integers(0, len(OPTIONS) - 1))))
    arrays = {name: array for name, array in arrays.items() if name not in DERIVED_ARRAYS}
    name = data.draw(st.sampled_from(sorted(arrays)))
    array = arrays[name].astype(np.result_type(arrays[name], np.array(number)))
    array.ravel()[data.draw(st.sampled_from([slice(None), slice(1), slice(-1, None), slice(1, None, 4)]))] = (
        number
    )
    array = data.draw(
        st.sampled_from([array, array, arrays[name][1:], arrays[name][..., :0], arrays[name].T])
    )
    with suppress(DubitoError):
        model = deserialize_model(metadata, arrays | {name: array})
        for model_variant in (
            model,
            add_rows(model, *make_noisy_blobs(2, seed=3)),
            remove_rows(model, indices=[7]),
        ):
            assert np.isfinite(classify_rows(model_variant, QUERIES, top=4).scores).all()
            import_model(export_model(model_variant, RowEditor()))
