"""What every way of choosing examples must estimate, for each of the matrices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from sgd_dynamics.curvature import EmpiricalFisher, Fisher, GradientCovariance, Hessian, Matrix
from sgd_dynamics.estimation.sample import Sample
from sgd_dynamics.linalg import Eigenpairs, Estimate
from sgd_dynamics.objective import Objective
from sgd_dynamics.statistics import Design, Reading, Terms, on_host

_KINDS = {
    "hessian": Hessian,
    "fisher": Fisher,
    "empirical_fisher": EmpiricalFisher,
    "covariance": GradientCovariance,
    "preconditioned_hessian": Hessian,
}
MATRICES = tuple(_KINDS)
SOLVED = 1e-3  # The relative error of an eigenvalue that is given without one.


class Subject(NamedTuple):
    """The matrix of this name, as S(M + diag(shift))S if it has a `scale` S. Both are (d,)."""

    name: str
    scale: Tensor | None = None
    shift: Tensor | None = None

    def matrix(self, objective: Objective) -> Any:
        matrix: Matrix = _KINDS[self.name](objective)  # type: ignore[abstract]
        return matrix if self.scale is None else matrix.scaled(self.scale, self.shift)

    def directions(self, vectors: Tensor) -> Tensor:
        """Eigenvectors (d, k) as moves of the weights."""
        return vectors if self.scale is None else self.scale[:, None] * vectors

    def terms(self, sample: Sample, vectors: Tensor) -> list[Terms]:
        """Each example's term in vᵀMv, for each column v and without the shift."""
        directions, objective = self.directions(vectors), sample.objective
        if _KINDS[self.name] is Hessian:
            return sample.curvatures(directions, [(i, i) for i in range(vectors.shape[1])])
        if self.name == "fisher":
            return [sample.fisher_curvatures(v) for v in directions.T]
        slopes = list(objective.slopes(directions).T)
        if self.name == "covariance":
            slopes = [sample.design.centred(each) for each in slopes]
        return [Terms(each.square()) for each in slopes]


@dataclass(eq=False)
class Spectrum:
    """Top eigenpairs, and a sample on which to take their per-example terms.

    `finer` has the top vector from more examples.
    """

    subject: Subject
    pairs: Eigenpairs
    sample: Sample
    finer: "Spectrum | None" = None

    @cached_property
    def directions(self) -> Tensor:
        return self.subject.directions(self.pairs.vectors)

    @cached_property
    def terms(self) -> list[Terms]:
        return self.subject.terms(self.sample, self.pairs.vectors)

    @cached_property
    def stderrs(self) -> list[float]:
        design = self.sample.design
        return list(map(design.stderr, self.terms)) if design.factor else [0.0] * self.k

    @property
    def k(self) -> int:
        return len(self.pairs.values)

    def quotient(self, index: int) -> Reading:
        """vᵀMv on the sample, for the vector v with this index."""
        reading, shift = self.sample.design.read(self.terms[index]), self.subject.shift
        if shift is None:
            return reading
        added = self.sample.objective.shards.dot(shift, self.directions[:, index] ** 2)
        return reading._replace(value=reading.value + added)

    def estimate(self, index: int) -> Estimate:
        """A value far below the first is lost in that one's rounding."""
        value, first = float(self.pairs.values[index]), float(self.pairs.values[0])
        rounding = torch.finfo(self.pairs.vectors.dtype).eps * abs(first)
        lost = rounding * (rounding > SOLVED * abs(value))
        return Estimate(value, math.hypot(self.stderrs[index], lost))

    @cached_property
    def leading(self) -> tuple[Design, Tensor]:
        """The examples' curvatures along the top vector, and how those examples were chosen."""
        if self.finer:
            return self.finer.leading
        if "terms" in vars(self):
            return self.sample.design, self.terms[0].values
        return self.sample.design, self.sample.curvatures(self.directions, [(0, 0)])[0].values


class Estimator(Protocol):
    """Values for the whole training set. Each error includes that of choosing examples."""

    @property
    def examples(self) -> int:
        """How many have been measured so far."""

    def gradient(self) -> tuple[Tensor, float]:
        """g, and the size of a uniform sample whose gradient would be as noisy."""

    def basics(self) -> dict[str, Any]:
        """The loss and the gradient's norm, under their keys."""

    @property
    def loss(self) -> float: ...

    def spectrum(
        self, subject: Subject, k: int, start: Tensor | None, angles: Sequence[float]
    ) -> Spectrum: ...

    def trace(self, subject: Subject) -> Estimate: ...

    def gradient_norm(self, scale: Tensor | None, shift: Tensor | None) -> Estimate:
        """‖S(g + shift)‖, less what sampling adds to it, and floored at its error."""

    def batches(self, size: int, first: int, count: int) -> Objective | None:
        """Up to `count` real batches after the `first` ones, or None if there are no more."""


def covariance_terms(moments: Terms, slopes: Terms, mean: Tensor) -> Terms:
    """‖g_z − mean‖², from the terms ‖g_z‖² and g_z·mean."""
    values = on_host(moments.values) - 2 * on_host(slopes.values) + float(mean.square().sum())
    return moments._replace(values=values)


def floored_norm(square: Estimate) -> Estimate:
    """A length from an estimate of its square, which may be lost in its own error."""
    if math.isnan(square.stderr):  # A negative square then shows how much is lost.
        return Estimate(math.sqrt(abs(square.value)), math.nan)
    norm = math.sqrt(max(square.value, square.stderr))
    return Estimate(norm, square.stderr / (2 * norm) if norm else 0.0)
