"""Keeps the C allocator from returning, after each product, the pages that the next one needs."""

import math

import torch
from torch import Tensor

PIECE = 16 * 2**20  # glibc serves up to 32 MiB from its heap, once it has seen such a block freed
MOST = 512 * 2**20


def hold_heap(working_bytes: float, held: Tensor | None) -> Tensor:
    """A block above that much free heap, which stays mapped for as long as the block lives.

    The allocator returns memory only from the top of its heap. Without this, page faults take up
    to a third of a product's time. Nothing here is ever written, so it costs no memory itself.
    """
    torch.empty(2 * PIECE - 2**16, dtype=torch.uint8, device="cpu")
    count = 1 + math.ceil(min(working_bytes, MOST) / PIECE)
    pieces = [torch.empty(PIECE, dtype=torch.uint8, device="cpu") for _ in range(count)]
    return max(pieces if held is None else [*pieces, held], key=Tensor.data_ptr)
