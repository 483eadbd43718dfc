from types import SimpleNamespace
from typing import NamedTuple

import pytest
import sqlalchemy as sa

from app.jobs import sharing
from app.storage.tables import job_data


class Count(NamedTuple):
    total: int

    def merge(self, other):
        return Count(self.total + other.total)


@pytest.mark.parametrize(("setup_seconds", "expected_count"), [(0, 1), (15, 1), (25, 0)])
def test_assists_are_requested_unless_setup_outlasts_the_reduction(
    tmp_path, monkeypatch, setup_seconds, expected_count
):
    """The reduction has 20 chunks, each of one second on a simulated clock."""
    clock, requests = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds), []
    monkeypatch.setattr(sharing, "time", clock)
    engine = sa.create_engine(f"sqlite:///{tmp_path / 'jobs.db'}", poolclass=sa.NullPool)
    job_data.create(engine)
    execution = sharing.SharedExecution(1, engine, "job", lambda: requests.append(1), lambda _: None)
    clock.seconds += setup_seconds

    def compute_chunk(_index):
        clock.seconds += 1
        return Count(1)

    assert execution.map_reduce(Count, compute_chunk, range(20)).total == 20
    assert len(requests) == expected_count
