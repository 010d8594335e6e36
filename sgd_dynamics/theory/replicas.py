"""Many copies of the weights, trained side by side. A block of replicas is (replicas, d)."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor
from torch.func import grad

from sgd_dynamics.objective import Objective
from sgd_dynamics.theory.mapping import mapped, vectorizes
from sgd_dynamics.theory.sgd_epoch import Epoch

# Larger blocks fall out of the processor's cache; smaller ones pay too much for each call.
BLOCK_BYTES = 16 * 2**20
FULL_BATCH_CHUNK = 1024
# Recording costs about as much as this many calls lose to Python.
_CALLS_BEFORE_RECORDING = 50


def batch_gradients(objective: Objective, thetas: Tensor, indices: Tensor) -> Tensor:
    """Each replica's gradient on its own batch: thetas (R, d), indices (R, b) -> (R, d)."""
    return mapped(objective, grad(objective.batch_loss))(thetas, indices.to(thetas.device))


class Stepper:
    """Moves blocks of replicas, (R, d), in place."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self._calls: Counter[torch.Size] = Counter()
        self._recorded: dict[torch.Size, Callable[[Tensor, Tensor], Tensor]] = {}

    def sgd_step(self, thetas: Tensor, indices: Tensor, lr: float) -> None:
        """One step of each replica on its own batch, of the `indices` (R, b)."""
        thetas.sub_(self._gradients(thetas, indices), alpha=lr)

    def sgd_epoch(self, thetas: Tensor, orders: Tensor, epoch: Epoch) -> None:
        """One epoch of SGD in the `orders` (R, n)."""
        for indices in epoch.batches(orders):
            self.sgd_step(thetas, indices, epoch.lr)

    def gd_step(self, thetas: Tensor, lr: float) -> None:
        """One step of full-batch GD."""
        step, n = torch.zeros_like(thetas), self.objective.n
        for chunk in torch.arange(n).split(FULL_BATCH_CHUNK):
            step.add_(self._gradients(thetas, chunk.expand(len(thetas), -1)), alpha=len(chunk) / n)
        thetas.sub_(step, alpha=lr)

    def noisy_gd_step(
        self, thetas: Tensor, lr: float, noise: float, generator: torch.Generator
    ) -> None:
        """`gd_step`, with Gaussian noise of deviation `noise` on each gradient coordinate."""
        self.gd_step(thetas, lr)
        kicks = torch.randn(thetas.shape, generator=generator, dtype=thetas.dtype)
        thetas.sub_(kicks.to(thetas.device), alpha=lr * noise)

    def _gradients(self, thetas: Tensor, indices: Tensor) -> Tensor:
        """`batch_gradients`; for a shape that keeps coming, a replay of its tensor operations.

        On a small model most of the time is Python's. A replay is the same function, since vmap
        lets no branch depend on the weights or the batch.
        """
        shape, indices = indices.shape, indices.to(thetas.device).contiguous()
        self._calls[shape] += 1
        if self._calls[shape] < _CALLS_BEFORE_RECORDING or not vectorizes(self.objective):
            return batch_gradients(self.objective, thetas, indices)
        if shape not in self._recorded:
            self._recorded[shape] = _record(self.objective, thetas, indices)
        return self._recorded[shape](thetas, indices)


def _record(objective: Objective, thetas: Tensor, indices: Tensor) -> torch.fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    def gradients(thetas: Tensor, indices: Tensor) -> Tensor:
        return batch_gradients(objective, thetas, indices)

    # The only tensors whose values Python can read under vmap are constants.
    recorded = make_fx(gradients, _error_on_data_dependent_ops=False)(thetas, indices)
    recorded.graph.eliminate_dead_code()
    recorded.recompile()
    return recorded


def block_size(objective: Objective, batch_size: int) -> int:
    """How many replicas to run at once, from what autograd keeps for one batch; at least 1."""
    kept = []

    def count(tensor: Tensor) -> Tensor:
        kept.append(tensor.numel() * tensor.element_size())
        return tensor.detach()

    theta = objective.theta.detach().requires_grad_()
    indices = torch.arange(batch_size, device=objective.device)
    objective.batch_loss(theta, indices)  # What a first call sets up must not be counted.
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        objective.batch_loss(theta, indices)
    weights_and_gradient = 2 * theta.nbytes
    return max(BLOCK_BYTES // (sum(kept) + weights_and_gradient), 1)


def blocks(objective: Objective, batch_size: int, samples: int, copies: int = 1) -> list[int]:
    """`samples`, of `copies` replicas each, cut into blocks whose work and orders stay small."""
    orders_fit = 8 * BLOCK_BYTES // (objective.n * torch.int64.itemsize)
    size = max(min(block_size(objective, batch_size), orders_fit) // copies, 1)
    return [min(size, samples - start) for start in range(0, samples, size)]
