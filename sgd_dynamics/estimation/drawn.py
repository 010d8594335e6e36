"""Estimates from weighted samples, which grow until the error is small enough.

Samples come in independent pairs, so that one corrects the other's eigenvalues, and the product of
their two gradients has no part from either one's noise.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.estimation.eigenvalues import between, contenders, usual_shares, with_readings
from sgd_dynamics.estimation.estimator import Spectrum, Subject, covariance_terms, floored_norm
from sgd_dynamics.estimation.fixed import FixedSubset
from sgd_dynamics.estimation.pairs import Pairs
from sgd_dynamics.estimation.pool import Pool
from sgd_dynamics.estimation.sample import Sample, uniform_design
from sgd_dynamics.linalg import Eigenpairs, Estimate
from sgd_dynamics.objective import Objective
from sgd_dynamics.objective.data.outliers import MOST_WITH_OUTLIERS
from sgd_dynamics.seeds import torch_generator
from sgd_dynamics.statistics import Reading, Terms

# The solver's tolerance over the accuracy. A single value has no neighbours to show its gap.
SPECTRUM_TOL, VALUE_TOL = 0.4, 0.3
# On a further sample, if the start holds several vectors or has already been tried on another.
FURTHER_PRODUCTS = 3
# Such a start may hold little of the top vector, which then shows only as the second one settles.
FURTHER_ANGLE = 0.05
POORLY = 5  # times the accuracy. Lower eigenvalues that err by more get further samples too.
CELLS = 24
LONE_SHARE = 0.25  # of the first examples' loss. Beyond it, they may lack the rare hard ones.
_MOMENTS = ("covariance", "empirical_fisher")


@dataclass(eq=False)
class DrawnSamples:
    """Aims at a relative standard error of `accuracy` in each Hessian's λ₁ and in each trace.

    `objective` and `objective_on` are those of a `Pool`. `report` is told what is being worked on.
    `lone_loss` is the part of the loss that training has lately met in a few batches.
    """

    objective: Objective
    objective_on: Callable[[int], Objective]
    population: int
    accuracy: float
    seed: int
    state: dict[str, Any]
    report: Callable[[str], None]
    lone_loss: float = 0.0

    @property
    def examples(self) -> int:
        return self._pairs.examples

    def basics(self) -> dict[str, Any]:
        values = {"probe/loss": self._pool.loss}
        if math.isfinite(self.loss):
            values["probe/gradient_norm"] = self.gradient_norm(None, None)
        return values

    @property
    def loss(self) -> float:
        return self._pool.loss.value

    def spectrum(
        self, subject: Subject, k: int, start: Tensor | None, angles: Sequence[float] = ()
    ) -> Spectrum:
        """Only a Hessian's first eigenvalue asks for more than the first pair of samples."""
        found: list[Spectrum] = []

        def solve(objective: Objective, first: Tensor, fewest: int | None = None) -> Eigenpairs:
            self.report(f"{subject.name} on {objective.n:,} examples")
            wanted = 1 if found and usual_shares(found[0])[-1] < POORLY * self.accuracy else k
            tol = self.accuracy * (VALUE_TOL if wanted == 1 else SPECTRUM_TOL)
            top = partial(subject.matrix(objective).top, tol=tol, min_products=fewest)
            # Without the search, two eigenvalues that lie close together would count as one.
            angle = FURTHER_ANGLE if found and wanted == 1 else None
            return top(wanted, first, search=wanted > 1, vector_tol=angle)

        def measure(own: Sample, other: Sample) -> list[Reading]:
            if found:
                fewest = FURTHER_PRODUCTS if k > 1 or len(found) > 1 else None
                pairs = solve(own.objective, contenders(found), fewest)
            elif subject.name in _MOMENTS and own.objective.gram() is not None:
                pairs = subject.matrix(own.objective).top(k)  # Its products cost nothing.
            else:
                pairs = solve(own.objective, self._start(subject, own, start))
            found.append(Spectrum(subject, pairs, other))
            return between(found[-1])

        def on_all(whole: Objective) -> list[Reading]:
            pairs = solve(whole, contenders(found, math.inf))
            design = uniform_design(whole, self.population)
            # Where the grouping matters, other batches would give every example another term.
            if not design.factor and whole.examples.mixed and whole.separable:
                design = replace(design, factor=whole.divisor_spread / whole.n)
            found.append(Spectrum(subject, pairs, Sample(whole, design)))
            readings = []
            for index, value in enumerate(pairs.values.tolist()):
                redrawn = found[-1].quotient(index).pooled if design.factor else 0.0
                readings.append(Reading(value, redrawn + (VALUE_TOL * self.accuracy * value) ** 2))
            return readings

        if subject.name.endswith("hessian"):
            return with_readings(found, self._pairs.refined(measure, on_all))
        # Its rank is that of the examples, however many positions each has.
        return with_readings(found, measure(*self._pairs.pair(self._pairs.size())))

    def trace(self, subject: Subject) -> Estimate:
        if subject.name == "fisher":
            return self._pairs.refined(self._fisher_trace)[0].estimate
        if subject.name in _MOMENTS:
            return self._moments[_MOMENTS.index(subject.name)].estimate
        return FixedSubset(self.objective, self.population, self.seed).trace(subject)

    def gradient(self) -> tuple[Tensor, float]:
        first, second = self._pairs.pair()
        a, b = first.gradient(), second.gradient()
        share = self.objective.shards.norm(a - b) ** 2 / 4 / (self._noise_trace or 1)
        share += self._pool.factor
        return (a + b) / 2, 1 / share if share > 0 else self.population

    def gradient_norm(self, scale: Tensor | None, shift: Tensor | None) -> Estimate:
        if self.objective.separable and scale is None and shift is None:
            square = self._first_moments[2]
        else:
            square = _signal(*self._pairs.pair(), scale, shift)[0]
        # The pool's own noise is common to both samples.
        excess = self._pool.factor * self._noise_trace
        excess *= 1 if scale is None else float(scale.square().mean())
        return floored_norm(square._replace(value=square.value - excess).estimate)

    def batches(self, size: int, first: int, count: int) -> Objective | None:
        self.report("batch sharpness")
        self._pool.grow((first + count) * size)
        chosen = self._pool.batches(size, first, count, torch_generator(self.seed))
        return self.objective.part(chosen, self.seed + first) if chosen.batches else None

    @cached_property
    def _pool(self) -> Pool:
        self.report("scoring examples")
        pool = Pool(self.objective, self.objective_on, self.population)
        missed = self.lone_loss > LONE_SHARE * abs(pool.loss.value) + 2 * pool.loss.stderr
        if missed and self.objective.regroupable and pool.size < self.population:
            return Pool(self.objective_on(MOST_WITH_OUTLIERS), self.objective_on, self.population)
        return pool

    @cached_property
    def _pairs(self) -> Pairs:
        return Pairs(self._pool, self.accuracy, self.seed, self.state)

    def _start(self, subject: Subject, sample: Sample, last: Tensor | None) -> Tensor:
        """The last vectors, and a random one in which any eigenvalue that rose since has a part."""
        noise = subject.directions(sample.noise_direction(torch_generator(self.seed, 0))[:, None])
        parts = [noise[:, 0]] if last is None else [noise[:, 0], last.to(noise).sum(1)]
        norm = self.objective.shards.norm
        return torch.stack([(part / norm(part)).nan_to_num(0, 0, 0) for part in parts]).sum(0)

    def _fisher_trace(self, *pair: Sample) -> list[Reading]:
        self.report(f"Fisher trace on {2 * pair[0].objective.n:,} examples")
        first, second = (each.design.read(each.squared_norms(True, 1.0, CELLS)) for each in pair)
        return [first.joined(second)]

    def _gradient_moments(self, first: Sample, second: Sample) -> list[Reading]:
        """tr C, the mean of ‖g_z‖², and ‖g‖²."""

        def compute() -> list[Reading]:
            self.report(f"gradients of {2 * first.objective.n:,} examples")
            signal, means, slopes = _signal(first, second, None, None)
            sides = []
            for sample, mean, along in zip((first, second), means[::-1], slopes, strict=True):
                moments = sample.squared_norms(False, 1.0, CELLS)
                deviations = covariance_terms(moments, along, mean)
                sides.append([sample.design.read(terms) for terms in (deviations, moments)])
            return [*map(Reading.joined, *sides), signal]

        return first.objective.shared("moments of the pair", compute)

    @cached_property
    def _first_moments(self) -> list[Reading]:
        return self._gradient_moments(*self._pairs.pair())

    @cached_property
    def _moments(self) -> list[Reading]:
        return self._pairs.refined(self._gradient_moments)

    @cached_property
    def _noise_trace(self) -> float:
        """tr C, or what it would be were batches means of independent examples."""
        if self.objective.separable:
            return self._first_moments[0].value
        first, second = self._pairs.pair()
        distance = self.objective.shards.norm(first.gradient() - second.gradient())
        return first.objective.n * distance**2 / 2


def _signal(
    first: Sample, second: Sample, scale: Tensor | None, shift: Tensor | None
) -> tuple[Reading, list[Tensor], list[Terms]]:
    """‖S(g + shift)‖², each sample's own such vector, and its slopes along the other's times S."""
    means = [sample.gradient() + (0 if shift is None else shift) for sample in (first, second)]
    means = means if scale is None else [scale * mean for mean in means]
    moves = means if scale is None else [scale * mean for mean in means]
    slopes = [first.slopes(moves[1]), second.slopes(moves[0])]
    a, b = first.design.read(slopes[0]), second.design.read(slopes[1])
    value = first.objective.shards.dot(*means)
    return Reading(value, a.drawn + b.drawn, 2 * (a.pooled + b.pooled)), means, slopes
