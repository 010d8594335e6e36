"""The error of measuring on a subset, for values that have no term for each example."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import TypeVar

import torch

from sgd_dynamics.estimation.sample import uniform_design
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.objective import Objective
from sgd_dynamics.statistics import scatter

K = TypeVar("K", bound=Hashable)
PARTS = 8
MIN_PARTS = 4


def representative(objective: Objective, indices: torch.Tensor) -> Objective:
    """The objective of some examples, scaled to stand for all of them if the loss is a sum."""
    factor = objective.n / len(indices) if objective.reduction == "sum" else 1.0
    return objective.subset(indices).rescaled(factor)


def with_subset_error(
    objective: Objective,
    factor: float,
    values: Mapping[K, Estimate],
    measure: Callable[[Objective], Mapping[K, Estimate]],
    unshrunk: Collection[K] = (),
) -> dict[K, Estimate]:
    """Add an error from how far `measure` on disjoint parts of the examples lies from `values`.

    `factor` is the objective's `batch_variance_factor` as a subset of all the data.
    That distance shrinks with the root of the number of parts, as a mean's does, except for the
    keys `unshrunk`. Those are for what settles more slowly, such as eigenvectors whose values
    are close, or a sum over coordinates that few examples reach.
    The parts together cost one more measurement. The error is NaN if there are too few of them.
    """
    if not factor:
        return dict(values)
    parts = _parts(objective)
    if not parts:
        return {key: Estimate(estimate.value, math.nan) for key, estimate in values.items()}
    size, effect = len(parts[0]), uniform_design(objective, objective.n).effect
    results = [measure(representative(objective, part)) for part in parts]

    def widened(key: K, whole: Estimate) -> Estimate:
        sizes = [objective.n if key in unshrunk else size] * len(parts)
        variance = (
            effect * factor * scatter(whole.value, sizes, [result[key].value for result in results])
        )
        return Estimate(whole.value, math.sqrt(whole.stderr**2 + variance))

    return {key: widened(key, whole) for key, whole in values.items()}


def halves(objective: Objective) -> list[Objective]:
    """Two disjoint halves of the examples, each standing for all; none if there are too few."""
    parts = _parts(objective)
    count = len(parts) // 2
    sides = (parts[:count], parts[count : 2 * count]) if parts else ()
    return [representative(objective, torch.cat(side)) for side in sides]


def _parts(objective: Objective) -> list[torch.Tensor]:
    """Indices in parts of one size, which keep batch norm's groups whole."""
    examples = objective.examples
    unit = (examples.batch_size or objective.n) if objective.interacting else 2
    count = min(PARTS, objective.n // unit)
    if count < MIN_PARTS or not all(batch.divisible for batch in examples.batches):
        return []
    size = objective.n // unit // count * unit
    return list(torch.arange(count * size, device="cpu").split(size))
