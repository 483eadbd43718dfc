"""Forward sampling and Gibbs, compared with pgmpy, pyAgrum and raw random numbers, and on two threads."""

import math
from functools import partial

import numpy as np

from benchmarks.networks import load_published_case, read_published_network
from benchmarks.peer_samplers import run_pgmpy, run_pyagrum
from benchmarks.timing import Row, measure_seconds
from engines.bayes.evidence import resolve_query
from engines.bayes.network import compile_network
from engines.bayes.sampling.methods.gibbs import build_small_block_gibbs_sampler
from engines.bayes.sampling.methods.importance import build_importance_sampler
from engines.bayes.sampling.posterior import Posterior
from engines.core.execution import Execution
from tests.engines.bayes.known_posteriors import compute_max_z_score, query_engine

PEERS = {
    "prior": ("MonteCarloSampling", "forward_sample"),
    "rejection": ("MonteCarloSampling", "rejection_sample"),
    "likelihood_weighting": ("WeightedSampling", "likelihood_weighted_sample"),
}
SAMPLES = 1_000_000
SWEEPS = 100_000
PEER_SECONDS = 1.0
COMPARISON = "both within sampling error of the exact posteriors"
OWN_COMPARISON = "ours within five standard errors of the exact posteriors"


def time_uniform_draw():
    """Return the seconds for one number, in an array that fits in the cache."""
    random, out = np.random.default_rng(0), np.empty(2**16, np.float32)
    return measure_seconds(lambda: random.random(dtype=np.float32, out=out), 0.2) / len(out)


def time_checked_query(network, evidence, method, samples):
    """Return the seconds and the diagnostics of a query for all marginals, after checking its result."""
    query = partial(query_engine, network, evidence=evidence, method=method, samples=samples)
    result = query()
    assert result.diagnostics.reliable
    assert compute_max_z_score(result.model_dump(), query_engine(network, evidence=evidence).posteriors) < 5
    return measure_seconds(query, 0.5), result.diagnostics


def benchmark_forward_samplers(name, network, evidence):
    compiled = compile_network(network)
    for method, (pyagrum_sampler, pgmpy_sampler) in PEERS.items():
        observed = {} if method == "prior" else evidence
        runs = [
            run_pyagrum(pyagrum_sampler, network, observed, PEER_SECONDS),
            run_pgmpy(pgmpy_sampler, network, observed, PEER_SECONDS),
        ]
        peer = min(runs, key=lambda run: run.seconds_per_sample)
        elapsed, diagnostics = time_checked_query(compiled, observed, method, SAMPLES)
        efficiency = diagnostics.effective_samples / SAMPLES if method == "likelihood_weighting" else 1
        assert peer.compute_max_error(query_engine(compiled, evidence=observed).posteriors) < 3 / math.sqrt(
            peer.samples * efficiency
        )
        # The peers count only the draws that rejection accepts.
        accepted_count = SAMPLES * (diagnostics.acceptance_rate or 1)
        yield Row(
            f"`{method}`, {name}: a sample",
            peer.peer,
            elapsed / accepted_count,
            peer.seconds_per_sample,
            min_speedup=200,
            compared=COMPARISON,
        )
        seconds_per_sample = elapsed / SAMPLES / len(compiled)
        work = f"`{method}`, {name}: a node and sample"
        yield Row(
            work,
            "numpy's float32 uniforms",
            seconds_per_sample,
            time_uniform_draw(),
            max_ratio=1,
            compared=OWN_COMPARISON,
        )


def benchmark_gibbs(name, network, evidence):
    """The second row is the sampler used at high treewidth. Both rows include the set-up."""
    compiled, execution = compile_network(network), Execution()
    peer = run_pyagrum("GibbsSampling", network, evidence, 2 * PEER_SECONDS)
    elapsed, _ = time_checked_query(compiled, evidence, "gibbs", SWEEPS)
    yield Row(
        f"`gibbs`, {name}: a sweep",
        peer.peer,
        elapsed / SWEEPS,
        peer.seconds_per_sample,
        min_speedup=50,
        compared=OWN_COMPARISON,
    )

    def run_small_block_gibbs():
        posterior = Posterior(resolve_query(compiled, evidence))
        sampler = build_small_block_gibbs_sampler(build_importance_sampler(posterior, execution), execution)
        return sampler.estimate_posterior(SWEEPS, False, 1, execution)

    estimate, expected_posteriors = (
        run_small_block_gibbs(),
        query_engine(compiled, evidence=evidence).posteriors,
    )
    expected = [
        probability for node in compiled.nodes for probability in expected_posteriors[node.name].values()
    ]
    assert (abs(estimate.probabilities - expected) <= 5 * estimate.std_errors + 1e-12).all()
    seconds_per_sample = measure_seconds(run_small_block_gibbs, 0.5) / SWEEPS
    yield Row(
        f"`gibbs` restricted to small blocks, {name}: a sweep",
        peer.peer,
        seconds_per_sample,
        peer.seconds_per_sample,
        min_speedup=50,
        compared=OWN_COMPARISON,
    )


def benchmark_threads():
    compiled = compile_network(read_published_network("hepar2"))
    evidence = load_published_case("hepar2", "likely")["evidence"]
    for method in ("likelihood_weighting", "gibbs"):
        one_thread, two_threads = (
            partial(query_engine, compiled, threads, evidence=evidence, method=method, samples=20_000_000)
            for threads in (1, 2)
        )
        assert one_thread() == two_threads()
        work = f"`{method}`, 2 × 10⁷ samples of hepar2, two threads"
        yield Row(
            work,
            "one thread",
            measure_seconds(two_threads, 2),
            measure_seconds(one_thread, 2),
            min_speedup=1.8,
            compared="identical",
        )


def generate_rows():
    for name in ("alarm", "hepar2", "andes", "pigs"):
        network, evidence = read_published_network(name), load_published_case(name, "likely")["evidence"]
        # With more evidence, the peers' rejection samplers would accept no draw.
        yield from benchmark_forward_samplers(name, network, dict(list(evidence.items())[:2]))
        yield from benchmark_gibbs(name, network, evidence)
    yield from benchmark_threads()
