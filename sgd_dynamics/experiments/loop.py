"""The training loop that `train`, the twins of a comparison and the reproductions share."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sgd_dynamics.samplers import EpochSampler


def tensor_loss(
    model: nn.Module, loss_fn: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, targets: Tensor
) -> Callable[[Tensor], Tensor]:
    """The loss of a batch as a function of its indices, for data that is on the device."""

    def batch_loss(indices: Tensor) -> Tensor:
        return loss_fn(model(inputs.index_select(0, indices)), targets.index_select(0, indices))

    return batch_loss


def backpropagate(loop: "Loop", indices: Tensor) -> Tensor:
    """Put the gradient of the batch's loss in `.grad`, and return the loss."""
    loss = loop.batch_loss(indices)
    loss.backward()
    return loss.detach()


@dataclass
class Loop:
    """Steps an optimizer through a sampler's orders. An epoch's last batch may be short.

    `batch_loss` maps indices, which are on the model's device, to a loss. `backward` fills `.grad`
    and returns the loss: replace it to alter the gradient. `clip` bounds the gradient's norm, and
    `watch` is given each loss before its step. The place in the data follows from `step` alone, so
    a loop can be left and taken up again at any step.
    """

    model: nn.Module
    optimizer: Optimizer
    sampler: EpochSampler
    batch_size: int
    batch_loss: Callable[[Tensor], Tensor]
    scheduler: LRScheduler | None = None
    backward: Callable[["Loop", Tensor], Tensor] = backpropagate
    step: int = 0
    clip: float | None = None
    watch: Callable[[Tensor], None] | None = None

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.sampler) / self.batch_size)

    @property
    def full_batch(self) -> bool:
        return self.steps_per_epoch == 1 and not self.sampler.replacement

    def run(self, until: int) -> Iterator[Tensor]:
        """Take steps until `step` is `until`, yielding after each the loss of its batch."""
        device = next(self.model.parameters()).device
        while self.step < until:
            epoch, position = divmod(self.step, self.steps_per_epoch)
            order = self.sampler.shard(epoch).to(device)
            batches = order.split(self.batch_size)
            for indices in batches[position : position + until - self.step]:
                self._clear_gradients()
                loss = self.backward(self, indices)
                if self.clip is not None:
                    nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
                if self.watch is not None:
                    self.watch(loss)
                self.optimizer.step()
                if self.scheduler is not None:
                    self.scheduler.step()
                self.step += 1
                yield loss

    def advance(self, until: int) -> None:
        """Take steps until `step` is `until`."""
        for _ in self.run(until):
            pass

    def _clear_gradients(self) -> None:
        # Optimizer.zero_grad opens a profiler range, which costs a small model a tenth of a step.
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """The live tensors, not copies, as a module's `state_dict` gives them."""
        return {
            "step": self.step,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler and self.scheduler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])
