"""Collective operations that no rank is left waiting in when another has failed.

Inside `agreement`, a roll call precedes each operation: every rank says how many numbers it is
about to send, or that it has left the block. Unless all say the same, all give the block up.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_FINISHED, _FAILED = -1, -2


class RankError(RuntimeError):
    """Work that the ranks share has failed on at least one of them."""


@dataclass
class _Roll:
    device: torch.device
    broken: bool = False

    def call(self, answer: int) -> bool:
        """Whether all ranks have given the same answers so far, and none has failed."""
        if not self.broken:
            extremes = torch.tensor([answer, -answer], device=self.device)
            dist.all_reduce(extremes, dist.ReduceOp.MAX)
            highest, negated_lowest = extremes.tolist()
            self.broken = highest != -negated_lowest or highest == _FAILED
        return not self.broken


_roll: ContextVar[_Roll | None] = ContextVar("roll", default=None)


@contextmanager
def agreement(device: torch.device) -> Iterator[None]:
    """If the block raises on any rank, it raises on all, with the same message.

    Where every rank met the same error it is that error, and else a `RankError`.
    """
    roll, failure = _Roll(device), None
    token = _roll.set(roll)
    try:
        yield
    except Exception as error:
        failure = error
    finally:
        _roll.reset(token)
    if roll.call(_FINISHED if failure is None else _FAILED):
        return
    own = failure is not None and not isinstance(failure, RankError)
    causes = gather(f"{type(failure).__name__}: {failure}" if own else None)
    if failure is not None and own and len(set(causes)) == 1:
        raise failure
    named = (f"On rank {rank}, {cause}" for rank, cause in enumerate(causes) if cause)
    raise RankError(next(named, "One rank gave up a part of the shared work.")) from failure


def all_reduce(tensor: Tensor, op: Any = None) -> None:
    """In place; a sum unless `op` is another `ReduceOp`."""
    _answer(tensor)
    dist.all_reduce(tensor, dist.ReduceOp.SUM if op is None else op)


def broadcast(tensor: Tensor) -> None:
    """Give every rank the first's values, in place."""
    _answer(tensor)
    dist.broadcast(tensor, src=0)


def gather(value: Any) -> list[Any]:
    """Every rank's plain value."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def roll_call() -> None:
    """Before operations that others make, such as FSDP: raise if another rank has failed."""
    _answer(torch.empty(0))


def _answer(tensor: Tensor) -> None:
    if (roll := _roll.get()) and not roll.call(tensor.numel()):
        raise RankError("Another rank has failed.")
