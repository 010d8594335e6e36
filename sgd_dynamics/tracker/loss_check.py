"""Checks that the loss a tracker was given is the one that a framework's trainer descends."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from sgd_dynamics.objective import untouched
from sgd_dynamics.objective.model.calling import Forward
from sgd_dynamics.objective.model.snapshot import Snapshot


@contextmanager
def rehearsal(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    forward: Forward | None,
    modes: tuple[bool, ...] | None = None,
) -> Iterator[tuple[nn.Module, Callable[[Any], float]]]:
    """Yields a throwaway copy of the model, and our loss on it as a function of a batch."""
    snapshot = Snapshot(model, loss_fn, forward, None, modes)
    # Gradients stay on, since the model or the loss may differentiate.
    with untouched(snapshot.device), snapshot.running(snapshot.weights(), None) as (program, _):
        yield (
            program.model,
            lambda data: float(program.loss(*program.predict(snapshot.place(data))).detach()),
        )


def require_same_loss(ours: float, theirs: float, tolerance: float) -> None:
    """Raise unless the two agree within a relative `tolerance`."""
    if math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=1e-8):
        return
    raise ValueError(
        f"On one batch the trainer's loss is {theirs:.6g}, but DynamicsCallback's is "
        f"{ours:.6g}, so it would measure another function than training descends. Pass the "
        "loss_fn and forward= that match the training step, or check_loss=False if the difference "
        "is intended."
    )
