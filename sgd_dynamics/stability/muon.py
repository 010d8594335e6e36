"""How Muon's step answers a small change of its momentum."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor


def jacobian_product(momentum: Tensor, group: Mapping[str, Any], change: Tensor) -> Tensor:
    """s·J·change, with J the Jacobian of the Newton–Schulz map at `momentum`, both (rows, columns).

    The map divides X by ‖X‖ and then repeats X ← aX + (bA + cA²)X with A = XXᵀ. s is the factor by
    which Muon scales its rate for this shape.
    """
    if momentum.ndim > 2:  # A kernel counts as a matrix with a row for each output channel.
        return jacobian_product(momentum.flatten(1), group, change.flatten(1)).reshape(change.shape)
    tall = momentum.shape[0] > momentum.shape[1]
    x, dx = (matrix.T if tall else matrix for matrix in (momentum.to(change), change))
    norm = x.norm()
    if norm > group["eps"]:
        x = x / norm
        dx = (dx - x * (x * dx).sum()) / norm
    else:
        x, dx = x / group["eps"], dx / group["eps"]
    a, b, c = group["ns_coefficients"]
    for _ in range(group["ns_steps"]):
        gram, half = x @ x.T, dx @ x.T
        d_gram = half + half.T
        cross = d_gram @ gram
        mix, d_mix = b * gram + c * gram @ gram, b * d_gram + c * (cross + cross.T)
        x, dx = a * x + mix @ x, a * dx + d_mix @ x + mix @ dx
    return _shape_factor(group["adjust_lr_fn"], *momentum.shape) * (dx.T if tall else dx)


def _shape_factor(name: str | None, rows: int, columns: int) -> float:
    original = math.sqrt(max(1, rows / columns))
    return {
        None: original,
        "original": original,
        "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns)),
        "spectral_unclamped": math.sqrt(rows / columns),
    }[name]
