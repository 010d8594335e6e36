"""All that a solver knows of a matrix."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

MANY_SIGNS = 2**15
_OCTETS = torch.tensor([[1 - 2 * (i >> j & 1) for j in range(8)] for i in range(256)], device="cpu")


class Operator(Protocol):
    """A symmetric d × d matrix, known by its products with blocks of shape (d, m)."""

    @property
    def dim(self) -> int: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def device(self) -> torch.device: ...

    def __matmul__(self, block: Tensor) -> Tensor: ...


class FunctionOperator:
    """The operator of a function from (dim, m) to (dim, m), with the dtype and device of `like`."""

    def __init__(self, product: Callable[[Tensor], Tensor], dim: int, like: Tensor) -> None:
        self._product = product
        self.dim, self.dtype, self.device = dim, like.dtype, like.device

    def __matmul__(self, block: Tensor) -> Tensor:
        return self._product(block)


def random_signs(shape: tuple[int, ...], like: Tensor, generator: torch.Generator) -> Tensor:
    """Independent ±1 entries, with the dtype and device of `like`."""
    if (count := math.prod(shape)) >= MANY_SIGNS and like.is_cpu:
        # Drawing is the slow part, so each draw gives eight.
        octets = torch.randint(256, (math.ceil(count / 8),), generator=generator, device="cpu")
        return torch.embedding(_OCTETS.to(like), octets).view(-1)[:count].view(shape)
    return like.new_empty(shape).random_(2, generator=generator).mul_(2).sub_(1)


def fixed_noise(like: Sequence[Tensor]) -> list[Tensor]:
    """Independent standard normal tensors like these, the same at every call."""
    generator = torch.Generator(like[0].device).manual_seed(0)
    return [torch.empty_like(tensor).normal_(generator=generator) for tensor in like]
