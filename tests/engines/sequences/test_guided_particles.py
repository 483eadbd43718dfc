import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from engines.core.execution import Execution
from engines.core.random import open_stream
from engines.sequences import filter_with_particles, smooth_linear_gaussian, smooth_with_particles
from engines.sequences.particles.state_space.tail_sampling import TailSampler
from schemas.sequences.kalman import KalmanRequest
from schemas.sequences.particles import ParticleRequest, ParticleSmoothRequest
from tests.engines.sequences.models import (
    convert_to_dbn_nodes,
    make_flow_observations,
    make_linear_gaussian,
    make_local_level,
    make_random_hmm,
    run_log_space_reference,
    simulate_linear_gaussian,
)
from tests.engines.sequences.rare_events import CASE_GENERATORS, compute_z_scores, make_normal

VOLATILITY = {
    "kind": "state_space",
    "initial": {"x": make_normal(0, 0.6)},
    "transition": {"x": make_normal("0.95 * x", 0.2)},
    "observation": {"y": make_normal(0, "exp(x / 2)"), "count": {"family": "poisson", "rate": "exp(x) / 3"}},
}


def run_filter(model, observations, seed=0, **options):
    return filter_with_particles(
        ParticleRequest(model=model, observations=observations, seed=seed, **options), Execution()
    )


def run_smoother(model, observations, seed=0, **options):
    request = ParticleSmoothRequest(model=model, observations=observations, seed=seed, **options)
    return smooth_with_particles(request, Execution())


def run_kalman_smoother(model, values):
    return smooth_linear_gaussian(KalmanRequest(model=model, observations=values.tolist()), Execution())


@pytest.mark.parametrize(
    ("family", "parameters", "reference"),
    [
        ("normal", {"mean": 1.0, "sd": 2.0}, stats.norm(1, 2)),
        ("lognormal", {"mean": 0.0, "sd": 0.5}, stats.lognorm(0.5)),
        ("uniform", {"low": -1.0, "high": 0.0}, stats.uniform(-1, 1)),
        ("exponential", {"rate": 4.0}, stats.expon(scale=0.25)),
        ("gamma", {"shape": 0.3, "scale": 2.0}, stats.gamma(0.3, scale=2)),
        ("weibull", {"shape": 2.0, "scale": 3.0}, stats.weibull_min(2, scale=3)),
        ("gev", {"location": 1.0, "scale": 2.0, "shape": 0.2}, stats.genextreme(-0.2, 1, 2)),
        ("poisson", {"rate": 1e-9}, stats.poisson(1e-9)),
        ("poisson", {"rate": 30.0}, stats.poisson(30)),
    ],
)
def test_tail_sampler_estimates_small_tail_probabilities(family, parameters, reference):
    log_weights = np.zeros(200_000)
    values = TailSampler(open_stream(0), log_weights, 1).draw_values(
        family, parameters, np.empty_like(log_weights)
    )
    assert np.exp(log_weights).mean() == pytest.approx(1, abs=0.005)
    for threshold in reference.isf([0.3, 1e-3, 1e-12]):
        assert np.mean(np.exp(log_weights) * (values > threshold)) == pytest.approx(
            reference.sf(threshold), rel=0.3, abs=0
        )


def test_precise_correlated_observations_match_kalman_filter():
    linear = make_linear_gaussian([[1, 1], [0, 1]], np.diag([1, 0.25]), [[1, 2], [1, -1]], 1e-6 * np.eye(2))
    model = {
        "kind": "state_space",
        "initial": {"x": make_normal(0, 10), "v": make_normal(0, 2)},
        "transition": {"x": make_normal("x + v"), "v": make_normal("v", 0.5)},
        "observation": {"a": make_normal("x + 2 * v", 1e-3), "b": make_normal("x - v", 1e-3)},
    }
    values = simulate_linear_gaussian(linear, 30, 0)
    exact = run_kalman_smoother({**linear, "initial_covariance": [[100, 0], [0, 4]]}, values)
    observations = [{"a": a, "b": b} for a, b in values.tolist()]
    result = run_filter(model, observations, keep="last")
    assert result.diagnostics.reliable
    assert abs(compute_z_scores(result, "v", exact.means[-1, 1])) < 5
    assert abs(result.log_likelihood - exact.log_likelihood) < 5 * result.log_likelihood_std_error < 0.1


def test_nonlinear_observation_keeps_both_modes():
    model = {**make_local_level(1, 3), "observation": {"flow": make_normal("level ** 2", 0.5)}}
    grid = np.linspace(-20, 20, 40_001)
    density = stats.norm.pdf(grid, 1, 3) * stats.norm.pdf(9, grid**2, 0.5)
    result = run_filter(model, make_flow_observations([9]), particles=50_000)
    assert result.diagnostics.reliable
    assert abs(compute_z_scores(result, "level", density @ grid / density.sum())) < 5


def test_parameter_that_is_invalid_only_in_the_far_tail_is_accepted():
    model = {**make_local_level(10, 1, 0.1), "observation": {"flow": make_normal(0, "sqrt(level)")}}
    assert run_filter(model, make_flow_observations([1, -4, 2])).diagnostics.reliable


@pytest.mark.slow
@pytest.mark.parametrize("make_case", CASE_GENERATORS)
def test_reliable_estimates_of_rare_events_are_within_five_standard_errors(make_case):
    reliable_count = 0
    for seed in range(100, 115):
        model, observations, variable, expected, _ = make_case(np.random.default_rng(seed))
        result = run_filter(model, observations, seed)
        if not result.diagnostics.reliable:  # Its advice is to use more particles.
            result = run_filter(model, observations, seed, particles=30_000)
        reliable_count += result.diagnostics.reliable
        assert (
            not result.diagnostics.reliable or np.abs(compute_z_scores(result, variable, expected)).max() < 5
        )
    assert reliable_count >= 5


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "bootstrap"])
def test_well_specified_nonlinear_model_is_reliable(method):
    generator, state, observations = np.random.default_rng(0), 0.0, []
    for _ in range(1_000):
        state = generator.normal(0.95 * state, 0.2)
        observations.append(
            {"y": generator.normal(0, np.exp(state / 2)), "count": generator.poisson(np.exp(state) / 3)}
        )
    assert run_filter(VOLATILITY, observations, method=method).diagnostics.advice is None


@pytest.mark.slow
def test_smoother_standard_errors_cover_95_percent():
    linear, z_scores = make_linear_gaussian([[1]], [[0.25]], [[1]], [[1]]) | {"initial_covariance": [[9]]}, []
    for seed in range(15):
        values = simulate_linear_gaussian(linear, 40, seed)
        exact = run_kalman_smoother(linear, values)
        result = run_smoother(
            make_local_level(), make_flow_observations(values[:, 0].tolist()), seed, particles=1_000
        )
        assert result.diagnostics.reliable
        assert_allclose(result.estimates["level"]["sd"], np.sqrt(exact.covariances.ravel()), rtol=0.15)
        z_scores.append(compute_z_scores(result, "level", exact.means[:, 0]))
    assert 0.92 < np.mean(np.abs(z_scores) < 1.96) < 0.99


@pytest.mark.parametrize("method", ["auto", "bootstrap"])
def test_smoother_of_discrete_model_matches_forward_backward(method):
    model, observations, logs = make_random_hmm(0, 3, 10, "categorical", missing_fraction=0.2)
    expected = run_log_space_reference(model, logs)[2]
    network = {"kind": "dbn", "nodes": convert_to_dbn_nodes(model, "state")}
    for arguments in [(model, observations), (network, [{"Y": symbol} for symbol in observations])]:
        result = run_smoother(*arguments, method=method)
        assert np.abs(compute_z_scores(result, "state", expected[:, 1])).max() < 5
