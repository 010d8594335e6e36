"""The Hessian's trace and spectral density, beside PyHessian at equal accuracy."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import astuple
from functools import partial
from unittest import mock

import torch
from torch import Tensor

import sgd_dynamics as sgd
from benchmarks.eigenvalues import pyhessian_object
from benchmarks.timing import Row, fastest, once, race
from benchmarks.workloads import Workload
from sgd_dynamics.curvature.fisher_traces import fisher_trace
from sgd_dynamics.curvature.hessian_minus_fisher import remainder_draws
from sgd_dynamics.linalg import random_signs, stochastic_trace

TRACE_RUNS = 3
UNUSED_SEEDS = range(10_000, 10_048)
REFERENCE_PROBES = 8


def _batch_size(workload: Workload) -> int:
    workload.load(-1)

    def few_products(size: int) -> None:
        pyhessian_object(workload, size).trace(maxIter=2, tol=-1)
        workload.model.zero_grad()

    return fastest(workload.batch_sizes(), few_products)


def trace_rows(workload: Workload) -> Iterator[Row]:
    yield trace_row(workload, _batch_size(workload))


def density_rows(workload: Workload) -> Iterator[Row]:
    yield density_row(workload, _batch_size(workload))


def trace_row(workload: Workload, batch_size: int) -> Row:
    """PyHessian stops at random, so its time and error are means. That error is our `tol`."""

    def theirs(seed: int) -> float:
        torch.manual_seed(seed)
        samples = pyhessian_object(workload, batch_size).trace()
        workload.model.zero_grad()
        return statistics.mean(samples)

    truth, uncertainty = workload.sources.cached(
        f"{workload.name}-hessian-trace", partial(_reference_trace, workload)
    )
    runs = [once(partial(theirs, seed)) for seed in range(TRACE_RUNS)]
    error = statistics.mean((run.result / truth - 1) ** 2 for run in runs) ** 0.5
    sgd.Hessian(workload.objective()) @ workload.objective().theta  # checks the model, once a run
    (ours,) = race({"ours": lambda: sgd.Hessian(workload.objective()).trace(error)}).values()
    return Row(
        "Hessian trace",
        workload.name,
        ours.seconds,
        {"PyHessian": statistics.mean(run.seconds for run in runs)},
        {"ours": abs(ours.result.value / truth - 1), "PyHessian": error},
        f"our standard error {ours.result.stderr / truth:.1%}, "
        f"the reference's {uncertainty / truth:.1%}",
    )


def _reference_trace(workload: Workload) -> tuple[float, float]:
    """The more precise of two long runs that share only the objective, and that must agree."""
    objective = workload.objective()
    plain = stochastic_trace(sgd.Hessian(objective), 0.005, max_products=48)
    split, draws = (
        fisher_trace(objective, fisher=True).total,
        remainder_draws(objective, UNUSED_SEEDS),
    )
    if draws is not None:
        rest = draws.sum(1)
        stderr = math.hypot(split.stderr, float(rest.std()) / len(rest) ** 0.5)
        split = sgd.Estimate(split.value + float(rest.mean()), stderr)
    if abs(plain.value - split.value) > 4 * math.hypot(plain.stderr, split.stderr):
        raise RuntimeError(f"The references for {workload.name} differ: {plain} and {split}.")
    return astuple(min(plain, split, key=lambda estimate: estimate.stderr))


def density_row(workload: Workload, batch_size: int) -> Row:
    """Both start from one probe. The error is the L1 distance of the curves at 1% resolution.

    PyHessian runs at its default of 100 steps, and at the number that our stopping rule chose.
    """

    def many_probes() -> tuple[Tensor, Tensor, float]:
        density = sgd.Hessian(workload.objective()).density(probes=REFERENCE_PROBES, seed=1)
        return density.grid(), density.curve(density.grid())[0], density.width

    def ours() -> tuple[Tensor, Tensor]:
        density = sgd.Hessian(workload.objective()).density()
        return density.nodes, density.weights

    def error(nodes: Tensor, weights: Tensor) -> float:
        kernels = torch.distributions.Normal(nodes.to(grid), width).log_prob(grid[:, None]).exp()
        return float(torch.trapezoid((kernels @ weights.to(grid) - truth).abs(), grid))

    grid, truth, width = workload.sources.cached(f"{workload.name}-density", many_probes)
    steps = sgd.Hessian(workload.objective()).density().products
    theirs = partial(_pyhessian_density, workload, batch_size)
    times = race(
        {
            "ours": ours,
            "PyHessian": partial(theirs, 100),
            "PyHessian at our steps": partial(theirs, steps),
        }
    )
    errors = {name: error(*timed.result) for name, timed in times.items()}
    seconds = {name: timed.seconds for name, timed in times.items()}
    return Row(
        "Hessian density", workload.name, seconds.pop("ours"), seconds, errors, f"{steps} steps"
    )


def _pyhessian_density(workload: Workload, batch_size: int, steps: int) -> tuple[Tensor, Tensor]:
    """It calls `torch.eig`, which PyTorch has removed."""

    def eig(matrix: Tensor, eigenvectors: bool) -> tuple[Tensor, Tensor]:
        values, vectors = torch.linalg.eigh(matrix)
        return values[:, None], vectors

    sizes = [parameter.numel() for parameter in workload.model.parameters()]
    generator = torch.Generator(workload.x.device).manual_seed(0)
    probe = iter(random_signs((sum(sizes),), workload.x, generator).split(sizes))
    with (
        mock.patch.object(torch, "eig", eig, create=True),
        mock.patch.object(torch, "randint_like", lambda like, **_: next(probe).view(like.shape)),
    ):
        nodes, weights = pyhessian_object(workload, batch_size).density(iter=steps)
    workload.model.zero_grad()
    return torch.tensor(nodes[0]), torch.tensor(weights[0])
