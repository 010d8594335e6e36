"""The model and loss that a run tracks, and what they say about how its data may be sampled."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sgd_dynamics.estimation.pairs import SMALL_WORK
from sgd_dynamics.objective import Examples, Objective
from sgd_dynamics.objective.data.outliers import is_concentrated
from sgd_dynamics.objective.model.calling import Forward, LossFn, Program
from sgd_dynamics.objective.model.kept_copy import KeptCopy
from sgd_dynamics.objective.model.snapshot import Snapshot

ODD_BATCH = 3  # times the usual batch's squared gradients


class Subject:
    """What is tracked, as it was given, and the one private copy of it that the run keeps."""

    def __init__(self, model: nn.Module, loss_fn: LossFn, forward: Forward | None) -> None:
        self.program, self.kept = Program(model, loss_fn, forward), KeptCopy()

    def snapshot(self, **options: Any) -> Snapshot:
        return Snapshot(*self.program, kept=self.kept, **options)

    def objective(self, examples: Examples, **options: Any) -> Objective:
        model, loss_fn, forward = self.program
        return Objective(
            model, loss_fn, examples, forward=forward, per_batch=True, kept=self.kept, **options
        )

    def negated(self) -> "Subject":
        """What optimizers descend that maximize."""
        other, (model, loss_fn, forward) = copy.copy(self), self.program
        if loss_fn is None:
            other.program = Program(model, None, partial(_negated_return, forward))
        else:
            other.program = Program(model, partial(_negated, loss_fn), forward)
        return other

    def is_independent(self, examples: Examples) -> bool:
        """Whether an example's loss is the same in any batch. It may not be, if it cannot run."""
        try:
            objective = self.objective(examples)
            return objective.separable and not (objective.interacting or objective.feels_collation)
        except Exception:  # The check or the first measurement says why, and knows more.
            return False

    def has_steep_examples(self, sample: Examples, read_all: Callable[[], Examples]) -> bool:
        """Whether a few examples hold much of the gradients, if the model is so small as to see."""
        try:
            weights = sum(p.numel() for p in self.program.model.parameters())
            if sample.population * weights > SMALL_WORK:
                return False
            objective = self.objective(read_all())
            norms = objective.gradient_norms() if objective.separable else None
            if norms is None:
                return False
            terms = norms.sum(1)
            # A sample of whole batches may miss a few that are unlike the rest.
            means = torch.stack([part.mean() for part in terms.split(sample.batch_size or 1)])
            odd = not sample.mixed and means.max() > ODD_BATCH * means.median()
            return bool(odd and objective.regroupable) or is_concentrated(terms, len(sample))
        except Exception:  # The check or the first measurement says why, and knows more.
            return False


def _negated(loss_fn: Callable[[Any, Any], Tensor], output: Any, target: Any) -> Tensor:
    return -loss_fn(output, target)


def _negated_return(forward: Forward | None, model: nn.Module, batch: Any) -> Tensor:
    return -Program(model, None, forward).predict(batch)[0]
