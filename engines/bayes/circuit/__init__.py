"""Many cases in one network, by an arithmetic circuit that is evaluated and differentiated in SIMD lanes.

One forward and one backward pass give the probability of the evidence, every posterior and the derivative in every
table entry (Darwiche, 2003). Batch prediction, EM, sensitivity analysis and parameter errors all use that pass.
"""

from engines.bayes.circuit.batch import CaseBatch, plan_batch, plan_case_groups
from engines.bayes.circuit.compile_kernels import MISSING, CaseMatrix
from engines.bayes.circuit.parameter_errors import estimate_parameter_errors, has_counts
from engines.bayes.circuit.sensitivity import analyze_sensitivity
from engines.bayes.circuit.table_rows import find_table_rows

__all__ = [
    "MISSING",
    "CaseBatch",
    "CaseMatrix",
    "analyze_sensitivity",
    "estimate_parameter_errors",
    "find_table_rows",
    "has_counts",
    "plan_batch",
    "plan_case_groups",
]
