"""An objective's gradient, and its matrices' products with vectors."""

import functools
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from sgd_dynamics.linalg import Eigenpairs
from sgd_dynamics.linalg.differences import DIFFERENCE_TOL, Differences
from sgd_dynamics.objective.autograd import Gradients, NoDerivative
from sgd_dynamics.objective.chunking.derivative_check import (
    Derivatives,
    check_derivatives,
    check_rounding,
)
from sgd_dynamics.objective.chunking.graph import NOT_ATTRIBUTABLE, Graph
from sgd_dynamics.objective.chunking.heads import NO_FISHER
from sgd_dynamics.objective.chunking.regrouping import divisor_spread, may_regroup
from sgd_dynamics.objective.definition import Definition, isolated
from sgd_dynamics.objective.per_example.norms import EXACT_PASSES, Norms
from sgd_dynamics.objective.per_example.splitting import PerExample
from sgd_dynamics.objective.per_example.stored_gradients import StoredGradients


class Products(Definition):
    """Each as a mean over the examples, or example by example."""

    @property
    def by_differences(self) -> bool:
        """Whether Hessian products are differences of gradients, as autograd has none."""
        return self._derivatives.missing is not None

    @cached_property
    @isolated
    def flaw(self) -> str | None:
        """Why the Hessian's products are not the derivative of the gradient, or None."""
        if self._derivatives.flaw:
            return self._derivatives.flaw
        if not self.by_differences:
            findings = self.chunks.findings
            if "rounding" not in findings:
                findings["rounding"] = check_rounding(self._snapshot, self._survey)
            return findings["rounding"]
        if (error := self._differences.error) > DIFFERENCE_TOL:
            return f"Hessian products are differences of gradients, uncertain by {error:.1%}."
        return None

    @cached_property
    @isolated
    def has_fisher(self) -> bool:
        """Whether there are outputs before the loss, in which the Fisher matrix is defined."""
        if self.by_differences:
            return False
        # Weights that come after the outputs would be missing from it.
        return not self.chunks.probe.entangled and self.chunks.probe.heads.define_fisher

    @cached_property
    @isolated
    def separable(self) -> bool:
        """Whether the loss is a mean or sum over examples, as per-example quantities need."""
        return self.chunks.separable and not self.by_differences

    @cached_property
    @isolated
    def regroupable(self) -> bool:
        """Whether single examples may be drawn into new batches, as `weighted` does."""
        return self.separable and may_regroup(self.chunks, self.examples)

    @cached_property
    @isolated
    def divisor_spread(self) -> float:
        """How unevenly a `separable` loss weighs an example, by the others in its batch."""
        return divisor_spread(self.chunks, self.examples)

    # Measurements

    def loss(self) -> Tensor:
        return self._loss.clone()

    def gradient(self, weights: Tensor | None = None) -> Tensor:
        """g, or mean_z w_z g_z for weights of shape (n,) or (n, m)."""
        return self._gradient.clone() if weights is None else self._weighted_gradient(weights)

    @isolated
    def hessian_product(self, v: Tensor, weights: Tensor | None = None) -> Tensor:
        """H v, or mean_z w_z H_z v for weights of shape (n,)."""
        if self.by_differences and weights is None:
            rows = self._rows(v).to(self._differences.dtype)
            return self._columns(torch.stack(list(map(self._differences, rows))).to(self.dtype), v)
        vectors = self._directions(v)
        w = None if weights is None else self._example_weights(weights)[0]

        def products(graph: Graph, rows: slice) -> Iterator[Gradients]:
            pullback = None if w is None else graph.by_example().pull_back(w[rows])
            return (graph.hessian_product(vector, pullback) for vector in vectors)

        return self._columns(self.chunks.total(products, len(vectors)), v)

    @isolated
    def fisher_product(self, v: Tensor) -> Tensor:
        vectors = self._directions(v)
        self._require_fisher()
        sums = self.chunks.total(lambda graph, _: map(graph.fisher_product, vectors), len(vectors))
        return self._columns(sums, v)

    @isolated
    def slopes(self, v: Tensor) -> Tensor:
        """g_z·v for every example: (n,) or (n, m)."""
        if self._stored is not None:
            return self._columns(self._stored.slopes(self._rows(v)), v)
        vectors = self._directions(v)

        def slopes(graph: Graph, _: slice) -> Tensor:
            return torch.column_stack([graph.slopes(vector) for vector in vectors])

        return self._columns(self.chunks.per_example(slopes, len(vectors)).T, v)

    @isolated
    def gram(self) -> Tensor | None:
        """g_z·g_y for every pair of examples, or None where that costs more than a solve."""
        gram = None if self._stored is None else self._stored.gram
        return None if gram is None else gram * self.factor**2

    @isolated
    def curvatures(self, a: Tensor, b: Tensor) -> Tensor:
        """aᵀH_z b for every example: (n,) or (n, m). Two blocks are paired column by column."""
        chunks = self.per_example.chunks
        firsts, seconds = self._directions(a), self._directions(b)
        partners = [seconds] if a.dim() == 1 else [[second] for second in seconds]

        def curvatures(graph: Graph, _: slice) -> Tensor:
            pairs = zip(firsts, partners, strict=True)
            return torch.column_stack([row for pair in pairs for row in graph.curvatures(*pair)])

        return self._columns(chunks.per_example(curvatures, len(seconds), keep=False).T, b)

    @isolated
    def gradient_norms(self) -> Tensor | None:
        """‖g_z‖² in each parameter, (n, parameters), or None where that takes too many passes."""
        norms = self.norms(fisher=False)
        return self.factor**2 * norms.exact() if norms.exact_passes <= EXACT_PASSES else None

    # For the estimators in `curvature`

    def confirmed(
        self, solve: Callable[[], Eigenpairs], product: Callable[[Tensor], Tensor]
    ) -> Eigenpairs:
        """`solve()`. Where products may need another step, `product` serves to check it."""
        return solve()

    @cached_property
    def per_example(self) -> PerExample:
        if not self.chunks.separable:
            raise ValueError(NOT_ATTRIBUTABLE)
        return PerExample(self.chunks)

    @cached_property
    def _stored(self) -> StoredGradients | None:
        return StoredGradients.collect(self.per_example)

    @isolated
    def store_gradients(self) -> bool:
        """Keep the examples' gradients if they fit, so that one backward pass serves all uses."""
        return self._stored is not None

    def norms(self, fisher: bool) -> Norms:
        if fisher:
            self._require_fisher()
        norms = self.shared(("norms", fisher), lambda: Norms(self.per_example, fisher))
        if not fisher and norms.known is None and (stored := vars(self).get("_stored")):
            norms.known = stored.squared_norms()
        return norms

    @cached_property
    @isolated
    def _loss(self) -> Tensor:
        def spread(graph: Graph, _: slice) -> Tensor:
            return (graph.loss / graph.size).expand(graph.size, 1)

        return self.factor * self.chunks.per_example(spread, 1, keep=False).mean()

    @cached_property
    @isolated
    def _gradient(self) -> Tensor:
        if vars(self).get("_stored"):  # then it needs no backward pass
            importance, ones = self.chunks.importance, self._snapshot.theta.new_ones(self.n)
            return self._weighted_gradient(ones if importance is None else importance)
        return self.factor * self.chunks.total(lambda graph, _: [graph.pullback.gradient], 1)[0]

    @isolated
    def _weighted_gradient(self, weights: Tensor) -> Tensor:
        w = self._example_weights(weights)
        if self._stored is not None:
            return self._columns(self._stored.gradients(w), weights)
        sums = self.chunks.total(
            lambda graph, rows: map(graph.weighted_gradient, w[:, rows]), len(w)
        )
        return self._columns(sums, weights)

    @cached_property
    @isolated
    def _derivatives(self) -> Derivatives:
        if not self._snapshot.theta.isfinite().all():
            return Derivatives()
        check = functools.partial(check_derivatives, self._snapshot, self._survey)
        return self._survey.findings.once("derivatives", check)

    @cached_property
    def _differences(self) -> Differences:
        precise = self.precise()

        def gradient(theta: Tensor) -> Tensor:
            chunks = precise.at(theta).chunks
            return chunks.total(lambda graph, _: [graph.gradient], 1)[0]

        return Differences(gradient, precise.theta)

    @property
    def twice_differentiable(self) -> bool:
        """True, or an error that names the operation."""
        if missing := self._derivatives.missing:
            raise NoDerivative(missing)
        return True

    def _require_fisher(self) -> None:
        if self.twice_differentiable and not self.has_fisher:
            raise ValueError(NO_FISHER)

    def _directions(self, v: Tensor) -> list[list[Tensor]]:
        assert self.twice_differentiable
        return [self._snapshot.unflatten(row) for row in self._rows(v)]

    def _example_weights(self, weights: Tensor) -> Tensor:
        return self._rows(weights, self.per_example.chunks.n)
