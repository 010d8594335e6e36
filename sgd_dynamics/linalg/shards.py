"""Vectors of which each rank holds only a part."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Shards:
    """This rank holds part `index` of `count`, and all parts together have `entries` entries.

    `total` adds a tensor up over the parts. Every rank must make the same calls, and gets the same
    results. The defaults describe whole vectors.
    """

    index: int = 0
    count: int = 1
    entries: int | None = None
    total: Callable[[Tensor], Tensor] = lambda tensor: tensor

    def dot(self, a: Tensor, b: Tensor) -> float:
        return float(self.total((a * b).sum()))

    def norm(self, vector: Tensor) -> float:
        return math.sqrt(self.dot(vector, vector)) if self.entries else float(vector.norm())


WHOLE = Shards()


def local(tensor: Any) -> Any:
    """This rank's part of a `DTensor`, which shares its memory. Anything else is left as it is."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor
