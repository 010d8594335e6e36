"""The tensors in which the Fisher matrix is taken, and the loss's curvature in them."""

from collections.abc import Collection, Mapping
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from sgd_dynamics.linalg import fixed_noise
from sgd_dynamics.objective.autograd import Gradients, or_zeros, pull, slopes_of
from sgd_dynamics.objective.chunking.likelihood import Likelihood

NO_LOGITS = (
    "it was given only a loss, or some of a distribution's probabilities, or a loss that applies "
    "trained weights of its own. Let forward= return the final logits, and loss_fn do the rest."
)
NO_FISHER = (
    f"The Fisher matrix needs the outputs from which the loss is computed, but {NO_LOGITS} "
    "The Hessian works without."
)


class Heads:
    """`tensors` are the outputs, or their logits where they are probabilities.

    The loss was computed from `places`. Logits are `derived` from those, unless they are the
    model's own. The other arguments are those of a `Likelihood`.
    """

    def __init__(
        self,
        outputs: list[Tensor],
        loss: Tensor,
        loss_nodes: Collection[Any],
        links: Mapping[Any, Tensor],
    ) -> None:
        self._loss, self.places = loss, outputs
        self._likelihoods = [Likelihood(output, loss, loss_nodes, links) for output in outputs]
        self._links = [one.link for one in self._likelihoods]
        if len(outputs) == 1 and (own := self._likelihoods[0].own_logits) is not None:
            self.places, self._links = [own], [None]
        self.derived = any(self._links)
        pairs = zip(self.places, self._links, strict=True)
        self.tensors = [link.logits if link else place for place, link in pairs]

    def moved(self, moves: Gradients) -> list[Tensor]:
        """How the heads move if the places do."""
        pairs = zip(or_zeros(moves, self.places), self._links, strict=True)
        return [link.stretch * move if link else move for move, link in pairs]

    def curvature(self, directions: list[Tensor]) -> list[Tensor]:
        """The loss's Hessian in the heads, times directions of their shapes."""
        if self._unresolved:  # The probe may have had no weight on the classes that are left out.
            raise ValueError(NO_FISHER)
        return self._curvature(directions)

    @cached_property
    def define_fisher(self) -> bool:
        """Not if they are losses already, or probabilities whose logits cannot be told."""
        slopes = (slope.flatten() for slope in self._slopes)
        constant = all(not s.requires_grad and (s == s[:1]).all() for s in slopes)
        return not (constant or self._unresolved)

    @cached_property
    def _unresolved(self) -> bool:
        return any(
            one.is_unresolved(partial(self._is_flat, index))
            for index, one in enumerate(self._likelihoods)
        )

    def _is_flat(self, index: int) -> bool:
        noise = fixed_noise(self.tensors)
        return bool(self._slopes[index].any() and not self._curvature(noise)[index].any())

    def _curvature(self, directions: list[Tensor]) -> list[Tensor]:
        products = or_zeros(pull(self._slopes, directions, self.places), self.places)
        return self._pulled(products, differentiable=False)

    @cached_property
    def _slopes(self) -> list[Tensor]:
        return self._pulled(slopes_of(self._loss, self.places), differentiable=True)

    def _pulled(self, slopes: list[Tensor], differentiable: bool) -> list[Tensor]:
        pairs = zip(slopes, self._links, strict=True)
        return [link.pulled(slope, differentiable) if link else slope for slope, link in pairs]
