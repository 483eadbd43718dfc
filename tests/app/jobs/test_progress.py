from typing import NamedTuple

import sqlalchemy as sa

from app.jobs.sharing import SharedExecution
from app.storage.tables import job_data


class Count(NamedTuple):
    value: int

    def merge(self, later):
        return Count(self.value + later.value)


def test_progress_advances_with_each_chunk(tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path / 'jobs.db'}", poolclass=sa.NullPool)
    job_data.create(engine)
    execution, progress_before_chunks = SharedExecution(1, engine, "job", lambda: None, lambda _: None), []

    def count_chunk(_):
        progress_before_chunks.append(execution.progress)
        return Count(1)

    assert execution.map_reduce(Count, count_chunk, range(256)) == Count(256)
    assert progress_before_chunks == [index / 256 for index in range(256)]
