"""The top five eigenvalues of the Hessian and of the gradient covariance, beside the peers."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import curvlinops
import hessian_eigenthings
import pyhessian
import torch
import torch.nn.functional as F
from hessian_eigenthings.algorithms.lanczos import lanczos_tridiagonal
from scipy.linalg import eigvalsh_tridiagonal
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

import sgd_dynamics as sgd
from benchmarks import references
from benchmarks.references import K, Problem
from benchmarks.timing import Row, fastest, once, race
from benchmarks.workloads import BATCH_SIZE, Workload


def random_start(workload: Workload) -> Tensor:
    size = sum(p.numel() for p in workload.model.parameters())
    return torch.randn(size, generator=torch.Generator().manual_seed(0)).to(workload.x.device)


def problems(workload: Workload, matrix: type, warm: bool) -> list[Problem]:
    """The last checkpoint from a random start; then, if `warm`, each from the one before."""

    def compute() -> list[tuple[Tensor, ...]]:
        cold, found, vectors = random_start(workload), [], None
        for checkpoint in range(len(workload.checkpoints))[0 if warm else -1 :]:
            workload.load(checkpoint)
            operator = matrix(workload.objective())
            tridiagonal, truth, latest = references.lanczos(operator, cold)
            if vectors is not None:
                start = vectors.sum(1)
                found.append((start, references.lanczos(operator, start)[0], truth))
            vectors = latest
        return [(cold, tridiagonal, truth), *found]

    stored = workload.sources.cached(f"{workload.name}-{matrix.__name__}", compute)
    return [Problem(*problem) for problem in stored]


def curvlinops_operator(workload: Workload, kind: type, batch_size: int) -> object:
    model, batches = workload.model, workload.batches(batch_size)
    options = {"check_deterministic": False, "num_data": len(workload.x)}
    return kind(model, nn.CrossEntropyLoss(), list(model.parameters()), batches, **options)


def _curvlinops_runs(workload: Workload, kind: type) -> bool:
    """Some layers lack the forward-mode derivative that it needs."""
    try:
        curvlinops_operator(workload, kind, BATCH_SIZE) @ random_start(workload)
    except RuntimeError as error:
        print(f"curvlinops fails on {workload.name}: {str(error)[:100]}", file=sys.stderr)
        return False
    return True


def with_arpack(workload: Workload, kind: type, size: int, settings: dict, start: Tensor) -> object:
    operator = curvlinops_operator(workload, kind, size).to_scipy()
    with threadpool_limits(1, "blas"):  # SciPy's idle threads would compete with PyTorch's
        return references.arpack(operator, start.cpu().numpy(), settings)


def with_eigenthings(workload: Workload, batch_size: int, steps: int, start: Tensor) -> object:
    """Its `lanczos` takes no start, so this calls the function beneath it."""
    operator = hessian_eigenthings.HessianOperator(
        workload.model, workload.batches(batch_size), lambda m, b: F.cross_entropy(m(b[0]), b[1])
    )
    run = lanczos_tridiagonal(operator, start, steps)
    return eigvalsh_tridiagonal(run.alphas.cpu().numpy(), run.betas.cpu().numpy())


def pyhessian_object(workload: Workload, batch_size: int) -> object:
    """On one batch it keeps its graph. It is stopped from changing the model's mode."""
    batches = workload.batches(batch_size)
    data = {"data": batches[0]} if len(batches) == 1 else {"dataloader": batches}
    with mock.patch.object(workload.model, "eval", lambda: workload.model):
        return pyhessian.hessian(workload.model, F.cross_entropy, cuda=workload.x.is_cuda, **data)


def with_pyhessian(workload: Workload, batch_size: int, **options: float) -> list[float]:
    torch.manual_seed(0)
    values = pyhessian_object(workload, batch_size).eigenvalues(top_n=K, **options)[0]
    workload.model.zero_grad()
    return values


def _hessian_entrants(workload: Workload, size: int, tasks: list[Problem]) -> dict[str, Callable]:
    settings = references.best_arpack_settings(tasks)
    kind = curvlinops.HessianLinearOperator
    entrants = {
        "curvlinops": partial(with_arpack, workload, kind, size, settings),
        "eigenthings": partial(
            with_eigenthings, workload, size, references.fewest_lanczos_steps(tasks)
        ),
    }
    if not _curvlinops_runs(workload, kind):
        del entrants["curvlinops"]
    return entrants


def _row(work: str, workload: Workload, entrants: dict, tasks: list[Problem]) -> Row:
    """Mean seconds and worst error over the last checkpoints, one for each task."""
    seconds, errors = dict.fromkeys(entrants, 0.0), dict.fromkeys(entrants, 0.0)
    for checkpoint, task in enumerate(tasks, start=-len(tasks)):
        workload.load(checkpoint)
        results = race({name: partial(solve, task.start) for name, solve in entrants.items()})
        for name, (time, values) in results.items():
            seconds[name] += time / len(tasks)
            errors[name] = max(errors[name], task.error(values))
    return Row(work, workload.name, seconds.pop("ours"), seconds, errors)


def hessian_rows(workload: Workload) -> Iterator[Row]:
    _, *warm = problems(workload, sgd.Hessian, warm=True)
    size = fastest(
        workload.batch_sizes(), lambda s: with_eigenthings(workload, s, 2, warm[0].start)
    )
    products = []

    def ours(start: Tensor | None) -> Tensor:
        pairs = sgd.Hessian(workload.objective()).top(K, start)
        products.append(pairs.products)
        return pairs.values

    ours(warm[0].start)  # A run's first measurement also checks the model.
    entrants = {"ours": ours, **_hessian_entrants(workload, size, warm)}
    row = _row("Hessian top 5 to 1e-3", workload, entrants, warm)
    row.note = f"{products[-1]} products to eigenthings' {references.fewest_lanczos_steps(warm)}"
    yield row


def covariance_rows(workload: Workload) -> Iterator[Row]:
    """With batch norm on its running statistics, as the peer is right only then."""
    kind = curvlinops.EFLinearOperator
    workload.model.eval()
    if not _curvlinops_runs(workload, kind):
        workload.model.train()
        return
    (ours,) = problems(workload, sgd.GradientCovariance, warm=False)
    (theirs,) = problems(workload, sgd.EmpiricalFisher, warm=False)
    size = fastest(
        workload.batch_sizes(), lambda s: curvlinops_operator(workload, kind, s) @ ours.start
    )
    settings = references.best_arpack_settings([theirs])
    times = race(
        {
            "ours": lambda: sgd.GradientCovariance(workload.objective()).top(K).values,
            "curvlinops": partial(with_arpack, workload, kind, size, settings, theirs.start),
        }
    )
    workload.model.train()
    errors = {
        "ours": ours.error(times["ours"].result),
        "curvlinops": theirs.error(times["curvlinops"].result),
    }
    others = {"curvlinops": times["curvlinops"].seconds}
    yield Row("Covariance top 5", workload.name, times["ours"].seconds, others, errors)


def equal_accuracy_rows(workload: Workload) -> Iterator[Row]:
    """PyHessian's default tolerance misses 1e-3, so tighten it threefold until it does not."""
    cold, *_, warm = problems(workload, sgd.Hessian, warm=True)
    workload.load(-1)
    sizes = workload.batch_sizes()
    size = fastest(sizes, lambda size: with_pyhessian(workload, size, maxIter=1))
    for tol in (1e-3 / 3**power for power in range(8)):
        theirs = once(partial(with_pyhessian, workload, size, maxIter=1000, tol=tol))
        if cold.error(theirs.result) <= references.TOLERANCE:
            break
    (ours,) = race({"ours": lambda: sgd.Hessian(workload.objective()).top(K, warm.start)}).values()
    errors = {"ours": cold.error(ours.result.values), "PyHessian": cold.error(theirs.result)}
    work, others = "Hessian top 5, equal accuracy", {"PyHessian": theirs.seconds}
    yield Row(work, workload.name, ours.seconds, others, errors, f"its tol {tol:.0e}")
