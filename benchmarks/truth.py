"""The default keys on all the training data, by plain Lanczos iteration and exact sums."""

import torch
from torch import Tensor

import sgd_dynamics as sgd
from benchmarks.references import K, lanczos
from benchmarks.runs import Trained
from benchmarks.workloads import BATCH_SIZE
from sgd_dynamics.stability import Proposition8, batch_variance_factor, read_update

# Residuals over values. A value that stands apart errs by about their square.
RESIDUAL = 0.04
MATRICES = {"covariance": sgd.GradientCovariance, "hessian": sgd.Hessian}


def sharpness_matrix(run: Trained, objective: sgd.Objective) -> object:
    """The Hessian, with Adam's preconditioner where the run has one."""
    update = read_update(run.optimizer, list(run.model.parameters()), objective.theta)
    hessian = sgd.Hessian(objective)
    return hessian if update.scale is None else hessian.scaled(update.scale)


def whole_set_values(run: Trained, stage: int) -> dict[str, float]:
    run.load(stage)
    values = run.sources.cached(f"truth-{run.name}-{stage}", lambda: _solve(run))
    if run.normalized:  # There a sample's errors are far larger than those of plain Lanczos.
        return values
    return values | run.sources.cached(f"top-{run.name}-{stage}", lambda: _searched(run))


def _objective(run: Trained) -> sgd.Objective:
    return sgd.Objective(run.model, run.course.loss, (run.x, run.y), batch_size=BATCH_SIZE)


def _searched(run: Trained) -> dict[str, float]:
    """Plain Lanczos iteration may take two close eigenvalues for one, so these are searched for."""
    objective = _objective(run)
    return {
        f"{name}/lambda_{rank}": value
        for name, matrix in MATRICES.items()
        for rank, value in enumerate(matrix(objective).top(K, tol=0.01).values.tolist(), start=1)
    }


def _solve(run: Trained) -> dict[str, float]:
    objective = _objective(run)
    update = read_update(run.optimizer, list(run.model.parameters()), objective.theta)
    norm, moment = float(objective.gradient().norm()), sgd.EmpiricalFisher(objective).trace().value
    values = {
        "probe/loss": float(objective.loss()),
        "probe/gradient_norm": norm,
        "fisher/trace": sgd.Fisher(objective).trace(0.015).value,
        "empirical_fisher/trace": moment,
        "covariance/trace": moment - norm**2,
    }
    signs = torch.randn(objective.n, generator=torch.Generator().manual_seed(0))
    start = objective.gradient(signs.to(objective.theta))
    for name, matrix in MATRICES.items():
        _, top, vectors = lanczos(matrix(objective), start, residual=RESIDUAL)
        values |= {f"{name}/lambda_{rank + 1}": float(top[rank]) for rank in range(K)}
    values["stability/sharpness"] = float(top[0])
    if update.scale is not None:
        scaled = lanczos(sharpness_matrix(run, objective), start, residual=RESIDUAL, k=1)
        return values | {"stability/sharpness": float(scaled[1][0])}
    return values | _criteria(objective, update, top.tolist(), vectors, norm)


def _criteria(
    objective: sgd.Objective, update: object, top: list[float], vectors: Tensor, norm: float
) -> dict[str, float]:
    own, cross = objective.curvatures(vectors[:, 0], vectors[:, :2]).T
    slopes, n = objective.slopes(vectors[:, 1]), objective.n
    u = abs(float(2 * ((slopes - slopes.mean()) * cross).mean()))
    point = Proposition8(top[0], top[1], norm, u, update.rate, n // BATCH_SIZE, n)
    names = ("u", "alpha", "ratio", "locality")
    values = {f"prop8/{name}": getattr(point, name) for name in names}
    curvatures, squares = objective.batch_curvatures(BATCH_SIZE)
    values["stability/batch_sharpness"] = float((curvatures / squares).mean())
    if update.kind == "plain":
        variance = float(own.var(correction=0)) * batch_variance_factor(n, BATCH_SIZE)
        values["stability/break_even"] = update.rate * (top[0] + variance / top[0]) / 2
    return values
