"""The loss that one step of a training loop descends, as an `Objective`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sgd_dynamics.objective import Objective
from sgd_dynamics.tracker.data import TrainingData


@dataclass(frozen=True)
class LoopLoss:
    """Builds the objective that the optimizer sees. `options` go to `Objective`.

    `summed` is the number of examples whose losses one step adds up, if the loss is a sum.
    `factor` is whatever else the loop multiplies the loss by.
    """

    model: nn.Module
    loss_fn: Callable[[Any, Any], Tensor]
    data: TrainingData
    summed: int
    options: Mapping[str, Any]
    factor: float = 1.0

    def objective(self, modes: tuple[bool, ...] | None, limit: int | None = None) -> Objective:
        """On the measured subset, or on up to `limit` examples that contain it."""
        examples = self.data.examples if limit is None else self.data.more_examples(limit)
        objective = Objective(self.model, self.loss_fn, examples, modes=modes, **self.options)
        factor = self.factor * (self.summed / objective.n if objective.reduction == "sum" else 1)
        return objective if factor == 1 else objective.rescaled(factor)
