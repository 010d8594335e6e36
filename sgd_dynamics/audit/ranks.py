"""What the audit exchanges between ranks. Alone, each exchange returns what it was given."""

from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

from sgd_dynamics.objective import collectives

T = TypeVar("T")


class Ranks:
    """The process group, if there is one and it is `wanted`."""

    def __init__(self, wanted: bool, device: torch.device) -> None:
        grouped = wanted and dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
        on_cpu = not grouped or "gloo" in dist.get_backend()
        self._device = torch.device("cpu") if on_cpu else device

    def together(self) -> AbstractContextManager[None]:
        """A block that fails on all ranks if it fails on one."""
        return nullcontext() if self.size == 1 else collectives.agreement(self._device)

    def sum(self, values: np.ndarray) -> np.ndarray:
        if self.size == 1:
            return values
        total = torch.tensor(values, device=self._device)
        collectives.all_reduce(total)
        return total.cpu().numpy()

    def all(self, flag: bool) -> bool:
        return bool(self.sum(np.array([int(flag)]))[0] == self.size)

    def gather(self, item: T) -> list[T]:
        if self.size == 1:
            return [item]
        self.all(True)  # a gather alone would wait for a rank that has failed
        return collectives.gather(item)
