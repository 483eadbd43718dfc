"""Compile the kernels of exact inference and of decisions."""

import numpy as np

from engines.bayes import compile_network, find_most_probable_explanation
from engines.core.execution import Execution
from engines.decisions import compute_value_of_information
from engines.decisions.row_kernels import find_undominated_rows
from engines.decisions.sequential.belief_search import search_beliefs
from engines.decisions.sequential.model import Transition
from schemas.bayes.exact import ExplanationRequest
from schemas.bayes.network import Network
from schemas.decisions.solve import VpiRequest


def warm_up() -> None:
    nodes = [
        {"name": "state", "states": ["good", "bad"], "table": [0.5, 0.5]},
        {"name": "act", "kind": "decision", "states": ["yes", "no"]},
        {"name": "gain", "kind": "utility", "parents": ["act", "state"], "table": [1, -1, 0, 0]},
    ]
    network = Network.model_validate({"nodes": nodes})
    compiled, execution = compile_network(network), Execution()
    find_most_probable_explanation(compiled, ExplanationRequest(network=network), execution)
    for method in ("exact", "prior"):
        compute_value_of_information(
            compiled, VpiRequest(network=network, method=method, samples=2, seed=0), execution
        )
    weights = np.ones((1, 1, 1, 1))
    search_beliefs([Transition(weights, np.zeros((1, 1)), weights)] * 2, 1.0, execution)
    find_undominated_rows(np.zeros((1, 1)))
