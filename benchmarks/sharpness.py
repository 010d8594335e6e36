"""The whole set's λ₁ to 5% along a run, beside peers on the best uniform subset with hindsight.

A peer's Lanczos iteration gives the same values as one on our products, so its cheapest subset and
number of steps are found with ours. PyHessian is given a warm start too, though it has none.
"""

import itertools
import statistics
from collections.abc import Iterator
from functools import partial

import curvlinops
import hessian_eigenthings
import pyhessian
import torch
from hessian_eigenthings.algorithms.lanczos import lanczos_tridiagonal
from torch import Tensor

import sgd_dynamics as sgd
from benchmarks.defaults import measurements
from benchmarks.references import lanczos_steps
from benchmarks.runs import Trained
from benchmarks.timing import Row, race
from benchmarks.truth import whole_set_values
from benchmarks.workloads import BATCH_SIZE

ACCURACY, DRAWS, STEPS, SMALLEST = 0.05, 2, 10, 512
TIMED_EXAMPLES, TIMED_STEPS = 512, 3


def _errors(run: Trained, size: int, draw: int) -> Tensor:
    """(method, stage, steps): of Lanczos and of power iteration, each stage from the last."""
    chosen = sgd.SingleShuffle(len(run.x), seed=draw).order(0)[:size]
    chosen = chosen if size < len(run.x) else chosen.sort().values
    start, stages = None, []
    for stage in range(len(run.stages)):
        truth = whole_set_values(run, stage)["hessian/lambda_1"]
        data = run.x[chosen], run.y[chosen]
        objective = sgd.Objective(run.model, run.course.loss, data, batch_size=BATCH_SIZE)
        start = objective.gradient() if start is None else start
        *_, (tridiagonal, _, rows) = itertools.islice(
            lanczos_steps(sgd.Hessian(objective), start), STEPS
        )
        start = rows.T @ torch.linalg.eigh(tridiagonal)[1][:, -1].to(rows)
        ritz = [torch.linalg.eigvalsh(tridiagonal[:k, :k])[-1] for k in range(1, STEPS + 1)]
        powers = [torch.linalg.matrix_power(tridiagonal, k)[0] for k in range(STEPS)]
        quotients = [v @ tridiagonal @ v / (v @ v) for v in powers]
        stages.append(torch.tensor([ritz, quotients]) / truth - 1)
    return torch.stack(stages, dim=1)


def best_settings(run: Trained) -> list[tuple[int, int]]:
    """(examples, products) for Lanczos and for power iteration, or the most that was tried."""
    size, n = SMALLEST, len(run.x)
    while True:
        draws = []
        for draw in range(DRAWS if size < n else 1):
            compute = partial(_errors, run, size, draw)
            draws.append(run.sources.cached(f"subset-{run.name}-{size}-{draw}", compute))
            squares = torch.cat(draws, dim=1).square().mean(1)
            if squares.min() * len(draws) / DRAWS > ACCURACY**2:
                break
        met = squares <= ACCURACY**2
        if met[0].any() or size >= n:
            return [(size, 1 + int(row.int().argmax()) if row.any() else STEPS) for row in met]
        size *= 2


def _seconds_for_each(run: Trained) -> dict[str, float]:
    """Of each peer's products, for one example, at its better batch size."""
    model, loss, entrants = run.model, run.course.loss, {}
    start = torch.cat([p.detach().flatten() for p in model.parameters()])
    normalized = run.normalized
    for module in normalized:
        module.track_running_stats = False  # curvlinops fails on a layer that updates them
    model.eval = lambda: model  # PyHessian would change the mode

    def eigenthings(batches: list) -> None:
        operator = hessian_eigenthings.HessianOperator(
            model, batches, lambda m, b: loss(m(b[0]), b[1])
        )
        lanczos_tridiagonal(operator, start, TIMED_STEPS)

    def with_curvlinops(batches: list) -> None:
        parameters, options = list(model.parameters()), {"check_deterministic": False}
        operator = curvlinops.HessianLinearOperator(
            model, torch.nn.CrossEntropyLoss(), parameters, batches, **options
        )
        for _ in range(TIMED_STEPS):
            operator @ start

    def with_pyhessian(batches: list) -> None:
        hessian = pyhessian.hessian(model, loss, dataloader=batches, cuda=start.is_cuda)
        hessian.eigenvalues(maxIter=TIMED_STEPS, tol=-1)
        model.zero_grad()

    peers = {"eigenthings": eigenthings, "curvlinops": with_curvlinops, "PyHessian": with_pyhessian}
    try:
        with_curvlinops([(run.x[:BATCH_SIZE], run.y[:BATCH_SIZE])])
    except RuntimeError:  # Some layers lack the forward-mode derivative that it needs.
        del peers["curvlinops"]
    for size in [BATCH_SIZE] if normalized else [128, TIMED_EXAMPLES]:
        parts = (tensor[:TIMED_EXAMPLES].split(size) for tensor in (run.x, run.y))
        batches = list(zip(*parts, strict=True))
        entrants |= {(name, size): partial(peer, batches) for name, peer in peers.items()}
    times = race(entrants, share=0.3)
    fastest = {name: min(t.seconds for key, t in times.items() if key[0] == name) for name in peers}
    for module in normalized:
        module.track_running_stats = True
    return {name: seconds / (TIMED_EXAMPLES * TIMED_STEPS) for name, seconds in fastest.items()}


def rows(run: Trained) -> Iterator[Row]:
    (size, steps), (_, iterations) = best_settings(run)
    callbacks, seconds, squares = [sgd.callbacks.HessianEigenvalues(1)], [], []
    for seed in range(DRAWS):
        for stage, (time, record) in enumerate(measurements(run, seed, callbacks=callbacks)):
            truth = whole_set_values(run, stage)["hessian/lambda_1"]
            seconds.append(time)
            squares.append((record["hessian/lambda_1"] / truth - 1) ** 2)
    others = {
        name: each * size * (iterations if name == "PyHessian" else steps)
        for name, each in _seconds_for_each(run).items()
    }
    note = f"peers: {size} examples, {steps} steps or {iterations} iterations"
    errors = {"ours": statistics.fmean(squares) ** 0.5}
    yield Row("λ₁ to 5%", run.name, statistics.fmean(seconds), others, errors, note)
