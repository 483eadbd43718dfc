import json

import numpy as np
import pytest
from pydantic import BaseModel

from app.jobs.result_chunks import MAX_CHUNK_BYTES, encode_chunk, iterate_chunk_text, split_result
from schemas.errors import NoEstimateError, TooLargeError

MATRIX = np.random.default_rng(0).normal(size=(40_000, 4))


class Result(BaseModel):
    name: str
    values: object


def store_result(values, max_bytes=2**30):
    chunks = split_result(Result(name="–NUMPY", values=values), max_bytes)
    return [bytes(encode_chunk(chunk)) for chunk in chunks]


def read_result(contents):
    return b"".join(text for content in contents for text in iterate_chunk_text(content))


@pytest.mark.parametrize(
    "values",
    [
        MATRIX,
        MATRIX[:, 0],
        MATRIX.T,
        MATRIX.reshape(1, -1),
        MATRIX[:10_000].reshape(1, -1),
        MATRIX.reshape(-1, 2, 2),
        MATRIX[:0],
        MATRIX.astype(np.int64),
    ],
    ids=lambda values: f"{values.dtype}{values.shape}",
)
def test_stored_result_reads_back_exactly(values):
    contents = store_result({"x": {"mean": values, "sd": values[:1]}})
    expected = {"x": {"mean": values.tolist(), "sd": values[:1].tolist()}}
    assert json.loads(read_result(contents)) == {"name": "–NUMPY", "values": expected}
    assert max(map(len, contents)) < 1.01 * MAX_CHUNK_BYTES


def test_float_array_is_stored_in_eight_bytes_per_value():
    assert sum(map(len, store_result(MATRIX))) < 1.01 * MATRIX.nbytes


def test_text_chunk_that_starts_within_a_character_is_read_as_text():
    content = '–NUMPY"}'.encode()[2:]
    assert read_result([content]) == b'\x93NUMPY"}'


def test_size_limit_applies_to_the_json_text():
    text_bytes = len(read_result(store_result(MATRIX)))
    assert store_result(MATRIX, text_bytes)
    with pytest.raises(TooLargeError):
        store_result(MATRIX, text_bytes - 1)


def test_infinite_value_is_rejected_before_storing():
    with pytest.raises(NoEstimateError, match="values"):
        store_result(np.append(MATRIX, np.inf))
