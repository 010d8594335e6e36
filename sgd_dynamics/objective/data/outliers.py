"""Whether a few examples are so large that a sample which misses them says little of the rest."""

from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset

from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.trees import tensors

EXPECTED, SHARE = 3, 0.25


def has_outliers(dataset: Any, sample: int) -> bool:
    """Of tensors in memory. A squared gradient grows about as the fourth power of a row's norm.

    The largest rows count, as many as would give a `sample` only EXPECTED of them on average.
    """
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if not isinstance(dataset, TensorDataset | Batch):
        return False
    for column in dataset.tensors if isinstance(dataset, TensorDataset) else tensors(dataset.data):
        if (
            column.is_floating_point()
            and not column.is_sparse
            and column.dim()
            and len(column) > sample
        ):
            norms = torch.linalg.vector_norm(column.detach().reshape(len(column), -1), dim=1)
            powers = norms.cpu().double().nan_to_num(0) ** 4
            rare = EXPECTED * len(column) // max(sample, 1024)
            if powers.topk(rare).values.sum() > SHARE * powers.sum():
                return True
    return False
