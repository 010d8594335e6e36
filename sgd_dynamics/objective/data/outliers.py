"""Whether a few examples are so large that a sample which misses them says little of the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.examples import Examples
from sgd_dynamics.objective.data.trees import tensors

EXPECTED, SHARE, HEAVIER = 3, 0.25, 3
SMALL_VALUES = 2**21
MOST_WITH_OUTLIERS = 2**17  # examples that are read to find them


def has_outliers(dataset: Any, sample: Examples) -> bool:
    """As the tensors in memory show, or else the sample, whose tail then is heavy too.

    A squared gradient grows about as the fourth power of a row's norm.
    """
    if len(sample) >= sample.population:
        return False
    columns = (*stored_columns(dataset), *_columns(sample))
    return any(is_concentrated(terms, len(sample)) for terms in _fourth_powers(columns))


def heft(sample: Examples) -> list[float]:
    """For each of its real tensors, the mean fourth power of a row's norm."""
    return [float(terms.nanmean()) for terms in _fourth_powers(_columns(sample))]


def _columns(sample: Examples) -> Sequence[Tensor]:
    first, *other_shapes = sample.batches
    return tensors(first.data) if first.divisible and not other_shapes else ()


def _fourth_powers(columns: Sequence[Tensor]) -> Iterator[Tensor]:
    real = (t for t in columns if t.is_floating_point() and t.layout == torch.strided and t.dim())
    return (row_norms(t).cpu().double() ** 4 for t in real)


def row_norms(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor.detach().reshape(len(tensor), -1), dim=1)


def is_small(sample: Examples) -> bool:
    """Whether all the data holds so few values that reading it costs next to nothing."""
    values = sum(t.numel() for batch in sample.batches for t in tensors(batch.data))
    return 0 < values * sample.population <= SMALL_VALUES * len(sample)


def is_concentrated(terms: Tensor, sample: int) -> bool:
    """Whether much of their sum lies in so few that a `sample` holds only EXPECTED on average."""
    terms, rare = terms.nan_to_num(0), EXPECTED * len(terms) // max(sample, 1024)
    return bool(terms.topk(rare).values.sum() > SHARE * terms.sum())


def stored_columns(dataset: Any) -> Sequence[Tensor]:
    """The tensors in memory that its examples are rows of, if that is known."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if isinstance(dataset, TensorDataset):
        return dataset.tensors
    return tensors(dataset.data) if isinstance(dataset, Batch) else ()


@dataclass
class Surprise:
    """Of the largest pool so far: its `size` and `heft`. One of `found` examples had far more.

    Whoever acts on that resets `is_new`.
    """

    size: int = 0
    heft: list[float] = field(default_factory=list)
    found: int = 0
    is_new: bool = False

    def see(self, pool: Examples) -> None:
        if len(pool) > self.size:
            before, self.size, self.heft = self.heft, len(pool), heft(pool)
            if any(new > HEAVIER * old for new, old in zip(self.heft, before, strict=False)):
                self.found, self.is_new = self.size, True
