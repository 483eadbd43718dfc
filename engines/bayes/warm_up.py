"""Compile the samplers' kernels."""

from itertools import combinations

from engines.bayes.evidence import resolve_query
from engines.bayes.network import compile_network
from engines.bayes.sampling.methods.bucket_plan import Budget
from engines.bayes.sampling.methods.importance import build_importance_sampler
from engines.bayes.sampling.posterior import Posterior
from engines.bayes.sampling.rows import plan_sample
from engines.core.execution import Execution
from schemas.bayes.network import Network
from schemas.bayes.queries import SampleRequest


def warm_up() -> None:
    cause = {"name": "cause", "states": ["yes", "no"], "table": [0.5, 0.5]}
    effect = {**cause, "name": "effect", "parents": ["cause"], "table": [[0.5, 0.5], [0.2, 0.8]]}
    network, execution = Network.model_validate({"nodes": [cause, effect]}), Execution()
    for method in ("gibbs", "importance"):
        request = SampleRequest(network=network, evidence={"effect": "yes"}, method=method, samples=1, seed=0)
        list(plan_sample(compile_network(network), request, execution).iterate_csv(execution))
    # A complete graph exceeds a budget of zero, which splits its buckets.
    names = list("abcdefgh")
    effects = [
        {**effect, "name": "".join(pair), "parents": pair, "table": [[0.5, 0.5]] * 4}
        for pair in combinations(names, 2)
    ]
    dense = Network.model_validate({"nodes": [*({**cause, "name": name} for name in names), *effects]})
    query = resolve_query(compile_network(dense), dict.fromkeys(map("".join, combinations(names, 2)), "yes"))
    build_importance_sampler(Posterior(query), execution, Budget(0, 0))
