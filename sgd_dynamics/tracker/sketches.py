"""Short stand-ins for gradients, on the host, which keep squared distances on average."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from sgd_dynamics.linalg.shards import local

COORDINATES = 512  # of each weight
FOLDED = 16_381  # It is prime, so that no layer's rows line up.


def sketch(gradients: Mapping[str, Tensor]) -> Tensor:
    """Fixed random coordinates of each gradient, scaled up for those that are left out."""
    parts = []
    for gradient in gradients.values():
        flat = _flat(gradient)
        picked = flat[_coordinates(len(flat)).to(flat.device)].float()
        parts.append(picked * math.sqrt(len(flat) / max(1, len(picked))))
    return torch.cat([part.to(parts[-1].device) for part in parts]).cpu()


def folded(gradients: Iterable[Tensor]) -> Tensor:
    """All coordinates, laid out in rows of `FOLDED` that are added up with fixed random signs.

    Unlike a `sketch`, it cannot miss the few rows that make up an embedding's gradient.
    """
    total, start = None, 0
    for flat in map(_flat, gradients):
        end = start + len(flat)
        rows = pad(flat, (start % FOLDED, -end % FOLDED)).float().view(-1, FOLDED)
        generator = torch.Generator().manual_seed(start)
        coins = torch.randint(2, (len(rows), 1), generator=generator, device="cpu")
        part = rows.mul_((2 * coins - 1).to(rows)).sum(0)
        total, start = part if total is None else total + part.to(total), end
    return torch.empty(0, device="cpu") if total is None else total[:start].cpu()


def _flat(gradient: Tensor) -> Tensor:
    return local(gradient.detach()).to_dense().reshape(-1)


@lru_cache(maxsize=256)
def _coordinates(size: int) -> Tensor:
    if size <= COORDINATES:
        return torch.arange(size, device="cpu")
    generator = torch.Generator().manual_seed(size)
    return torch.randint(size, (COORDINATES,), generator=generator, device="cpu")
