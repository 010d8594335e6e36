"""Standard errors: of a mean over chosen examples, of a formula, and of any statistic of groups.

All sums are taken in float64 on the CPU.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from sgd_dynamics.linalg import Estimate


def batch_variance_factor(n: int, size: int, replacement: bool = False) -> float:
    """Variance of the mean of `size` of n examples, over the variance of one example.

    It is (n − size)/(size·(n − 1)) without replacement, and 1/size with it.
    """
    if replacement:
        return 1 / size
    return (n - size) / (size * (n - 1)) if size < n else 0.0


def on_host(values: Tensor) -> Tensor:
    """In float64, which some devices lack."""
    return values.detach().cpu().double()


class Terms(NamedTuple):
    """A value (m,) for each example.

    With `cells` (m,), only the weighted sum over each cell's examples is known, and they hold equal
    parts of it. `noise` is the standard error that random probes leave in the mean.
    """

    values: Tensor
    cells: Tensor | None = None
    noise: float = 0.0


class Reading(NamedTuple):
    """A value with the variance that a larger draw would lower, and the one of its pool.

    The part `steep` of `drawn` falls with the square of the draw's size, and the rest in step.
    """

    value: float
    drawn: float = 0.0
    pooled: float = 0.0
    steep: float = 0.0

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.value, math.sqrt(self.drawn + self.pooled))

    def joined(self, other: "Reading", share: float = 0.5) -> "Reading":
        """The mean with an independent draw from the same pool, which counts for `share`."""
        rest = 1 - share
        return Reading(
            rest * self.value + share * other.value,
            rest**2 * self.drawn + share**2 * other.drawn,
            rest * self.pooled + share * other.pooled,
            rest**2 * self.steep + share**2 * other.steep,
        )

    def drawn_on(self, times: float) -> float:
        """What `drawn` would be on so many times the examples."""
        return (self.drawn - self.steep) / times + self.steep / times**2

    def times_for(self, drawn: float) -> float:
        """The inverse of `drawn_on`."""
        half = (self.drawn - self.steep) / 2
        return (half + math.sqrt(half**2 + drawn * self.steep)) / drawn


@dataclass(frozen=True, eq=False)
class Design:
    """How m examples were chosen: a uniform pool of the data, and perhaps a draw from that pool.

    `factor` is the pool's `batch_variance_factor`. A draw took each example with its chance π, at
    even steps along a list in which it has the place `places`. Its `weights` are m/(π·pool size).
    `effect` multiplies the pool's variance, as for whole batches of like examples. It is NaN if the
    pool is no random sample. `cells` numbers the batches, where only those are independent.
    With `steps` they count alike, so that a small one's examples have larger terms.
    """

    factor: float
    weights: Tensor | None = None
    chances: Tensor | None = None
    places: Tensor | None = None
    effect: float = 1.0
    cells: Tensor | None = None
    steps: bool = False

    def weighted(self, values: Tensor) -> Tensor:
        return on_host(values) if self.weights is None else on_host(values) * self.weights

    def mean(self, values: Tensor) -> float:
        return float(self.weighted(values).mean())

    def centred(self, values: Tensor) -> Tensor:
        return on_host(values) - self.mean(values)

    def variance(self, values: Tensor) -> float:
        """Over all the data."""
        return self.mean(self.centred(values).square()) / max(1 - self.factor, 1e-12)

    def read(self, terms: Terms | Tensor) -> Reading:
        """The mean over all the data. Its error is NaN if a single example or cell was seen."""
        values, cells, noise = terms if isinstance(terms, Terms) else Terms(terms)
        parts, cells = self.weighted(values), _coarser(cells, self.cells)
        mean, count = float(parts.mean()), len(parts)
        if not self.factor and self.weights is None:
            return Reading(mean, noise**2)
        if cells is not None:
            return self._read_cells(parts, cells)
        drawn, certain = 0.0, 1 - count * self.factor
        if self.chances is not None and self.places is not None:
            # Neighbours on the list stand for each other, and a certain example for none.
            order = self.places.argsort()
            order = order[self.chances[order] < 1]
            unseen = 1 - (self.chances[order][1:] + self.chances[order][:-1]) / 2
            drawn = float((unseen * parts[order].diff().square()).sum()) / (2 * count**2)
            certain = float((self.chances @ parts.square() / (parts @ parts)).nan_to_num(0))
        pooled = self.effect * self.factor * self.variance(values) if count > 1 else math.nan
        # The terms' spread holds the probes' noise, but for the share that sampling leaves alone.
        return Reading(mean, drawn + max(certain, 0) * noise**2, pooled)

    def _read_cells(self, parts: Tensor, cells: Tensor) -> Reading:
        _, cells, sizes = cells.unique(return_inverse=True, return_counts=True)
        if self.steps and self.cells is not None:
            batches = self.cells.bincount().double()
            sizes = torch.bincount(cells, batches.mean() / batches[self.cells])
        mean, means = float(parts.mean()), torch.bincount(cells, parts) / sizes
        spread = scatter(mean, sizes.tolist(), means.tolist())
        # The larger of the two factors counts, as both are for a variance that is low by chance.
        spread *= max(_rarity(sizes * (means - mean)) / student(max(len(sizes) - 1, 1)), 1)
        # The spread of whole batches already holds what their examples have in common.
        counted = self.cells is not None and not math.isnan(self.effect)
        factor = self.factor if counted else self.effect * self.factor
        if self.weights is None:
            return Reading(mean, 0.0, factor * spread)
        # As if each example's term were in proportion to its chance.
        uneven = mean**2 * max(float(self.weights.reciprocal().mean()) - 1, 0)
        return Reading(mean, spread / len(parts), factor * (spread + uneven))

    def stderr(self, terms: Terms | Tensor) -> float:
        return self.read(terms).estimate.stderr


def _rarity(deviations: Tensor) -> float:
    """A factor on their variance: (j + 2)/j if j like outliers hold it all, and else about 1.

    A sample with too few of a rare kind has both a low mean and a low variance.
    """
    share = deviations.pow(3).sum().square() / deviations.square().sum() ** 3
    return 1 + 2 * float(share.nan_to_num(0))


def _coarser(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The smallest cells that split no cell of either kind. Only those are independent."""
    if first is None or second is None:
        return second if first is None else first
    ends = first.numpy(), (second + first.max() + 1).numpy()
    links = coo_array(([True] * len(first), ends), shape=(ends[1].max() + 1,) * 2)
    return torch.from_numpy(connected_components(links, directed=False)[1])[first]


def scatter(whole: float, sizes: Sequence[float], values: Sequence[float]) -> float:
    """One example's variance, from the values of disjoint parts of these sizes. NaN from one."""
    if (freedom := len(values) - 1) < 1:
        return math.nan
    squares = sum(size * (value - whole) ** 2 for size, value in zip(sizes, values, strict=True))
    return squares / freedom * student(freedom)


def student(freedom: int) -> float:
    """The factor on a variance from few values, which often agree by chance.

    Two standard errors then cover as Student's t does, to second order in 1/freedom.
    """
    return (1 + 1.25 / freedom + 1.5 / freedom**2) ** 2


def skewed(mean: Estimate) -> Estimate:
    """For a mean of a few positive values, which vary less where they happen to be small.

    Two standard errors then reach as far above it as they do on a logarithmic scale.
    """
    if not (mean.value > 0 and mean.stderr < mean.value):
        return mean
    return Estimate(mean.value, mean.value * math.expm1(2 * mean.stderr / mean.value) / 2)


class Moment(NamedTuple):
    """A statistic of m examples. `effects` (m,) is m times each one's first-order effect on it.

    `stderr` is the error that these do not account for, such as that of random probes.
    """

    value: float
    effects: Tensor | None = None
    stderr: float = 0.0


def propagate(
    formula: Callable[..., Any], inputs: Sequence[Moment | Estimate], design: Design | None = None
) -> Estimate:
    """`formula` of the inputs as 0-d tensors, with the delta method's error.

    The inputs' own errors count as independent, and their effects as those of `design`'s examples.
    """
    point = torch.tensor([each.value for each in inputs], dtype=torch.float64, device="cpu")
    value, variance, effects = float(formula(*point)), 0.0, []
    for index, each in enumerate(inputs):
        own = each.effects if isinstance(each, Moment) and design else None
        if not each.stderr and own is None:
            continue
        moved = point.clone()
        moved[index] += (step := 1e-7 * (abs(each.value) or 1.0))
        slope = (float(formula(*moved)) - value) / step
        variance += (slope * each.stderr) ** 2 if each.stderr else 0.0
        effects += [] if own is None else [slope * on_host(own)]
    if design and effects:
        variance += design.stderr(torch.stack(effects).sum(0)) ** 2
    return Estimate(value, math.sqrt(variance))


def jackknife(
    statistic: Callable[[Tensor], Tensor], samples: Tensor, groups: int | None = 16
) -> Estimate:
    """A statistic of independent samples (along the first axis), with its standard error.

    That comes from leaving out each of `groups` groups in turn, or each sample. One has no error.
    """
    value = float(statistic(samples))
    if len(samples) == 1:
        return Estimate(value)
    labels = torch.arange(len(samples), device="cpu") % (groups or len(samples))
    left_out = torch.stack([statistic(samples[labels != label]) for label in labels.unique()])
    return Estimate(value, float(left_out.std(correction=0)) * math.sqrt(len(left_out) - 1))
