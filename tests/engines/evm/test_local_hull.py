import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import null_space
from scipy.spatial.distance import cdist

from engines.evm.core.constants import HULL_NEIGHBOR_COUNT, HULL_RIDGE_FRACTION
from engines.evm.core.local_hull import compute_hull_distances, group_landmarks

MIN_SQUARED_DISTANCE = 1e-4


def solve_hull_distance(point, neighbors):
    """Minimize over the weights that sum to 1, as a least-squares problem in the null space of that constraint."""
    count = len(neighbors)
    ridge = HULL_RIDGE_FRACTION * cdist([point], neighbors, "sqeuclidean").mean() + MIN_SQUARED_DISTANCE
    system = np.vstack([(neighbors - point).T, np.sqrt(ridge) * np.eye(count)])
    uniform, basis = np.full(count, 1 / count), null_space(np.ones((1, count)))
    weights = uniform + basis @ np.linalg.lstsq(system @ basis, -system @ uniform)[0]
    return np.sum((system @ weights) ** 2)


@settings(max_examples=30)
@given(seed=st.integers(0, 2**31), count=st.integers(4, 150), dimensions=st.integers(2, 50))
def test_hull_distances_match_least_squares(seed, count, dimensions):
    random = np.random.default_rng(seed)
    features = (random.normal(size=(count, dimensions)) / np.sqrt(dimensions)).astype(np.float32)
    codes = np.arange(count, dtype=np.int32) % 3
    squared_distances = cdist(features[:1], features, "sqeuclidean")
    similarities = np.exp(-squared_distances).astype(np.float32)
    (actual,) = compute_hull_distances(
        features[:1], similarities, np.array([0]), group_landmarks(features, codes, 4, 1.0)
    )
    order = squared_distances[0].argsort()[1:]
    for rank, code in enumerate(dict.fromkeys(codes[order])):
        nearest = order[codes[order] == code][:HULL_NEIGHBOR_COUNT]
        expected = (
            solve_hull_distance(features[0].astype(float), features[nearest])
            if rank < 2
            else squared_distances[0, nearest[0]] + MIN_SQUARED_DISTANCE
        )
        np.testing.assert_allclose(actual[code], expected, rtol=1e-3)
    assert actual[3] == np.inf
