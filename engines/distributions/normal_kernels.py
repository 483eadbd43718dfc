"""The normal distribution's loops over samples and particles.

Sampling is by the ziggurat method (Marsaglia and Tsang, 2000). The curve exp(−x²/2) is covered by layers of equal
area. A uniform point of a uniform layer is nearly always within the width of the layer above, and is then accepted
without evaluating the density.
"""

import math

import numpy as np

from engines.core.jit import kernel
from engines.core.random import Stream, draw_uniform, fill_uniforms
from engines.distributions.logarithms import LOG_SQRT_TWO_PI
from schemas.common.arrays import Float64Array

_LAYER_COUNT = 256
_TAIL_START = 3.6541528853610088  # The base width for which the top layer ends at the mode.
_BLOCK_SIZE = 1024  # Fits in the L1 cache.


def _compute_layer_widths() -> Float64Array:
    height = math.exp(-(_TAIL_START**2) / 2)
    area = _TAIL_START * height + math.sqrt(math.pi / 2) * math.erfc(_TAIL_START / math.sqrt(2))
    widths = [area / height, _TAIL_START]
    while len(widths) < _LAYER_COUNT:
        height += area / widths[-1]
        widths.append(math.sqrt(-2 * math.log(height)))
    return np.array([*widths, 0.0])


_WIDTHS = _compute_layer_widths()
_HEIGHTS = np.exp(-(_WIDTHS**2) / 2)


@kernel(inline="always")
def _sample_layer_point(uniform: float) -> tuple[np.uint32, float]:
    layer = np.uint32(uniform * _LAYER_COUNT)
    return layer, (2 * (uniform * _LAYER_COUNT - float(layer)) - 1) * _WIDTHS[layer]


@kernel
def _accept_or_resample(stream: Stream, layer: np.uint32, x: float) -> float:
    while abs(x) >= _WIDTHS[layer + 1]:
        if layer == 0:
            while True:
                excess = -math.log(draw_uniform(stream)) / _TAIL_START
                if excess * excess < -2 * math.log(draw_uniform(stream)):
                    return math.copysign(_TAIL_START + excess, x)
        height = _HEIGHTS[layer] + draw_uniform(stream) * (_HEIGHTS[layer + 1] - _HEIGHTS[layer])
        if height < math.exp(-x * x / 2):
            break
        layer, x = _sample_layer_point(draw_uniform(stream))
    return x


@kernel
def fill_normals(stream: Stream, out: Float64Array) -> None:
    """Fill `out`, of shape (n,), with standard normal samples from `stream`."""
    for start in range(0, len(out), _BLOCK_SIZE):
        block = out[start : start + _BLOCK_SIZE]
        fill_uniforms(stream, block)
        for index in range(len(block)):
            layer, x = _sample_layer_point(block[index])
            block[index] = x if abs(x) < _WIDTHS[layer + 1] else _accept_or_resample(stream, layer, x)


@kernel(inline="always")
def _get_broadcast(values: Float64Array, index: int) -> float:
    return float(values[0] if len(values) == 1 else values[index])


@kernel(inline="always")
def _compute_log_density(x: float, mean: float, sd: float, log_sd: float) -> float:
    z = (x - mean) / sd
    return -float(z * z / 2 + LOG_SQRT_TWO_PI + log_sd)


@kernel(fastmath={"contract"}, _nrt=False)
def add_normal_log_densities(
    x: float, means: Float64Array, sds: Float64Array, log_sds: Float64Array, totals: Float64Array
) -> None:
    """Add log N(`x`; mean, sd²) to each of `totals`, (n,). The other arrays have shape (n,) or (1,)."""
    mean, has_one_mean = means[0], len(means) == 1
    # With a test of both lengths in one loop, it would not be vectorized.
    if len(sds) == 1:
        sd, log_sd = sds[0], log_sds[0]
        for index in range(len(totals)):
            totals[index] += _compute_log_density(x, mean if has_one_mean else means[index], sd, log_sd)
    else:
        for index in range(len(totals)):
            totals[index] += _compute_log_density(
                x, mean if has_one_mean else means[index], sds[index], log_sds[index]
            )


@kernel(_nrt=False)
def sum_normal_tails(
    x: float, means: Float64Array, sds: Float64Array, weights: Float64Array
) -> tuple[float, float]:
    """Return Σ weight × P(X ≤ `x`) and Σ weight × P(X > `x`). Each array has shape (n,) or (1,)."""
    lower = upper = 0.0
    for index in range(max(len(means), len(sds), len(weights))):
        z = (x - _get_broadcast(means, index)) / _get_broadcast(sds, index)
        tail, weight = math.erfc(abs(z) / math.sqrt(2)) / 2, _get_broadcast(weights, index)
        lower += weight * (tail if z < 0 else 1 - tail)
        upper += weight * (1 - tail if z < 0 else tail)
    return lower, upper
