import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats

from engines.core.execution import Execution
from engines.sequences import filter_linear_gaussian, fit_linear_gaussian_model, smooth_linear_gaussian
from engines.sequences.kalman.kalman_filter import KalmanState, compile_system, run_kalman_filter
from engines.sequences.kalman.likelihood_kernels import compute_univariate_log_likelihood
from schemas.errors import ImpossibleEvidenceError, InvalidRequestError
from schemas.sequences.kalman import KalmanFitRequest, KalmanRequest, LinearGaussianModel
from schemas.sequences.observations import Series
from tests.engines.sequences.models import make_linear_gaussian, simulate_linear_gaussian

LEVEL = make_linear_gaussian([[1]], [[0.25]], [[1]], [[1]])
VELOCITY = make_linear_gaussian([[1, 1], [0, 1]], [[0.1, 0], [0, 0.01]], [[1, 0]], [[1]])


def convert_to_json(values):
    return np.where(np.isnan(values), None, values).tolist()


def run_filter(model, values, **options):
    request = KalmanRequest(model=model, observations=convert_to_json(values), **options)
    return filter_linear_gaussian(request, Execution())


def run_smoother(model, values, **options):
    request = KalmanRequest(model=model, observations=convert_to_json(values), **options)
    return smooth_linear_gaussian(request, Execution())


def run_fit(values, **options):
    return fit_linear_gaussian_model(
        KalmanFitRequest(observations=convert_to_json(values), **options), Execution()
    )


def condition_joint_gaussian(model, values, inputs):
    """Return the log-likelihood, means and covariances by generalized least squares over all steps at once."""
    transition, observation = np.array(model["transition_matrix"]), np.array(model["observation_matrix"])
    step_count, n = len(values), len(transition)
    propagation = np.linalg.inv(np.eye(step_count * n) - np.kron(np.eye(step_count, k=-1), transition))
    noises = [
        model.get("initial_covariance", np.zeros((n, n))),
        *[model["transition_covariance"]] * (step_count - 1),
    ]
    mean = propagation @ np.concatenate([model.get("initial_mean", np.zeros(n)), *inputs[1:]])
    covariance = propagation @ linalg.block_diag(*noises) @ propagation.T
    observed = ~np.isnan(values.ravel())
    design = np.kron(np.eye(step_count), observation)[observed]
    noise = np.kron(np.eye(step_count), model["observation_covariance"])[np.ix_(observed, observed)]
    residuals, marginal = values.ravel()[observed] - design @ mean, design @ covariance @ design.T + noise
    gain = np.linalg.solve(marginal, design @ covariance).T
    mean, covariance, log_likelihood = mean + gain @ residuals, covariance - gain @ design @ covariance, 0.0
    if "initial_covariance" not in model:
        regressors = design @ propagation[:, :n]
        information = regressors.T @ np.linalg.solve(marginal, regressors)
        start = np.linalg.solve(information, regressors.T @ np.linalg.solve(marginal, residuals))
        effect = propagation[:, :n] - gain @ regressors
        mean, covariance = mean + effect @ start, covariance + effect @ np.linalg.solve(information, effect.T)
        residuals = residuals - regressors @ start
        log_likelihood = (n * np.log(2 * np.pi) - np.linalg.slogdet(information)[1]) / 2
    log_likelihood += stats.multivariate_normal(cov=marginal).logpdf(residuals)
    blocks = [covariance[step * n : (step + 1) * n, step * n : (step + 1) * n] for step in range(step_count)]
    return log_likelihood, mean.reshape(-1, n), np.array(blocks)


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_filter_smoother_and_forecast_match_joint_gaussian(seed, n, p, is_diffuse):
    generator = np.random.default_rng(seed)
    noise_root, sensor_root = (
        generator.normal(size=(n, generator.integers(n + 1))),
        generator.normal(size=(p, p + 2)),
    )
    transition = np.linalg.qr(generator.normal(size=(n, n)))[0] * generator.uniform(0.8, 1.1)
    model = make_linear_gaussian(
        transition, noise_root @ noise_root.T, generator.normal(size=(p, n)), sensor_root @ sensor_root.T
    )
    model["control_matrix"] = generator.normal(size=(n, 2)).tolist()
    if not is_diffuse:
        root = generator.normal(size=(n, n))
        model |= {
            "initial_mean": generator.normal(size=n).tolist(),
            "initial_covariance": (root @ root.T).tolist(),
        }
    values = np.where(generator.random((16, p)) < 0.3, np.nan, generator.normal(size=(16, p)))
    values[8:12], values[14:] = generator.normal(size=(4, p)), np.nan
    controls = generator.normal(size=(16, 2))
    inputs = controls @ np.transpose(model["control_matrix"])
    log_likelihood, means, covariances = condition_joint_gaussian(model, values, inputs)

    smoothed = run_smoother(model, values[:14], controls=controls.tolist(), forecast=2)
    assert smoothed.log_likelihood == pytest.approx(log_likelihood, abs=1e-6)
    assert_allclose([*smoothed.means, *smoothed.forecast.means], means, rtol=1e-6, atol=1e-7)
    assert_allclose(
        [*smoothed.covariances, *smoothed.forecast.covariances], covariances, rtol=1e-6, atol=1e-7
    )
    observation = np.array(model["observation_matrix"])
    expected = observation @ covariances[14:] @ observation.T + model["observation_covariance"]
    assert_allclose(smoothed.forecast.observation_covariances, expected, rtol=1e-6, atol=1e-7)
    filtered = run_filter(model, values, controls=controls.tolist())
    _, means, covariances = condition_joint_gaussian(model, values[:12], inputs[:12])
    assert_allclose(filtered.means[11], means[11], rtol=1e-6, atol=1e-7)
    assert_allclose(filtered.covariances[11], covariances[11], rtol=1e-6, atol=1e-7)


def test_undetermined_entries_are_nan_until_the_diffuse_start_ends():
    result = run_filter(VELOCITY, np.array([np.nan, 3, 5]))
    assert_allclose(result.means, [[np.nan, np.nan], [3, np.nan], [5, 2]])
    assert_allclose(result.covariances[1], [[1, np.nan], [np.nan, np.nan]])
    assert result.diagnostics.reliable


def test_unobservable_diffuse_state_is_reported():
    model = {**VELOCITY, "observation_matrix": [[0, 1]]}
    assert "not observable" in run_filter(model, np.zeros(9)).diagnostics.advice
    with pytest.raises(InvalidRequestError, match="1 of the 2 directions"):
        run_smoother(model, np.zeros(9))


def test_diffuse_start_is_invariant_to_state_units():
    values = simulate_linear_gaussian(VELOCITY, 20, 0)
    rescaled = make_linear_gaussian([[1, 1e-12], [0, 1]], [[0.1, 0], [0, 1e22]], [[1, 0]], [[1]])
    assert_allclose(run_smoother(rescaled, values).means * [1, 1e-12], run_smoother(VELOCITY, values).means)


@pytest.mark.slow
@pytest.mark.parametrize("run_engine", [run_filter, run_smoother])
def test_covariances_stay_positive_definite_with_precise_sensor(run_engine):
    model = make_linear_gaussian([[1, 1], [0, 1]], np.zeros((2, 2)), [[1, 0]], [[1e-12]])
    step_count = 1_000_000
    result = run_engine({**model, "initial_covariance": np.eye(2) * 1e12}, np.arange(step_count) / 1024)
    assert (np.linalg.det(result.covariances) > 0).all()
    # Without process noise, the last state is that of a straight-line regression.
    assert_allclose(
        result.covariances[-1].diagonal(), [4e-12 / step_count, 12e-12 / step_count**3], rtol=1e-5
    )


def test_noiseless_model_rejects_inconsistent_observation():
    model = make_linear_gaussian([[1]], [[0]], [[1]], [[0]])
    assert run_filter(model, np.array([2.0, 2.0])).means.tolist() == [[2], [2]]
    with pytest.raises(ImpossibleEvidenceError, match="step 2 "):
        run_filter(model, np.array([2.0, 2.0, 3.0]))


def test_unstable_model_is_rejected():
    with pytest.raises(InvalidRequestError, match="overflows"):
        run_filter({**LEVEL, "transition_matrix": [[10]]}, np.ones(3), forecast=1000)


def test_innovation_tests_rarely_reject_correct_model():
    results = [run_filter(VELOCITY, simulate_linear_gaussian(VELOCITY, 100, seed)) for seed in range(200)]
    assert sum(not result.diagnostics.reliable for result in results) <= 6


@pytest.mark.parametrize(
    ("distort", "message"),
    [
        (lambda values: 3 * values, "too small"),
        (lambda values: values / 3, "too large"),
        (lambda values: values + 2 * np.sin(np.arange(300) / 2)[:, None], "autocorrelated"),
        (lambda values: values + 9 * (np.arange(300) == 70)[:, None], "step 70 "),
    ],
)
def test_innovation_tests_name_the_misfit(distort, message):
    assert message in run_filter(LEVEL, distort(simulate_linear_gaussian(LEVEL, 300, 0))).diagnostics.advice


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_structural_fit_reaches_statsmodels_likelihood(seed):
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    generator = np.random.default_rng(seed)
    slope, level, noise = generator.normal(size=(3, 120)) * generator.choice([0, 0.03, 0.3, 1], (3, 1))
    values = (
        np.cumsum(np.cumsum(slope) + level)
        + noise
        + np.resize([3, 1, -2, -2], 120)
        + generator.normal(0, 0.1, 120)
    )
    result = run_fit(values, components=["level", "trend", "seasonal"], period=4)
    peer = UnobservedComponents(values, "local linear trend", seasonal=4, use_exact_diffuse=True)
    assert result.converged
    assert peer.loglike(list(vars(result.variances).values())) >= peer.fit(disp=False, maxiter=200).llf - 1e-4


@pytest.mark.slow
def test_variance_standard_errors_cover_95_percent():
    z_scores = []
    for seed in range(150):
        result = run_fit(simulate_linear_gaussian(LEVEL, 600, seed), components=["level"])
        z_scores.append((result.variances.level - 0.25) / result.std_errors.level)
        z_scores.append((result.variances.observation - 1) / result.std_errors.observation)
    assert 0.91 < np.mean(np.abs(z_scores) < 1.96) < 0.98


def test_fit_is_invariant_to_units_and_origin():
    values = simulate_linear_gaussian(LEVEL, 100, 0)
    unscaled_fit, scaled_fit = (
        run_fit(series, components=["level"]) for series in (values, 1e9 + 1e5 * values)
    )
    assert scaled_fit.variances.level == pytest.approx(1e10 * unscaled_fit.variances.level, rel=1e-4)


def test_fit_of_noiseless_autoregression_matches_least_squares():
    model = make_linear_gaussian([[0.7]], [[4]], [[1]], [[0]])
    values = simulate_linear_gaussian(model, 300, 0)[:, 0]
    slope = values[1:] @ values[:-1] / (values[:-1] @ values[:-1])
    start = {**model, "transition_matrix": [[0.1]], "transition_covariance": [[1000]]}
    result = run_fit(values, model=start, fixed=["observation_matrix"])
    assert result.converged
    assert result.model.transition_matrix.item() == pytest.approx(slope, abs=1e-5)
    assert result.model.transition_covariance.item() == pytest.approx(
        np.mean((values[1:] - slope * values[:-1]) ** 2), rel=1e-4
    )
    assert result.model.observation_covariance.item() == 0


def test_fit_of_full_covariance_matches_sample_covariance():
    model = make_linear_gaussian(np.eye(2), [[4, -1], [-1, 1]], np.eye(2), np.zeros((2, 2)))
    values = simulate_linear_gaussian(model, 200, 0)
    result, differences = (
        run_fit(values, model={**model, "transition_covariance": [[1, 0.1], [0.1, 1]]}),
        np.diff(values, axis=0),
    )
    assert result.converged
    assert_allclose(result.model.transition_covariance, differences.T @ differences / 199, rtol=1e-4)


def test_fit_reports_unidentified_parameters():
    values = simulate_linear_gaussian(LEVEL, 200, 0)
    two_walks = make_linear_gaussian(np.eye(2), np.eye(2), [[1, 1]], [[1]])
    for options in [{"model": two_walks}, {"model": LEVEL, "fixed": []}]:
        result = run_fit(values, **options)
        assert not result.converged
        assert "not identified" in result.advice
        assert "transition_covariance[0][0]" in result.advice


@pytest.mark.parametrize(
    ("values", "message"),
    [(np.full(50, 7.0), "constant"), (np.arange(50) / 7, "exactly"), (np.array([1.0, 3, 2, 5]), "only 2")],
)
def test_fit_rejects_uninformative_series(values, message):
    with pytest.raises(InvalidRequestError, match=message):
        run_fit(values, components=["trend"])


def test_covariance_form_matches_joint_gaussian_across_steady_state_and_missing_values():
    model = {
        **VELOCITY,
        "transition_covariance": [[1, 0.5], [0.5, 1]],
        "transition_matrix": [[0.9, 1], [0, 0.5]],
    }
    values = simulate_linear_gaussian(model, 150, 0)
    values[[0, 60, 61, 120]] = np.nan
    expected = condition_joint_gaussian(
        {**model, "initial_covariance": np.eye(2)}, values, np.zeros((150, 2))
    )[0]
    system = compile_system(LinearGaussianModel(**model))
    assert compute_univariate_log_likelihood(
        system, values[1:], np.zeros(2), np.eye(2), np.empty((149, 1))
    ) == pytest.approx(expected, abs=1e-9)


def simulate_two_sensors():
    """Each run of equal missing patterns is long enough for the covariance to converge."""
    model = make_linear_gaussian(
        [[0.9, 1], [0, 0.5]], [[1, 0.2], [0.2, 2]], [[1, 0], [1, 1]], [[1, 0.3], [0.3, 1]]
    )
    values = np.random.default_rng(0).normal(size=(260, 2))
    values[70], values[130:200, 1] = np.nan, np.nan
    return model, values


def test_smoother_matches_joint_gaussian_across_steady_states():
    model, values = simulate_two_sensors()
    log_likelihood, means, covariances = condition_joint_gaussian(model, values, np.zeros((len(values), 2)))
    result = run_smoother(model, values)
    assert_allclose(result.log_likelihood, log_likelihood, rtol=1e-12)
    assert_allclose(result.means, means, atol=1e-10)
    assert_allclose(result.covariances, covariances, atol=1e-10)


def test_filter_in_steady_state_is_independent_of_chunking():
    fields, values = simulate_two_sensors()
    model = LinearGaussianModel(**fields)
    expected, state = run_filter(fields, values), KalmanState.create_initial(model)
    for step, row in enumerate(values):
        result = run_kalman_filter(model, state, Series(row[None]), "last", 0, Execution())
        assert_array_equal(result.means[0], expected.means[step])
    assert result.log_likelihood == expected.log_likelihood
