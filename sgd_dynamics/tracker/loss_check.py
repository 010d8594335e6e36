"""Checks that the loss a tracker was given is the one that a framework's trainer descends."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from sgd_dynamics.objective import untouched
from sgd_dynamics.objective.model.snapshot import Forward, Snapshot


@contextmanager
def rehearsal(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    forward: Forward | None,
    modes: tuple[bool, ...] | None = None,
) -> Iterator[Callable[[Any], float]]:
    """Yields our loss as a function of a batch. The model runs as it is, but keeps no trace."""
    snapshot = Snapshot(model, loss_fn, forward, None, modes)
    weights = snapshot.unflatten(snapshot.theta)
    no_rewrites: Any = lambda *_: nullcontext()  # noqa: E731

    def loss(batch: Any) -> float:
        return float(snapshot.loss(*snapshot.predict(snapshot.place(batch))))

    with untouched(snapshot.device), torch.no_grad(), snapshot.installed(weights, no_rewrites):
        yield loss


def require_same_loss(ours: Sequence[float], theirs: float, tolerance: float) -> None:
    """Raise unless `theirs` is within a relative `tolerance`, and the spread, of our draws."""
    spread = max(ours) - min(ours)
    if any(math.isclose(loss, theirs, rel_tol=tolerance, abs_tol=spread + 1e-8) for loss in ours):
        return
    raise ValueError(
        f"On one batch the trainer's loss is {theirs:.6g}, but DynamicsCallback's is "
        f"{ours[0]:.6g}, so it would measure another function than training descends. Pass the "
        "loss_fn and forward= that match the training step, or check_loss=False if the difference "
        "is intended."
    )
