"""Loss and accuracy on the training and test examples."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sgd_dynamics.experiments.data import Data
from sgd_dynamics.linalg import Estimate

SCORES = ("train/loss", "train/accuracy", "test/loss", "test/accuracy")
_CHUNK_VALUES = 2**19


def evaluate(
    model: nn.Module,
    loss_fn: Callable[[Tensor, Tensor], Tensor],
    data: Data,
    limit: int | None = None,
) -> dict[str, Any]:
    """train/loss, train/accuracy and the same for test, with the model in evaluation mode.

    Each is an `Estimate` from a fixed random subset of at most `limit` examples. Its standard error
    is that of the subset against the whole set, so it is 0 where all examples were used.
    """
    metrics = {}
    for name, examples in (("train", data.train), ("test", data.test)):
        if examples is None:
            continue
        inputs, labels = examples
        n = len(labels)
        rows = torch.randperm(n, generator=torch.Generator().manual_seed(0))[:limit]
        outputs, labels = _predict(model, inputs, rows), labels[rows]
        losses = torch.vmap(loss_fn)(outputs[:, None], labels[:, None])
        metrics[f"{name}/loss"] = _mean(losses, n)
        metrics[f"{name}/accuracy"] = _mean(outputs.argmax(1) == labels, n)
    return metrics


@torch.no_grad()
def _predict(model: nn.Module, inputs: Tensor, rows: Tensor) -> Tensor:
    modes = {module: module.training for module in model.modules()}
    chunk = max(1, _CHUNK_VALUES // inputs[0].numel())
    model.eval()
    try:
        return torch.cat([model(inputs[part]) for part in rows.split(chunk)])
    finally:
        for module, training in modes.items():
            module.training = training


def _mean(values: Tensor, population: int) -> Estimate:
    """The mean of m of n values drawn without replacement, ± s·√((1 − m/n)/m)."""
    values, m = values.cpu().double(), len(values)
    if m == population:
        return Estimate(values.mean().item())
    return Estimate(values.mean().item(), values.std().item() * math.sqrt((1 - m / population) / m))
