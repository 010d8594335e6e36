"""Real SGD and its continuous-time model, from the same weights and on the same grid of times."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.samplers import scheme_of
from sgd_dynamics.theory.continuous_time.brownian import EpochedBrownianMotion
from sgd_dynamics.theory.continuous_time.gradient_noise import CovarianceRoot
from sgd_dynamics.theory.continuous_time.paths import Paths, record
from sgd_dynamics.theory.continuous_time.young import Schedule, Solution, YoungEquation
from sgd_dynamics.theory.replicas import Stepper, block_size
from sgd_dynamics.theory.schemes import Scheme
from sgd_dynamics.theory.sgd_epoch import Epoch


def model_paths(
    objective: Objective,
    sampler: Scheme | str,
    *,
    lr: float,
    batch_size: int,
    epochs: int,
    paths: int = 1,
    schedule: Schedule | None = None,
    seed: int = 0,
    record_every: int = 1,
) -> Solution:
    """The continuous-time model of SGD on `objective`. Step i is time i·lr.

    The noise keeps the gradient covariance of the starting weights, and V = 0, since the risk is
    the training loss. `batch_size` must divide the number of examples. A summed loss is scaled to
    one batch.
    """
    epoch = _equal_batches(objective, lr, batch_size)
    objective = epoch.as_trained(objective)
    sigma = CovarianceRoot(objective, lr=lr, batch_size=batch_size)
    motion = EpochedBrownianMotion(scheme_of(sampler), epoch.c, objective.n, seed, pinned=True)
    return YoungEquation(objective, motion, sigma=sigma, schedule=schedule).solve(
        objective.theta,
        epochs=epochs,
        steps_per_epoch=epoch.steps,
        paths=paths,
        record_every=record_every,
    )


def sgd_paths(
    objective: Objective,
    sampler: Scheme | str,
    *,
    lr: float,
    batch_size: int,
    epochs: int,
    paths: int = 1,
    schedule: Schedule | None = None,
    seed: int = 0,
    record_every: int = 1,
) -> Paths:
    """What `model_paths` models: runs of real SGD, whose step i has the rate lr·schedule(i·lr)."""
    epoch = _equal_batches(objective, lr, batch_size)
    total = whole_number("epochs", epochs, minimum=1) * epoch.steps
    whole_number("paths", paths, minimum=1)
    objective, generator = epoch.as_trained(objective), torch.Generator().manual_seed(seed)
    ensemble = scheme_of(sampler).ensemble(objective.n, epochs, paths, generator)
    batches = (batch for orders in ensemble for batch in epoch.batches(orders))

    def walk() -> Iterator[Tensor]:
        stepper, size = Stepper(objective), block_size(objective, batch_size)
        thetas = objective.theta.repeat(paths, 1)
        yield thetas
        for step, batch in enumerate(batches):
            rate = lr * (float(schedule(step * lr)) if schedule else 1.0)
            for block, indices in zip(thetas.split(size), batch.split(size), strict=True):
                stepper.sgd_step(block, indices, rate)
            yield thetas

    with untouched(objective.device):
        return record(walk(), total, record_every, lr)


def _equal_batches(objective: Objective, lr: float, batch_size: int) -> Epoch:
    epoch = Epoch(objective.n, batch_size, lr)
    if objective.n % batch_size:
        raise ValueError(
            f"The model has equal batches, but batch_size={batch_size} does not divide "
            f"{objective.n} examples. Choose one that does, or use objective.subset."
        )
    return epoch
