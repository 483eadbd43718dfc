"""Compiles this package's kernels."""

import numpy as np
from numpy.typing import ArrayLike

from engines.core.execution import Execution
from engines.distributions.warm_up import warm_up as warm_up_distributions
from engines.sequences.particles import ParticleSet, compile_dynamics, run_particle_filter
from engines.sequences.particles.state_space.predictive_check import CUSUM_COUNT, update_cusums
from schemas.sequences.observations import Series
from schemas.sequences.particles import ParticleRequest

_EMISSION = {"kind": "categorical", "symbols": ["a"], "table": [[1]]}
_NOISE = {"x": {"family": "normal"}}
_SENSOR = {"y": {"family": "normal", "mean": "x"}}
_CASES: list[tuple[dict[str, object], ArrayLike]] = [
    ({"kind": "hmm", "states": ["a"], "initial": [1], "transition": [[1]], "emission": _EMISSION}, [0, 0]),
    ({"kind": "dbn", "nodes": [{"name": "x", "states": ["a"], "table": [1]}]}, [[-1], [-1]]),
    ({"kind": "state_space", "initial": _NOISE, "transition": _NOISE, "observation": _NOISE}, [[0.0], [0.0]]),
    (
        {"kind": "state_space", "initial": _NOISE, "transition": _NOISE, "observation": _SENSOR},
        [[0.0], [0.0]],
    ),
]


def warm_up() -> None:
    warm_up_distributions()
    update_cusums(np.zeros(CUSUM_COUNT), 0.0, 0, 1)
    # A shrinking count forces resampling.
    options = {"observations": [None], "particles": 200, "decay": 0.5, "min_particles": 1}
    for model, values in _CASES:
        request = ParticleRequest.model_validate({"model": model, **options})
        dynamics = compile_dynamics(request.model, is_guided=True)
        particle_set = ParticleSet.create_initial(dynamics, request.particles)
        run_particle_filter(dynamics, particle_set, Series(np.array(values)), request, Execution())
