"""What the model and the loss say about how the data may be sampled."""

from collections.abc import Callable

import torch
from torch import nn

from sgd_dynamics.estimation.pairs import SMALL_WORK
from sgd_dynamics.objective import Examples, Objective
from sgd_dynamics.objective.data.outliers import is_concentrated
from sgd_dynamics.objective.model.calling import Forward, LossFn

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
