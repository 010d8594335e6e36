"""Vectors that are known up to sampling noise, and how well two of them agree."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from sgd_dynamics.linalg import Estimate
from sgd_dynamics.statistics import jackknife

# A regression over fewer groups could add more noise than it removes.
_GROUPS_FOR_CONTROL = 8


@dataclass(frozen=True, eq=False)
class VectorEstimate:
    """A vector, held as independent unbiased estimates: `groups` is (J, d). One row means exact."""

    groups: Tensor = field(repr=False)

    @property
    def is_exact(self) -> bool:
        return len(self.groups) == 1

    @cached_property
    def value(self) -> Tensor:
        """The estimate, (d,)."""
        return self.groups.mean(0)

    @cached_property
    def stderr(self) -> Tensor:
        """The root of the expected squared length of the error in `value`; a scalar, 0 if exact."""
        if self.is_exact:
            return self.groups.new_zeros(())
        count = len(self.groups)
        return (self.groups - self.value).norm() / math.sqrt(count * (count - 1))

    def along(self, direction: Tensor) -> Estimate:
        """The inner product with `direction` (d,)."""
        projected = VectorEstimate(self.groups @ direction.to(self.groups)[:, None])
        return Estimate(float(projected.value), float(projected.stderr))

    def length(self) -> Estimate:
        """The true vector's length. Unlike `value.norm()`, it is not inflated by the noise."""
        gram = (self.groups @ self.groups.T).cpu()
        square = float(_square(gram).clamp(min=0))
        groups = torch.arange(len(gram))
        error = jackknife(lambda rows: _square(gram[rows][:, rows]), groups, None).stderr
        return Estimate(math.sqrt(square), math.sqrt(square + error) - math.sqrt(square))


def group_count(dim: int) -> int:
    """How many groups to keep of a vector of this length: fewer where 32 would pass 512 MiB."""
    return 32 if dim <= 2**21 else _GROUPS_FOR_CONTROL


class Tally:
    """Deals independent samples to groups in turn, so that memory does not grow with them."""

    def __init__(self, groups: int) -> None:
        self.count = 0
        self._groups = groups
        self._sums: list[Tensor] = []

    def add(self, samples: Tensor) -> None:
        """Add samples (m, d)."""
        for offset in range(min(len(samples), self._groups)):
            total = samples[offset :: self._groups].sum(0, dtype=torch.float64)
            group = (self.count + offset) % self._groups
            if group < len(self._sums):
                self._sums[group] += total
            else:
                self._sums.append(total)
        self.count += len(samples)

    def means(self) -> Tensor:
        """The mean of each group, (J, d), in float64."""
        sizes = [len(range(group, self.count, self._groups)) for group in range(len(self._sums))]
        sums = torch.stack(self._sums)
        return sums.div_(sums.new_tensor(sizes)[:, None])


def controlled(groups: Tensor, controls: Tensor) -> Tensor:
    """`groups` (J, d) less the multiple of the zero-mean `controls` (J, d) that explains them best.

    Each group's multiple is fitted on the other groups, so every row stays unbiased.
    """
    if len(groups) < _GROUPS_FOR_CONTROL:
        return groups
    covariances = _others_scatter(groups @ controls.T)
    variances = _others_scatter(controls @ controls.T)
    slopes = torch.where(variances > 0, covariances / variances, 0)
    return groups - slopes[:, None] * controls


def _others_scatter(gram: Tensor) -> Tensor:
    """For each j, Σ (a_i − ā)·(b_i − b̄) over the rows i ≠ j, from the products a_i·b_l."""
    own = gram.diagonal()
    all_pairs = gram.sum() - gram.sum(0) - gram.sum(1) + own
    return own.sum() - own - all_pairs / (len(gram) - 1)


@dataclass(frozen=True)
class Agreement:
    """Cosine and length ratio (prediction over measurement); NaN if either is lost in noise."""

    cosine: Estimate
    length_ratio: Estimate

    def __str__(self) -> str:
        if math.isnan(self.cosine.value):
            return "lost in noise"
        return (
            f"cosine {self.cosine.value:.3f} ± {self.cosine.stderr:.3f}, "
            f"length ratio {self.length_ratio.value:.3f} ± {self.length_ratio.stderr:.3f}"
        )


def agreement(prediction: VectorEstimate, measurement: VectorEstimate) -> Agreement:
    """Compare two independent estimates, corrected for the noise in both.

    Noise lengthens a vector, which would lower the cosine. Squared lengths are therefore taken
    from products of different groups, and the cosine can pass 1 by about its standard error.
    Errors are by the jackknife. A length within three of them of zero is lost in noise.
    """
    first, second = prediction.groups, measurement.groups.to(prediction.groups)
    if first.shape[1] != second.shape[1]:
        raise ValueError(
            f"The prediction has {first.shape[1]} parameters and the measurement "
            f"{second.shape[1]}: make both from one objective"
        )
    lengths = prediction.length(), measurement.length()
    if not all(length.value > 3 * length.stderr for length in lengths):
        return Agreement(Estimate(math.nan, math.nan), Estimate(math.nan, math.nan))
    firsts, seconds = (first @ first.T).cpu(), (second @ second.T).cpu()
    cross = (first @ second.T).cpu()

    def cosine(rows: Tensor, columns: Tensor) -> Tensor:
        squares = _square(firsts[rows][:, rows]) * _square(seconds[columns][:, columns])
        return cross[rows][:, columns].mean() / squares.sqrt()

    def ratio(rows: Tensor, columns: Tensor) -> Tensor:
        return (_square(firsts[rows][:, rows]) / _square(seconds[columns][:, columns])).sqrt()

    def estimate(statistic: Callable[[Tensor, Tensor], Tensor]) -> Estimate:
        rows, columns = torch.arange(len(first)), torch.arange(len(second))
        by_rows = jackknife(lambda kept: statistic(kept, columns), rows, None)
        by_columns = jackknife(lambda kept: statistic(rows, kept), columns, None)
        return Estimate(by_rows.value, math.hypot(by_rows.stderr, by_columns.stderr))

    return Agreement(estimate(cosine), estimate(ratio))


def _square(gram: Tensor) -> Tensor:
    """An unbiased squared length of the groups' common mean, from their Gram matrix."""
    count = len(gram)
    return gram[0, 0] if count == 1 else (gram.sum() - gram.trace()) / (count * (count - 1))
