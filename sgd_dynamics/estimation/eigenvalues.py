"""Eigenvalues and their errors, from a pair of independent samples.

A sample's own eigenvalue reads high, since its vector fits the sample's noise. On the other sample
that vector reads low, by as much to second order. The estimate lies between them, and their gap
shows when the samples are too small.
"""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from sgd_dynamics.estimation.estimator import Spectrum
from sgd_dynamics.linalg import Eigenpairs, Estimate
from sgd_dynamics.statistics import Reading, skewed

GAP_SHARE = 0.25  # of the gap between two samples' eigenvalues, which counts as an error
NEAR = 0.25  # A vector whose value is this share below the first has 1/e of its part in a start.


def between(spectrum: Spectrum) -> list[Reading]:
    """Between each eigenvalue and its vector's quotient on the other sample."""
    readings = []
    for index, own in enumerate(spectrum.pairs.values.tolist()):
        value, variance, pooled, _ = spectrum.quotient(index)
        steep = gap_variance(own, value, variance)
        # For one eigenvalue above much noise, the two are off by the same factor.
        middle = math.sqrt(own * value) if min(own, value) > 0 else (own + value) / 2
        readings.append(Reading(middle, variance / 2 + steep, pooled, steep))
    return readings


def gap_variance(own: float, other: float, variance: float) -> float:
    """What the gap between two samples' values, each with this `variance`, adds to the error."""
    return GAP_SHARE**2 * max((own - other) ** 2 - 2 * variance, 0)


def contenders(found: list[Spectrum], near: float = NEAR) -> Tensor:
    """A start for more examples, on which any vector with a large value may be the top one."""
    first, *later = (spectrum.pairs.vectors for spectrum in found)
    values = first.new_tensor([each.value for one in found for each in between(one)])
    parts = ((values - values.max()) / values.abs().max() / near).nan_to_num(0).exp()
    start, dot = first @ parts[: found[0].k], found[0].sample.objective.shards.dot
    vectors = (vector for block in later for vector in block.T)
    for vector, part in zip(vectors, parts[found[0].k :].tolist(), strict=True):
        start.add_(vector, alpha=math.copysign(part, dot(start, vector)))  # so that none cancel
    return start


def with_readings(found: list[Spectrum], readings: list[Reading]) -> Spectrum:
    """The first pair's spectrum with these values, largest first."""
    first, best = found[0], max(reversed(found), key=lambda each: each.sample.objective.n)
    # A first value from more examples keeps its place, and bounds the others.
    settled = int(readings[0] != between(first)[0])
    order = [0] * settled + sorted(range(settled, len(readings)), key=lambda i: -readings[i].value)
    values = [min(readings[index].value, readings[order[0]].value) for index in order]
    pairs = Eigenpairs(
        values=first.pairs.values.new_tensor(values),
        vectors=first.pairs.vectors.T[order].T,
        residuals=first.pairs.residuals[order],
        converged=all(each.pairs.converged for each in found) and math.isfinite(sum(values)),
        products=sum(each.pairs.products for each in found),
    )
    spectrum = replace(first, pairs=pairs, finer=None if best is first else best)
    spectrum.terms = [first.terms[index] for index in order]
    widest = best if best.k == first.k else first  # that the lower values mostly come from
    mixed = [(both := _mixing_error(widest)) * (not settled), both, *[0.0] * len(order)]
    stderrs = [math.hypot(readings[index].estimate.stderr, mixed[index]) for index in order]
    stderrs[settled:] = by_rank(values[settled:], stderrs[settled:])
    spectrum.stderrs = stderrs[:1] + list(map(max, stderrs[1:], _if_one_is_missed(widest, values)))
    return spectrum


def usual_shares(spectrum: Spectrum) -> np.ndarray:
    """For each rank, the mean relative error that sampling leaves in it and in those above it."""
    own, other = spectrum.pairs.values.tolist(), list(map(spectrum.quotient, range(spectrum.k)))
    sizes = np.array([abs(a) + abs(b.value) for a, b in zip(own, other, strict=True)]) / 2
    variances = np.array([each.drawn / 2 + each.pooled for each in other])
    return np.sqrt(np.cumsum(variances / sizes.clip(1e-150) ** 2) / np.arange(1, spectrum.k + 1))


def _if_one_is_missed(spectrum: Spectrum, values: list[float]) -> list[float]:
    """The least error of each value after the first.

    A sample that lacks a steep direction gives each lower value for the one above it, and its own
    terms may vary little. How likely that is shows in how much those of the larger values vary.
    """
    pairs = zip(np.abs(values), usual_shares(spectrum), strict=True)
    usual = np.array([skewed(Estimate(size, size * share)).stderr for size, share in pairs])[1:]
    return np.clip(-np.diff(values) / 2, usual, 2 * usual).tolist()


def _mixing_error(spectrum: Spectrum) -> float:
    """What the first two values' errors lack, if noise has mixed their vectors.

    Their true gap then shows in v₁ᵀHv₂ on the other sample, and so does the noise in that gap.
    """
    if spectrum.k < 2 or not spectrum.subject.name.endswith("hessian"):
        return 0.0
    (terms,) = spectrum.sample.curvatures(spectrum.directions, [(0, 1)])
    (first, second, *_), coupling = between(spectrum), spectrum.sample.design.read(terms)
    gap, hidden = abs(first.value - second.value), coupling.drawn - (first.drawn + second.drawn) / 2
    if hidden > 0 and gap**2 > 9 * coupling.drawn:  # So far apart, the vectors hardly mix.
        hidden *= 9 * coupling.drawn / gap**2
    beyond_chance = math.sqrt(max(coupling.value**2 - 2 * coupling.drawn, 0))
    return math.sqrt(max(hidden, 0) / 2 + (math.hypot(gap, beyond_chance) - gap) ** 2 / 4)


def by_rank(values: list[float], stderrs: list[float]) -> list[float]:
    """The errors of the largest, the second largest and so on, of values that may change places."""
    middle, reach = np.array(values), 2 * np.array(stderrs)
    upper, lower = -np.sort(-middle - reach), -np.sort(reach - middle)
    return np.maximum(np.maximum(upper - middle, middle - lower) / 2, stderrs).tolist()
