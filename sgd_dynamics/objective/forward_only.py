"""The loss of given batches at other weights, by forward passes alone."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sgd_dynamics.linalg.shards import WHOLE, Shards
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.isolation import untouched
from sgd_dynamics.objective.layers.kernels import inner_products
from sgd_dynamics.objective.layers.rewrites import Rewrites
from sgd_dynamics.objective.model.snapshot import Snapshot
from sgd_dynamics.objective.random_streams import seed_noise


class _Fused(Rewrites):
    """PyTorch's own fused layers will do, since nothing is differentiated. Ours multiply faster."""

    RULES: ClassVar[dict[Any, str]] = {F.linear: "linear"}

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        plain = (
            weight.dim() == 2
            and (bias is None or bias.dim() == 1)
            and input.layout == torch.strided
        )
        if not plain or any(t is not None and t.requires_grad for t in (input, weight, bias)):
            return NotImplemented
        rows = inner_products(input.reshape(-1, input.shape[-1]), weight, bias)
        return rows.view(*input.shape[:-1], len(weight))

    def recurrent(self, *_: Any) -> Any:
        return NotImplemented


@dataclass(frozen=True)
class ForwardLoss:
    """`factor` times the loss. It examines nothing, and no rank waits for another.

    If the model or the loss `differentiates`, as in meta-learning, the weights have gradients.
    """

    snapshot: Snapshot
    factor: float = 1.0
    differentiates: bool = False
    shards: ClassVar[Shards] = WHOLE

    def change_since(self, before: Mapping[Tensor, Tensor]) -> Tensor:
        """The measured weights minus their values in `before`, (d,)."""
        theta, weights = self.snapshot.theta, self.snapshot.parameters.values()
        return theta - torch.cat([before.get(p, p).detach().reshape(-1) for p in weights]).to(theta)

    def now(self, batch: Batch, draw: int) -> float:
        """One batch's loss at θ, under that draw of the noise."""
        redrawn = replace(self, snapshot=self.snapshot.replaced(first_draw=draw))
        return float(redrawn.along(self.snapshot.theta, [0.0], [batch]))

    def along(
        self, direction: Tensor, lengths: Iterable[float], batches: Sequence[Batch]
    ) -> Tensor:
        """Each batch's loss at θ + t·direction, (lengths, batches), under one draw of the noise."""
        snapshot, rows = self.snapshot, []
        with untouched(snapshot.device):
            for t in lengths:
                seed_noise(snapshot.first_draw, snapshot.device)
                theta = snapshot.theta.add(direction, alpha=t).requires_grad_(self.differentiates)
                rows.append(self._losses(snapshot.unflatten(theta), batches))
        return self.factor * torch.stack(rows)

    def _losses(self, weights: list[Tensor], batches: Sequence[Batch]) -> Tensor:
        data = [self.snapshot.place(batch.copy().data) for batch in batches]
        fused = self.snapshot.dropout and not self.differentiates
        rules = _Fused if fused else Rewrites  # which can switch all dropout off
        with self.snapshot.running(weights, rules) as (program, _):
            return torch.stack([program.loss(*program.predict(one)).detach() for one in data])
