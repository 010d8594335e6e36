"""What all twins share: the starting weights, the loss, the examples and the update rule."""

import copy
import math
import zlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.objective import Examples, Objective, plain_module, untouched
from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.objective.data.trees import map_tensors, tensors
from sgd_dynamics.objective.model.calling import Forward

MakeOptimizer = Callable[..., Optimizer]
MakeScheduler = Callable[[Optimizer], LRScheduler | None]


class Problem:
    """A copy of `model` with its data frozen on its device. The arguments are those of `compare`.

    `objective` is the loss over all examples, scaled as one batch's is. `notes` say where the twins
    differ from the training that the user may have in mind.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Tensor],
        data: Any,
        *,
        lr: float,
        batch_size: int,
        forward: Forward | None = None,
        optimizer: MakeOptimizer = torch.optim.SGD,
        scheduler: MakeScheduler | None = None,
    ) -> None:
        if not 0 < lr < math.inf:
            raise ValueError(f"lr must be a positive number, not {lr}.")
        self.lr, self.batch_size = lr, whole_number("batch_size", batch_size, minimum=1)
        self.loss_fn, self.forward, self.scheduler = loss_fn, forward, scheduler
        self._optimizer = optimizer
        self.examples = Examples.read(data, batch_size=batch_size)
        self.n = len(self.examples)
        self.steps_per_epoch = math.ceil(self.n / batch_size)

        # Shuffled, since batch norm takes consecutive examples as its groups.
        mixed = Examples.read(self.examples, shuffle=True)
        self.objective = Objective(model, loss_fn, mixed, forward=forward)
        if self.objective.reduction == "sum":
            self.objective = self.objective.rescaled(batch_size / self.n)
        self._whole = _one_batch(self.examples, self.objective.device)
        self.model, self.notes = copy.deepcopy(plain_module(model)), []
        if self._is_random():
            _turn_off_noise(self.model)
            self.notes.append("Dropout is off in all twins, so that only their sampling differs.")

    def predict(self, model: nn.Module, indices: Tensor) -> tuple[Any, Any]:
        """(output, target) for the examples at `indices`."""
        batch = self._whole.take(indices).data
        return self.forward(model, batch) if self.forward else (model(batch[0]), batch[1])

    def targets(self) -> Tensor:
        """Every example's target, in the stored order."""
        model, batches = copy.deepcopy(self.model), torch.arange(self.n).split(self.batch_size)
        with untouched(self.objective.device), torch.no_grad():
            targets = [self.predict(model, indices)[1] for indices in batches]
        if not isinstance(targets[0], Tensor):
            raise ValueError("The targets are not one tensor. Pass Stratified(labels) as a scheme.")
        return torch.cat(targets).cpu()

    def optimizer(self, model: nn.Module) -> Optimizer:
        return self._optimizer(trainable(model), lr=self.lr)

    @cached_property
    def checksum(self) -> int:
        """Identifies the starting weights, the buffers and the examples."""
        checksum = 0
        for tensor in (*self.model.parameters(), *self.model.buffers(), *tensors(self._whole.data)):
            stored = tensor.detach().cpu().flatten().view(torch.uint8)
            checksum = zlib.crc32(stored.numpy().data, checksum)
        return checksum

    def _is_random(self) -> bool:
        indices = torch.arange(min(self.batch_size, self.n))
        with untouched(self.objective.device), torch.no_grad():
            models = (copy.deepcopy(self.model) for _ in range(2))
            first, second = (self.loss_fn(*self.predict(model, indices)) for model in models)
        return not torch.allclose(first, second, rtol=1e-7, atol=0, equal_nan=True)


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _one_batch(examples: Examples, device: torch.device) -> Batch:
    whole, *others = merge(examples.batches)
    if others or not whole.divisible:
        raise ValueError(
            "Twins draw their own batches, so all examples must have one shape and run along the "
            "first dimension. Pad them to one length, and rearrange them in forward=."
        )
    return Batch(map_tensors(lambda tensor: tensor.to(device), whole.data), whole.size, True)


def _turn_off_noise(model: nn.Module) -> None:
    """Put every module that keeps no statistics in evaluation mode, as a measurement does."""
    for module in model.modules():
        if not hasattr(module, "running_mean"):
            module.training = False
