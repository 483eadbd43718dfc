"""The most probable explanation (MPE) of the evidence, and the marginal MAP of some targets."""

import numpy as np

from engines.bayes.evidence import (
    UNOBSERVED,
    check_decision_effects,
    get_default_targets,
    resolve_evidence,
    resolve_nodes,
)
from engines.bayes.exact.inference import get_network_order
from engines.bayes.exact.marginal_map import solve_marginal_map
from engines.bayes.factors import build_factors
from engines.bayes.network import CompiledNetwork
from engines.core.execution import Execution
from schemas.bayes.exact import MAX_EXACT_WORK, MAX_MESSAGE_ENTRIES, ExplanationRequest, ExplanationResult
from schemas.errors import TooLargeError


def find_most_probable_explanation(
    network: CompiledNetwork, request: ExplanationRequest, execution: Execution
) -> ExplanationResult:
    """Return the states x of the targets of `request` that maximize P(x, evidence) in `network`.

    By default the targets are the unobserved chance nodes that depend on no open decision.
    """
    resolved = resolve_evidence(network, request.evidence)
    if request.targets is None:
        targets = get_default_targets(network, resolved)
        targets = targets[resolved.observed[targets] == UNOBSERVED]
    else:
        targets = resolve_nodes(network, resolved, request.targets, "targets")
    check_decision_effects(network, resolved, targets)
    factors = build_factors(network, resolved)
    factors = factors.select_factors(np.flatnonzero(factors.find_relevant_factors(targets)))
    is_target = network.build_mask(targets)
    # Any order is valid where no variable is summed.
    default_order = get_network_order(network) if is_target[factors.scopes.items].all() else None
    assignment = solve_marginal_map(factors, is_target, execution, default_order)
    if assignment is None:
        raise TooLargeError(
            f"The {len(targets):,} targets depend on one another through too many unobserved nodes: finding their "
            f"most probable states exactly exceeds the limit of {MAX_EXACT_WORK:,} multiplications or "
            f"{MAX_MESSAGE_ENTRIES:,} stored numbers. Observe more nodes, name fewer targets, "
            "or get each node's posterior from /v1/bayes/query."
        )
    states = np.where(resolved.observed == UNOBSERVED, assignment.states, resolved.observed).tolist()
    return ExplanationResult.model_construct(
        states={
            network.nodes[node].name: network.nodes[node].states[states[node]] for node in targets.tolist()
        },
        log_probability=assignment.log_value + resolved.log_scale,
    )
