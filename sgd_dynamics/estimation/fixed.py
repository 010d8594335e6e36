"""Estimates from one fixed uniform subset, or exact values from all the examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from sgd_dynamics.estimation.eigenvalues import gap_variance
from sgd_dynamics.estimation.estimator import Spectrum, Subject, covariance_terms, floored_norm
from sgd_dynamics.estimation.parts import PARTS, halves, with_subset_error
from sgd_dynamics.estimation.sample import Sample, uniform_design
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.objective import Objective
from sgd_dynamics.statistics import Design, Terms

# A subset's own error in a trace is about this large, so more probes would buy nothing.
TRACE_TOL = 0.03
CELLS = 64
HALF_TOL = 0.03


@dataclass(eq=False)
class SubsetSpectrum(Spectrum):
    """Its vectors fit the subset's own noise, which pushes their values outward.

    That push counts as an error. It is large where a value hardly stands out from many others, and
    shows in how one half's eigenvalues differ from their vectors' quotients on the other half.
    """

    lowest: bool = False

    @cached_property
    def stderrs(self) -> list[float]:
        design = self.sample.design
        if not design.factor:
            return [0.0] * self.k
        errors = list(map(design.stderr, self.terms))
        return list(map(math.hypot, errors, self._pushes(errors)))

    def _pushes(self, errors: list[float]) -> list[float]:
        objective = self.sample.objective
        parts = [] if objective.sharded else halves(objective)
        if not (parts and self.pairs.values.isfinite().all()):
            return [0.0] * self.k
        matrix = self.subject.matrix(parts[0])
        pairs = (matrix.bottom if self.lowest else matrix.top)(self.k, self.pairs, tol=HALF_TOL)
        half = Spectrum(self.subject, pairs, Sample(parts[1], Design(0.0)))
        unseen = min(self.sample.design.factor * objective.n, 1)
        sides = zip(pairs.values.tolist(), map(half.quotient, range(self.k)), errors, strict=True)
        return [unseen * math.sqrt(gap_variance(own, q.value, 2 * e**2)) for own, q, e in sides]


class FixedSubset:
    """The objective's examples stand for a `population`. Eigenvalues are solved to 1e-3."""

    def __init__(self, objective: Objective, population: int, seed: int) -> None:
        self.objective, self.design = objective, uniform_design(objective, population)
        self._sample = Sample(objective, self.design, seed)

    @property
    def examples(self) -> int:
        return self.objective.n

    def gradient(self) -> tuple[Tensor, float]:
        return self.objective.gradient(), self.objective.n

    def basics(self) -> dict[str, Any]:
        # First, since it keeps the graphs for the loss.
        norm = self.objective.shards.norm(self.objective.gradient())
        if self.design.factor and math.isfinite(norm):
            loss = Estimate(self.loss, self.design.stderr(self._sample.losses()))
            return {"probe/loss": loss, "probe/gradient_norm": self.gradient_norm(None, None)}
        return {"probe/loss": self.loss, "probe/gradient_norm": norm}

    @cached_property
    def loss(self) -> float:
        return float(self.objective.loss())

    def spectrum(
        self, subject: Subject, k: int, start: Tensor | None, angles: Sequence[float]
    ) -> Spectrum:
        pairs = subject.matrix(self.objective).top(k, start=start, vector_tol=angles or None)
        return SubsetSpectrum(subject, pairs, self._sample)

    def bottom(self, start: Tensor | None, **tolerances: Any) -> Spectrum:
        """The Hessian's smallest eigenpair."""
        subject = Subject("hessian")
        pairs = subject.matrix(self.objective).bottom(1, start, **tolerances)
        return SubsetSpectrum(subject, pairs, self._sample, lowest=True)

    def trace(self, subject: Subject) -> Estimate:
        matrix = subject.matrix(self.objective)
        if not self.design.factor:
            return matrix.trace()
        if subject.name == "fisher":
            return self.design.read(self._sample.squared_norms(True, TRACE_TOL, CELLS)).estimate
        if subject.name == "empirical_fisher":
            return self.design.read(self._moments).estimate
        if subject.name == "covariance":
            mean = self.objective.gradient()
            terms = covariance_terms(self._moments, self._sample.slopes(mean), mean)
            found = self.design.read(terms).estimate
            # The matrix keeps the digits of a covariance that is small beside the mean.
            return Estimate(matrix.trace().value, found.stderr) if terms.cells is None else found

        def on_part(part: Objective, tol: float = TRACE_TOL * PARTS**0.5) -> dict[str, Estimate]:
            return {"trace": subject.matrix(part).trace(tol)}

        whole = on_part(self.objective, TRACE_TOL)
        return with_subset_error(self.objective, self.design.factor, whole, on_part)["trace"]

    def gradient_norm(self, scale: Tensor | None, shift: Tensor | None) -> Estimate:
        gradient = self.objective.gradient() + (0 if shift is None else shift)
        gradient = gradient if scale is None else scale * gradient
        square = self.objective.shards.dot(gradient, gradient)
        if not self.design.factor:
            return Estimate(math.sqrt(square))
        if not self.objective.separable:
            trace = Estimate(0.0)  # It is not known, and the error below is as large as its part.
        elif scale is None:
            trace = self.trace(Subject("covariance"))
        else:
            trace = Subject("covariance", scale).matrix(self.objective).trace(TRACE_TOL)
        # Slopes along the subset's own noisy gradient also cover the error of second order.
        slopes = self._sample.slopes(gradient if scale is None else scale * gradient)
        excess = self.design.factor * trace.value
        return floored_norm(Estimate(square - excess, 2 * self.design.stderr(slopes)))

    def batches(self, size: int, first: int, count: int) -> Objective | None:
        objective, examples = self.objective, self.objective.examples
        groups = [group for group in examples.groups(size) if group.size == size or examples.given]
        chosen = groups[first : first + count]
        draw = self._sample.seed + first
        return objective.part(replace(examples, batches=chosen), draw) if chosen else None

    @cached_property
    def _moments(self) -> Terms:
        return self._sample.squared_norms(False, TRACE_TOL, CELLS)
