"""Sharpness under an optimizer whose preconditioner is an operator, such as Muon."""

import math
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.callbacks.context import START, Context
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.linalg.arnoldi import rightmost
from sgd_dynamics.seeds import torch_generator
from sgd_dynamics.stability.events import FIXED_SUBSET

_START = START + "operator"
EXACT_TOL, SUBSET_TOL = 1e-3, 1e-2


def operator_sharpness(context: Context) -> dict[str, Any]:
    """The stability/* values for the top real eigenvalue of J·S(H + W)S."""
    update = context.update
    assert update is not None and update.operator is not None
    operator, matrix = update.operator, context.preconditioned_hessian
    tol = SUBSET_TOL if context.subset_factor else EXACT_TOL
    pair = rightmost(lambda block: operator(matrix @ block), _start(context), tol)
    value, vector = float(pair.values[0]), pair.vectors
    if math.isfinite(value):
        context.state[_START] = vector
    stderr = 0.0
    if context.subset_factor:
        move = vector if update.scale is None else update.scale[:, None] * vector
        stderr = _stderr(context, value, move, float(vector[:, 0] @ (matrix @ vector)[:, 0]))
    threshold = update.threshold
    ratio = Estimate(value / threshold, stderr / threshold) if threshold > 0 else None
    return {
        "stability/sharpness": Estimate(value, stderr),
        "stability/threshold": threshold if math.isfinite(threshold) else None,
        "stability/ratio": ratio,
        FIXED_SUBSET: True if context.setting.fresh and context.subset_factor else None,
        "stability/left_out": update.left_out,
        "stability/converged": pair.converged and not context.objective.flaw,
    }


def _start(context: Context) -> Tensor:
    """The last eigenvector, with as much noise again: the operator turns quickly."""
    theta = context.objective.theta
    start = torch.randn(len(theta), generator=torch_generator(0, context.step)).to(theta)
    start /= start.norm()
    earlier = context.state.get(_START)
    if earlier is not None and len(earlier) == len(theta):
        start += earlier[:, 0].to(theta)
    return start


def _stderr(context: Context, value: float, move: Tensor, curvature: float) -> float:
    """To first order δλ/λ = vᵀδHv/vᵀHv, since J is symmetric but for one rank in each matrix."""
    if not (context.objective.separable and curvature):
        return math.nan
    return abs(value / curvature) * context.stderr(context.objective.curvatures(move, move)[:, 0])
