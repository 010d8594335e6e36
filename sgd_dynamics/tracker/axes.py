"""Which of a ready batch's first two dimensions runs over its examples."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from sgd_dynamics.objective import untouched
from sgd_dynamics.objective.autograd import pull
from sgd_dynamics.objective.chunking.steps import pass_loss
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.trees import map_tensors, tensors
from sgd_dynamics.objective.model.snapshot import Snapshot

COLUMNS = 4
EITHER = (
    "The model treats each position alone, so examples were counted along a batch's first "
    "dimension. If time comes first, n, b, the gradient covariance and any alert about mixing are "
    "wrong: put the examples first, and transpose in forward=."
)


def of_examples(
    snapshot_now: Callable[[], Snapshot], batch: Batch, is_cut: bool
) -> Literal["first", "second", "either"]:
    """Examples count alike in any order, and a model mixes positions rather than examples.

    The second sign is the weaker one, and does not count for a batch that `is_cut` from tensors.
    """
    shapes = {tensor.shape[:2] for tensor in tensors(batch.data)}
    if len(shapes) != 1 or len(shape := shapes.pop()) < 2 or min(shape) < 2:
        return "first"
    with suppress(Exception), untouched(), warnings.catch_warnings(action="ignore"):
        snapshot, data = snapshot_now(), map_tensors(lambda t: t[:, :COLUMNS], batch.data)
        gradient = partial(_gradient_after_rolling, snapshot, data)
        plain = gradient()
        along = (gradient(0) - plain).norm()
        if along > 1e-4 * plain.norm() and along > 100 * (gradient(1) - plain).norm():
            return "second"
        if not (is_cut or _mixes(snapshot, data, 1)):
            return "second" if _mixes(snapshot, data, 0) else "either"
    return "first"


def _gradient_after_rolling(snapshot: Snapshot, data: Any, *axes: int) -> Tensor:
    data = map_tensors(Tensor.clone, data)
    for axis in axes:
        data = map_tensors(partial(torch.roll, shifts=1, dims=axis), data)
    with untouched(snapshot.device):
        loss = pass_loss(snapshot, weights := snapshot.weights(), data, 0)
        return snapshot.flatten(pull([loss], [torch.ones_like(loss)], weights))


def _mixes(snapshot: Snapshot, data: Any, axis: int) -> bool:
    """Whether the outputs for the first half along that axis depend on the other half."""

    def half(tensor: Tensor) -> Tensor:
        return tensor.narrow(axis, 0, tensors(data)[0].shape[axis] // 2)

    def output(part: Any) -> Tensor:
        with untouched(snapshot.device), snapshot.running(snapshot.weights()) as (program, _):
            return tensors(program.predict(snapshot.place(map_tensors(Tensor.clone, part))))[0]

    whole, alone = half(output(data)), output(map_tensors(half, data))
    return whole.shape != alone.shape or bool((whole - alone).norm() > 1e-4 * whole.norm())
