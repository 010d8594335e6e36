"""Whether a few examples are so large that a sample which misses them says little of the rest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.trees import tensors

EXPECTED, SHARE = 3, 0.25
SMALL_VALUES = 2**21
MOST_WITH_OUTLIERS = 2**17  # examples that are read to find them


def has_outliers(dataset: Any, sample: int) -> bool:
    """Of tensors in memory. A squared gradient grows about as the fourth power of a row's norm."""
    for column in _columns(dataset):
        dense = column.is_floating_point() and not column.is_sparse and column.dim()
        if dense and len(column) > sample:
            norms = torch.linalg.vector_norm(column.detach().reshape(len(column), -1), dim=1)
            if is_concentrated(norms.cpu().double() ** 4, sample):
                return True
    return False


def is_small(dataset: Any) -> bool:
    """Whether it is tensors in memory, and reading them all costs next to nothing."""
    parts = dataset if isinstance(dataset, list) and isinstance(dataset[0], Batch) else [dataset]
    return 0 < sum(column.numel() for part in parts for column in _columns(part)) <= SMALL_VALUES


def is_concentrated(terms: Tensor, sample: int) -> bool:
    """Whether much of their sum lies in so few that a `sample` holds only EXPECTED on average."""
    terms, rare = terms.nan_to_num(0), EXPECTED * len(terms) // max(sample, 1024)
    return bool(terms.topk(rare).values.sum() > SHARE * terms.sum())


def _columns(dataset: Any) -> Sequence[Tensor]:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if isinstance(dataset, TensorDataset):
        return dataset.tensors
    return tensors(dataset.data) if isinstance(dataset, Batch) else ()
