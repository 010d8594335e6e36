"""How far given batches lead from GD (Beneventano, Propositions 9, 11 and 12)."""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations

import torch
from torch import Tensor

from sgd_dynamics.arguments import positive, whole_number
from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.theory.fluctuations import linearized
from sgd_dynamics.theory.vector_estimate import Tally, VectorEstimate, group_count

Batches = Iterable[Sequence[int] | Tensor]
# The exact mean over orders takes k·2^(k−1) steps.
_EXACT_BATCHES = 8


def batch_deviation(objective: Objective, batches: Batches, *, lr: float) -> Tensor:
    """SGD's end point over these batches of indices less GD's, (d,) in float64.

    Both are linearized at the start: x ← x − η(g_B + H_B x) over the batches, minus the same
    with g and H. The batches may be any, of any sizes.
    """
    with untouched(objective.device):
        linear = _Linearized(objective, batches, lr)
        return linear.run(range(linear.steps)) - linear.gd()


def mean_batch_deviation(
    objective: Objective, batches: Batches, *, lr: float, orders: int = 200, seed: int = 0
) -> VectorEstimate:
    """The mean of `batch_deviation` over the order of the batches.

    Exact for up to eight batches; else from `orders` random orders, each paired with its reverse.
    """
    whole_number("orders", orders, minimum=2)
    with untouched(objective.device):
        linear = _Linearized(objective, batches, lr)
        if linear.steps <= _EXACT_BATCHES:
            return VectorEstimate((linear.mean_over_orders() - linear.gd())[None])
        generator, ends = torch.Generator().manual_seed(seed), Tally(group_count(objective.dim))
        for _ in range(orders):
            order = torch.randperm(linear.steps, generator=generator).tolist()
            ends.add((linear.run(order) + linear.run(reversed(order)))[None] / 2)
        return VectorEstimate(ends.means() - linear.gd())


class _Linearized:
    """Steps on the batches' quadratic models at the objective's weights."""

    def __init__(self, objective: Objective, batches: Batches, lr: float) -> None:
        self.objective = objective.double()
        self.batches = [_indices(batch, objective.n) for batch in batches]
        self.steps = len(self.batches)
        self.lr = positive("lr", lr)
        if not self.batches:
            raise ValueError("batches is empty: pass a list of lists of example indices")

    def _rate(self, size: float) -> float:
        """A summed loss steps in proportion to its batch."""
        return self.lr * (size / self.objective.n if self.objective.reduction == "sum" else 1)

    def _step(self, batch: int) -> Callable[[Tensor], Tensor]:
        indices = self.batches[batch]
        gradient, product = linearized(self.objective, indices[None])
        return lambda x: x - self._rate(len(indices)) * (gradient + product(x[None]))[0]

    def run(self, order: Iterable[int]) -> Tensor:
        x = torch.zeros_like(self.objective.theta)
        for batch in order:
            x = self._step(batch)(x)
        return x

    def gd(self) -> Tensor:
        x, gradient = torch.zeros_like(self.objective.theta), self.objective.gradient()
        rate = self._rate(sum(map(len, self.batches)) / self.steps)
        for _ in self.batches:
            x = x - rate * (gradient + self.objective.hessian_product(x))
        return x

    def mean_over_orders(self) -> Tensor:
        """Steps are affine, so the mean over a set's orders follows from those of its subsets."""
        steps = [self._step(batch) for batch in range(self.steps)]
        means: dict[frozenset[int], Tensor] = {frozenset(): torch.zeros_like(self.objective.theta)}
        for size in range(1, self.steps + 1):
            larger = {}
            for chosen in map(frozenset, combinations(range(self.steps), size)):
                ends = [steps[last](means[chosen - {last}]) for last in chosen]
                larger[chosen] = torch.stack(ends).mean(0)
            means = larger
        return means[frozenset(range(self.steps))]


def _indices(batch: Sequence[int] | Tensor, n: int) -> Tensor:
    indices = torch.as_tensor(batch)
    integers = indices.dtype in (torch.int32, torch.int64) and indices.ndim == 1
    if not (integers and len(indices) > 0 and indices.min() >= 0 and indices.max() < n):
        raise ValueError(f"A batch must be a list of example indices from 0 to {n - 1}: {batch!r}")
    return indices.long()
