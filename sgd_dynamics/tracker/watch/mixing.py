"""Notices a badly mixed order from the gradients of the steps that follow each measurement.

Under a uniform shuffle a batch's gradient g_B is the whole gradient g plus noise, whatever the
optimizer did before, and neighbouring batches' noises are independent. So

    ‖g_B − g‖² / max(tr C / b, ½‖g_B′ − g_B‖²)

is at most about 1. It is larger where neighbouring batches share their error. Momentum and
oscillation cannot raise it, since g and g_B are taken at the same weights.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.linalg.shards import local
from sgd_dynamics.run import Record
from sgd_dynamics.stability import Setting

COORDINATES = 512  # of each weight
STEPS, GAP = 4, 8  # Gradients after a measurement, and the least steps between two such looks.
FEWEST = 2
# The ratios' geometric mean is a finding if it is above LEVEL by this much over about √count.
LEVEL, MARGIN = 1.5, 1.0


def sketch(gradients: Mapping[str, Tensor]) -> Tensor:
    """Fixed random coordinates on the host, scaled to keep squared norms on average."""
    parts = []
    for gradient in gradients.values():
        flat = local(gradient.detach()).to_dense().reshape(-1)
        picked = flat[_coordinates(len(flat)).to(flat.device)].float()
        parts.append(picked * math.sqrt(len(flat) / max(1, len(picked))))
    return torch.cat(parts).cpu()


@lru_cache(maxsize=256)
def _coordinates(size: int) -> Tensor:
    if size <= COORDINATES:
        return torch.arange(size, device="cpu")
    generator = torch.Generator().manual_seed(size)
    return torch.randint(size, (COORDINATES,), generator=generator, device="cpu")


@dataclass
class Mixing:
    """`sketches` holds g and then the batches' gradients, of the weights with these `names`."""

    names: list[str] = field(default_factory=list)
    sketches: list[Tensor] = field(default_factory=list)
    noise: float = 0.0
    allowance: float = 1.0
    next_step: int = 0
    count: int = 0
    total: float = 0.0

    def measured(
        self, gradient: Mapping[str, Tensor], examples: float, record: Record, setting: Setting
    ) -> None:
        if self.sketches and len(self.sketches) == 1 and self.next_step == record["step"] + GAP:
            self.sketches, self.next_step = [], 0  # This step is measured again.
        if self.sketches or record["step"] < self.next_step or setting.full_batch or not gradient:
            return
        self.names, self.sketches = list(gradient), [sketch(gradient)]
        self.next_step = record["step"] + GAP
        trace = record.get("covariance/trace", 0.0)
        self.noise = trace / setting.batch_size if math.isfinite(trace) else 0.0
        # The measured g has the noise of its own examples.
        self.allowance = 1 + setting.batch_size / examples

    def see(self, weights: Mapping[str, Tensor], factor: float) -> dict[str, Any]:
        """`weights` hold a gradient `factor` times the batch's. Returns a row's values."""
        held = {name: weights.get(name, torch.empty(0)) for name in self.names}
        seen = sketch(
            {k: torch.zeros_like(p) if p.grad is None else p.grad for k, p in held.items()}
        )
        if seen.shape != self.sketches[0].shape or not factor > 0:
            self.sketches = []
            return {}
        self.sketches.append(seen / factor)
        if len(self.sketches) <= STEPS:
            return {}
        error, *changes = torch.stack(self.sketches).diff(dim=0).double().square().sum(1).tolist()
        noise, self.sketches = self.allowance * max(self.noise, statistics.mean(changes) / 2), []
        if not (0 < error < math.inf and 0 < noise < math.inf):
            return {}
        self.count, self.total = self.count + 1, self.total + math.log(error / noise)
        return {"order/noise_ratio": math.exp(self.total / self.count)}

    def alert(self) -> str | None:
        if self.count < FEWEST:
            return None
        mean = self.total / self.count
        if mean < math.log(LEVEL) + MARGIN / math.sqrt(self.count - 1.5):
            return None
        return (
            "The data looks badly mixed: neighbouring batches err in the same direction, with "
            f"{math.exp(mean):.2g} times the variance of a uniform shuffle. "
            "sgd_dynamics.audit_order(model, loss_fn, loader) says what to change."
        )
