"""The loss of a sharded model, known through losses and gradients of whole rounds alone."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from sgd_dynamics.linalg import Eigenpairs
from sgd_dynamics.linalg.differences import Differences
from sgd_dynamics.linalg.shards import Shards
from sgd_dynamics.objective.core import Objective
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.examples import Examples
from sgd_dynamics.objective.sharded.passes import Passes, ShardedForwardLoss
from sgd_dynamics.objective.sharded.rounds import Rounds
from sgd_dynamics.objective.sharded.steps import Stepping


class ShardedObjective(Objective):
    """The mean loss of a batch. Vectors and `dim` are this rank's part, and `shards` adds them up.

    Every rank must make the same calls. It lasts for one measurement.
    """

    sharded = by_differences = True
    separable = regroupable = feels_collation = False
    reduction = "mean"
    examples: Rounds

    def __init__(self, passes: Passes, examples: Rounds, factor: float) -> None:
        self.passes, self.examples, self.factor, self._draw = passes, examples, factor, 0
        self._snapshot: Any = passes
        self._chosen: dict[str, Stepping] = {}  # Its parts share it.
        self._sample = examples.batches[0]

    @property
    def shards(self) -> Shards:
        return self.passes.shards

    @property
    def slices(self) -> dict[str, slice]:
        """None, since no rank holds a whole parameter."""
        return {}

    @property
    def noisy(self) -> bool:
        return self.passes.traits.noisy

    @property
    def shares_noise(self) -> bool:
        return False

    @property
    def interacting(self) -> bool:
        return self.passes.interacting

    @property
    def has_fisher(self) -> bool:
        return self.passes.traits.has_fisher

    @property
    def flaw(self) -> str | None:
        return self._stepping.flaw

    @property
    def first_draw(self) -> int:
        return self._draw

    def redrawn(self, draw: int) -> Self:
        return self._with(_draw=draw)

    def part(self, examples: Examples, draw: int = 0) -> Self:
        return self._with(examples=examples, _draw=draw)

    def batch_scale(self, batch: Batch) -> float:
        return 1.0

    def forward_only(self) -> Any:
        return ShardedForwardLoss(self.passes, self.factor, self._draw)

    def hessian_product(self, v: Tensor, weights: Tensor | None = None) -> Tensor:
        if weights is not None:
            self._refuse()
        stepping = self._stepping
        if self._differences.dtype != stepping.dtype:
            del self._differences
        self._differences.step = stepping.step
        products = [self._differences(row.to(stepping.dtype)) for row in self._rows(v)]
        return self._columns(torch.stack(products).to(self.dtype), v)

    def confirmed(
        self, solve: Callable[[], Eigenpairs], product: Callable[[Tensor], Tensor]
    ) -> Eigenpairs:
        return self._stepping.confirmed(solve, product)

    def fisher_probe(self) -> float:
        """An unbiased draw of the Fisher trace, for an objective of one round."""
        (group,) = self.examples.groups()
        return self.factor * self.passes.fisher_probe(self.passes.theta, group, self._draw)

    @property
    def _stepping(self) -> Stepping:
        if not self._chosen:
            self._chosen["stepping"] = Stepping(self.passes, self._sample)
        return self._chosen["stepping"]

    @cached_property
    def _differences(self) -> Differences:
        gradient = partial(self.passes.gradient, groups=self.examples.groups(), draw=self._draw)
        theta = self.passes.theta.to(self._stepping.dtype)
        return Differences(gradient, theta, self.shards.norm, self._stepping.step)

    @cached_property
    def _loss(self) -> Tensor:
        groups = self.examples.groups()
        losses = self.passes.losses(self.passes.theta, groups, self._draw)
        return self.factor * losses @ losses.new_tensor([each.size / self.n for each in groups])

    @cached_property
    def _gradient(self) -> Tensor:
        gradient = self.passes.gradient(self.passes.theta, self.examples.groups(), self._draw)
        return gradient.mul_(self.factor)

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError(
            "A sharded model has only a loss, a gradient and Hessian products, at its present "
            "weights. For anything else, save checkpoints and use measure_checkpoints."
        )

    at = double = evaluating = subset = unfused = batch_gradient = _refuse  # type: ignore[assignment]
    chunks = kinks = _derivatives = property(_refuse)
