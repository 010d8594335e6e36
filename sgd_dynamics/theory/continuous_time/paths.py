"""Many paths through weight space, recorded on one grid of times."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sgd_dynamics.arguments import whole_number

_MAX_GIB = 4


@dataclass(frozen=True, eq=False)
class Paths:
    """The weights at `times` (records,), in `values` (paths, records, d)."""

    times: Tensor
    values: Tensor


def require_room(size: int, cure: str) -> None:
    """Refuse to hold paths that take `size` bytes, if that is over the limit."""
    gib = size / 2**30
    if gib > _MAX_GIB:
        raise ValueError(
            f"The records would take {gib:.1f} GiB, and the limit is {_MAX_GIB}. {cure}"
        )


def record(steps: Iterator[Tensor], total: int, every: int, dt: float) -> Paths:
    """Keep the start, every `every`-th and the last of `total` steps, each (paths, d), dt apart."""
    records = math.ceil(total / whole_number("record_every", every, minimum=1)) + 1
    start = next(steps)
    require_room(records * start.nbytes, "Raise record_every, or take fewer paths.")
    values = start.new_empty(len(start), records, start.shape[1])
    values[:, 0] = start
    for step, points in enumerate(steps, start=1):
        if step % every == 0 or step == total:
            values[:, math.ceil(step / every)] = points
    recorded = (torch.arange(records, dtype=torch.float64) * every).clamp(max=total)
    return Paths(recorded * dt, values)
