"""Documents as content-addressed blocks, so that revisions share their unchanged bytes."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import orjson
import sqlalchemy as sa
from numpy.typing import NDArray

from app.storage.arrays import SnapshotDirectory, find_mapping
from app.storage.tables import blocks, revisions

# Small blocks limit what an appended row stores again; large blocks keep a large array's manifest short.
BLOCK_BYTES = 32 * 1024
LARGE_BLOCK_BYTES = 256 * 1024
LARGE_ARRAY_BYTES = 16 * 2**20
# Bounds the memory of one statement to 16 MiB.
_BLOCKS_PER_STATEMENT = 64
# Both databases limit the parameters of one statement.
_DIGESTS_PER_STATEMENT = 1000

# Building a statement costs several times more than running it, so those of every write are built once.
_IN_BATCH = (blocks.c.lineage == sa.bindparam("lineage")) & blocks.c.digest.in_(sa.bindparam("digests"))
_SELECT_DIGESTS = sa.select(blocks.c.digest).where(_IN_BATCH)
_SELECT_BLOCKS = sa.select(blocks.c.digest, blocks.c.content).where(_IN_BATCH)
_DELETE_BLOCKS = blocks.delete().where(_IN_BATCH)
_INSERT_BLOCKS = blocks.insert()
_SELECT_MANIFESTS = sa.select(revisions.c.manifest).where(revisions.c.lineage == sa.bindparam("lineage"))


class Document(NamedTuple):
    """The serialized form of a resource. Nothing in it is pickled."""

    metadata: Any
    """Any JSON value."""
    arrays: Mapping[str, NDArray[Any]]


class RevisionDeletedError(Exception):
    """The revision was deleted while it was being read."""


def split_document(document: Document) -> tuple[bytes, dict[str, memoryview]]:
    """The manifest of `document`, and its blocks by digest. The blocks are views of its arrays."""
    contents: dict[str, memoryview] = {}

    def split_array(array: NDArray[Any]) -> dict[str, Any]:
        if mapping := find_mapping(array):
            block_bytes, known_digests = mapping.block_bytes, mapping.digests
        else:
            block_bytes = LARGE_BLOCK_BYTES if array.nbytes >= LARGE_ARRAY_BYTES else BLOCK_BYTES
            known_digests = {}
        buffer = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        chunks = [buffer[start : start + block_bytes] for start in range(0, len(buffer), block_bytes)]
        digests = [
            known_digests.get(index) or hashlib.sha256(chunk).hexdigest()[:32]
            for index, chunk in enumerate(chunks)
        ]
        contents.update(zip(digests, chunks, strict=True))
        return {"dtype": array.dtype.str, "shape": array.shape, "block_bytes": block_bytes, "blocks": digests}

    metadata_json = orjson.dumps(document.metadata, option=orjson.OPT_SERIALIZE_NUMPY)
    manifest = {
        "metadata": split_array(np.frombuffer(metadata_json, np.uint8)),
        "arrays": {name: split_array(array) for name, array in document.arrays.items()},
    }
    return orjson.dumps(manifest), contents


def measure_manifest(manifest: bytes) -> tuple[int, int]:
    """The byte counts of the metadata and of the arrays that `manifest` describes."""
    entries = orjson.loads(manifest)
    return _count_bytes(entries["metadata"]), sum(map(_count_bytes, entries["arrays"].values()))


def list_manifest_digests(manifest: bytes) -> set[str]:
    """The digests of the blocks that `manifest` references."""
    entries = orjson.loads(manifest)
    return set().union(*(entry["blocks"] for entry in (entries["metadata"], *entries["arrays"].values())))


def list_referenced_digests(connection: sa.Connection, lineage: str) -> set[str]:
    """The digests of the blocks that the revisions of `lineage` reference."""
    digests: set[str] = set()
    for manifest in connection.scalars(_SELECT_MANIFESTS, {"lineage": lineage}):
        digests |= list_manifest_digests(manifest)
    return digests


def list_stored_digests(connection: sa.Connection, lineage: str) -> set[str]:
    """The digests of the blocks of `lineage`, referenced or not."""
    return set(connection.scalars(sa.select(blocks.c.digest).where(blocks.c.lineage == lineage)).all())


def find_missing_digests(connection: sa.Connection, lineage: str, digests: set[str]) -> set[str]:
    """Those of `digests` for which `lineage` has no block."""
    missing_digests = set(digests)
    for batch in batched(digests, _DIGESTS_PER_STATEMENT, strict=False):
        missing_digests.difference_update(
            connection.scalars(_SELECT_DIGESTS, {"lineage": lineage, "digests": batch})
        )
    return missing_digests


def insert_blocks(connection: sa.Connection, lineage: str, contents: Mapping[str, memoryview]) -> None:
    """Insert `contents`, the blocks by digest, none of which `lineage` may have."""
    for batch in batched(contents, _BLOCKS_PER_STATEMENT, strict=False):
        rows = [{"lineage": lineage, "digest": digest, "content": contents[digest]} for digest in batch]
        connection.execute(_INSERT_BLOCKS, rows)


def delete_blocks(connection: sa.Connection, lineage: str, digests: Iterable[str]) -> None:
    """Delete the blocks `digests` of `lineage`."""
    for batch in batched(digests, _BLOCKS_PER_STATEMENT, strict=False):
        connection.execute(_DELETE_BLOCKS, {"lineage": lineage, "digests": batch})


def read_document(
    connection: sa.Connection, lineage: str, manifest: bytes, snapshots: SnapshotDirectory | None
) -> tuple[Document, int]:
    """The document that `manifest` describes, and the number of its bytes that are private to this process.

    Arrays of at least `LARGE_ARRAY_BYTES` are mapped from `snapshots`, unless that is None.
    """
    entries = orjson.loads(manifest)
    # Where each block of the arrays that are not mapped belongs. They are all fetched together.
    destinations: defaultdict[str, list[memoryview]] = defaultdict(list)
    private_bytes = 0

    def allocate_array(name: str | None, entry: dict[str, Any]) -> NDArray[Any]:
        nonlocal private_bytes
        digests, byte_count = entry["blocks"], _count_bytes(entry)
        block_bytes = entry.get("block_bytes", BLOCK_BYTES)

        def read_blocks(indices: Iterable[int]) -> Iterator[tuple[int, bytes]]:
            indices_by_digest = defaultdict(list)
            for index in indices:
                indices_by_digest[digests[index]].append(index)
            for digest, content in _fetch_blocks(connection, lineage, indices_by_digest):
                yield from ((index, content) for index in indices_by_digest[digest])

        if snapshots and name is not None and byte_count >= LARGE_ARRAY_BYTES:
            buffer = snapshots.map_array(lineage, name, digests, block_bytes, byte_count, read_blocks)
            mapping = find_mapping(buffer)
            assert mapping is not None
            private_bytes += len(mapping.private_blocks) * block_bytes
        else:
            buffer = np.empty(byte_count, np.uint8)
            private_bytes += byte_count
            for index, digest in enumerate(digests):
                destinations[digest].append(buffer.data[index * block_bytes : (index + 1) * block_bytes])
        return np.reshape(buffer.view(entry["dtype"]), entry["shape"])

    metadata_json = allocate_array(None, entries["metadata"])
    arrays = {name: allocate_array(name, entry) for name, entry in entries["arrays"].items()}
    for digest, content in _fetch_blocks(connection, lineage, destinations):
        for destination in destinations[digest]:
            destination[:] = content
    return Document(orjson.loads(metadata_json.data), arrays), private_bytes


def _fetch_blocks(
    connection: sa.Connection, lineage: str, digests: Iterable[str]
) -> Iterator[tuple[str, bytes]]:
    for batch in batched(digests, _BLOCKS_PER_STATEMENT, strict=False):
        rows = connection.execute(_SELECT_BLOCKS, {"lineage": lineage, "digests": batch}).all()
        if len(rows) < len(batch):
            raise RevisionDeletedError
        yield from ((row.digest, row.content) for row in rows)


def _count_bytes(entry: dict[str, Any]) -> int:
    return int(math.prod(entry["shape"]) * np.dtype(entry["dtype"]).itemsize)
