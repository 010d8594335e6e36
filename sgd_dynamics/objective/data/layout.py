"""Where the examples lie in a tensor."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor


class Layout(NamedTuple):
    """Examples run along `axis`, in blocks (batch × time) or `interleaved` (time × batch)."""

    axis: int = 0
    interleaved: bool = False

    def split(self, tensor: Tensor, n: int) -> Tensor:
        """A view (n, ...) in which `axis` keeps each example's own part."""
        if self.interleaved:
            return tensor.unflatten(self.axis, (-1, n)).movedim(self.axis + 1, 0)
        return tensor.unflatten(self.axis, (n, -1)).movedim(self.axis, 0)

    def join(self, parts: Tensor) -> Tensor:
        """The inverse of `split`."""
        return parts.movedim(0, self.axis + self.interleaved).flatten(self.axis, self.axis + 1)

    def scale(self, tensor: Tensor, weights: Tensor) -> Tensor:
        """Multiply each example's part by its weight."""
        repeats = tensor.shape[self.axis] // len(weights)
        if repeats > 1:
            repeat = weights.repeat if self.interleaved else weights.repeat_interleave
            weights = repeat(repeats)
        return tensor * weights.view(-1, *[1] * (tensor.dim() - self.axis - 1))


def candidates(tensor: Tensor, n: int) -> Iterator[Layout]:
    """The layouts that the shape allows for n examples, likeliest first."""
    for axis, size in enumerate(tensor.shape):
        if size == n:
            yield Layout(axis)
    for axis, size in enumerate(tensor.shape):
        if size > n and size % n == 0:
            yield Layout(axis)
            yield Layout(axis, interleaved=True)
