"""What the model and the loss say about how the data may be sampled."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import nn

from sgd_dynamics.estimation.pairs import SMALL_WORK
from sgd_dynamics.objective import Examples, Objective, untouched
from sgd_dynamics.objective.autograd import pull
from sgd_dynamics.objective.chunking.steps import pass_loss
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.outliers import is_concentrated
from sgd_dynamics.objective.data.trees import map_tensors, tensors
from sgd_dynamics.objective.model.calling import Forward, LossFn
from sgd_dynamics.objective.model.snapshot import Snapshot

COLUMNS = 4
ODD_BATCH = 3  # times the usual batch's squared gradients


def is_independent(
    model: nn.Module, loss_fn: LossFn, forward: Forward | None, examples: Examples
) -> bool:
    """Whether an example's loss is the same in any batch. It may not be, if it cannot be run."""
    try:
        objective = Objective(model, loss_fn, examples, forward=forward, per_batch=True)
        return objective.separable and not (objective.interacting or objective.feels_collation)
    except Exception:  # The check or the first measurement says why, and knows more.
        return False


def is_time_first(model: nn.Module, loss_fn: LossFn, forward: Forward | None, batch: Batch) -> bool:
    """Whether the order along the first dimension changes the gradient, and along the second not.

    The order of examples never does. A model that treats each position alone shows nothing.
    """
    shapes = {tensor.shape[:2] for tensor in tensors(batch.data)}
    if len(shapes) != 1 or len(shape := shapes.pop()) < 2 or min(shape) < 2:
        return False
    with suppress(Exception), untouched(), warnings.catch_warnings(action="ignore"):
        snapshot = Snapshot(model, loss_fn, forward)

        def gradient(*axes: int) -> torch.Tensor:
            data = map_tensors(lambda t: t[:, :COLUMNS].clone(), batch.data)
            for axis in axes:
                data = map_tensors(partial(torch.roll, shifts=1, dims=axis), data)
            with untouched(snapshot.device):
                loss = pass_loss(snapshot, weights := snapshot.weights(), data, 0)
                return snapshot.flatten(pull([loss], [torch.ones_like(loss)], weights))

        plain = gradient()
        along = (gradient(0) - plain).norm()
        return bool(along > 1e-4 * plain.norm() and along > 100 * (gradient(1) - plain).norm())
    return False


def has_steep_examples(
    model: nn.Module,
    loss_fn: LossFn,
    forward: Forward | None,
    sample: Examples,
    read_all: Callable[[], Examples],
) -> bool:
    """Whether a few examples hold much of the gradients, if the model is so small that we see."""
    try:
        if sample.population * sum(p.numel() for p in model.parameters()) > SMALL_WORK:
            return False
        objective = Objective(model, loss_fn, read_all(), forward=forward, per_batch=True)
        norms = objective.gradient_norms() if objective.separable else None
        if norms is None:
            return False
        terms = norms.sum(1)
        # A sample of whole batches may miss a few that are unlike the rest.
        means = torch.stack([part.mean() for part in terms.split(sample.batch_size or 1)])
        odd = (
            objective.regroupable and not sample.mixed and means.max() > ODD_BATCH * means.median()
        )
        return bool(odd) or is_concentrated(terms, len(sample))
    except Exception:  # The check or the first measurement says why, and knows more.
        return False
