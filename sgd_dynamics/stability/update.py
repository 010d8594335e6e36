"""One threshold and one preconditioner for all optimizers and parameter groups of a model."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sgd_dynamics.linalg.shards import WHOLE, Shards, local
from sgd_dynamics.stability.rules import RULES, Limit, rule_owner
from sgd_dynamics.stability.setting import UpdateKind


@dataclass(frozen=True)
class Update:
    """Training is stable while S(H + W)S has no eigenvalue above `threshold`.

    `scale` is the diagonal of S = P^(−1/2), shape (d,), or None for the identity. `weight_decay`
    is the diagonal of W, or one number where it is the same everywhere. The threshold is that of
    the first group that moves, and S carries the other groups' rates relative to it. `rate` is
    SGD's step per unit gradient, η(1 − dampening)/(1 − β), and None for other optimizers.
    `left_out` is the share of coordinates with S = 0. Where a rule gives an operator, `operator`
    multiplies (d, m) blocks by J, the identity on other parameters, and the matrix is JS(H + W)S.
    `momentum` and `nesterov` are SGD's, and `formula` is the threshold's.
    """

    kind: UpdateKind
    threshold: float
    scale: Tensor | None
    weight_decay: Tensor | float
    rate: float | None
    left_out: float
    operator: Callable[[Tensor], Tensor] | None = None
    momentum: float = 0.0
    nesterov: bool = False
    formula: str = ""

    def noise_gain(self, sharpness: float) -> float:
        """q, such that SGD is mean-square stable while λ + qσ²/λ is under the threshold.

        λ and σ² are the mean and variance of a batch's curvature. q is (1 + β)/(1 − β), and with
        Nesterov momentum (1 + β + β(1 + 2β)ηλ)/((1 + 2β)(1 − β + βηλ)).
        """
        beta = self.momentum
        if not self.nesterov:
            return (1 + beta) / (1 - beta)
        spread = 1 + 2 * beta
        x = 2 * (1 + beta) / spread * sharpness / self.threshold  # ηλ
        return (1 + beta + beta * spread * x) / (spread * (1 - beta + beta * x))

    def clipped(self, factor: float) -> "Update":
        """The update when clipping multiplies the loss's gradient by `factor`, before any decay."""
        return replace(
            self,
            threshold=self.threshold / factor,
            weight_decay=self.weight_decay / factor,
            rate=self.rate and self.rate * factor,
        )

    def on_loss_times(self, factor: float, like: Tensor) -> "Update":
        """The same steps in terms of the plain loss, if they are taken on a multiple of it."""
        if factor == 1:
            return self
        scale = math.sqrt(factor) * (torch.ones_like(like) if self.scale is None else self.scale)
        return replace(self, scale=scale, weight_decay=self.weight_decay / factor)


@dataclass(frozen=True)
class _Member:
    lr: float
    limit: Limit

    @property
    def threshold(self) -> float:
        return 2 * self.limit.gain / self.lr if self.lr else math.inf


def read_update(
    optimizer: Optimizer | Sequence[Optimizer],
    parameters: Sequence[Tensor],
    like: Tensor,
    groups: Sequence[Mapping[str, Any]] | None = None,
    shards: Shards = WHOLE,
) -> Update | None:
    """The update of `parameters` by one optimizer or several, or None unless rules cover all.

    `like` is a flat (d,) vector that gives the dtype and device. `groups` are the options to use
    in place of the live `param_groups`, which a scheduler may have moved on since the step: those
    of all the optimizers, in order. With `shards`, vectors are this rank's parts, which no
    operator can work on.
    """
    optimizers = [optimizer] if isinstance(optimizer, Optimizer) else optimizer
    live = [(one, group) for one in optimizers for group in one.param_groups]
    wanted = set(parameters)
    members: dict[Tensor, _Member] = {}
    for (one, _), group in zip(live, groups or [group for _, group in live], strict=False):
        owner = rule_owner(one)
        for parameter in filter(wanted.__contains__, group["params"]):
            # No rule covers a weight that ascends, or that is stepped twice.
            if owner is None or group.get("maximize") or group["lr"] < 0 or parameter in members:
                return None
            limit = RULES[owner](group, one.state.get(parameter, {}))
            members[parameter] = _Member(float(group["lr"]), limit)
    if not members:
        raise ValueError(
            "The optimizer updates none of the measured parameters. "
            "Pass the optimizer that was built from this model's parameters."
        )
    moving = (member for member in members.values() if math.isfinite(member.threshold))
    reference = next(moving, next(iter(members.values())))
    in_order = [members.get(parameter) for parameter in parameters]
    scale = _flatten([_scale(member, reference) for member in in_order], parameters, like)
    decays = [member.limit.weight_decay if member else 0.0 for member in in_order]
    kind = _kind([member.limit for member in members.values()])
    operators = [member.limit.operator if member else None for member in in_order]
    if shards.entries and shards.total(like.new_tensor(float(any(operators)))):
        return None
    left_out = int(shards.total((scale == 0).sum())) if isinstance(scale, Tensor) else 0
    shapes = [parameter.shape for parameter in parameters]
    sgd = reference.limit if kind in ("plain", "momentum") else None
    return Update(
        kind=kind,
        threshold=reference.threshold,
        scale=scale if isinstance(scale, Tensor) else None,
        weight_decay=_flatten(decays, parameters, like),
        rate=_rate(reference) if sgd else None,
        left_out=left_out / (shards.entries or len(like)),
        operator=partial(_by_blocks, operators, shapes) if any(operators) else None,
        momentum=(sgd.momentum or 0.0) if sgd else 0.0,
        nesterov=bool(sgd and sgd.nesterov),
        formula=reference.limit.formula,
    )


def _by_blocks(
    operators: Sequence[Callable[[Tensor], Tensor] | None],
    shapes: Sequence[torch.Size],
    block: Tensor,
) -> Tensor:
    """Apply each parameter's operator to its rows of a (d, m) block."""
    pieces = list(block.split([shape.numel() for shape in shapes]))
    for index, (operator, shape) in enumerate(zip(operators, shapes, strict=True)):
        if operator is not None:
            columns = [operator(column.reshape(shape)).reshape(-1) for column in pieces[index].T]
            pieces[index] = torch.stack(columns, dim=1)
    return torch.cat(pieces)


def _kind(limits: list[Limit]) -> UpdateKind:
    if any(limit.preconditioner is not None or limit.operator for limit in limits):
        return "adaptive"
    momenta = {limit.momentum for limit in limits}
    if len(momenta) > 1 or any(momentum is None or momentum >= 1 for momentum in momenta):
        return "other"
    return "plain" if momenta == {0} else "momentum"


def _rate(member: _Member) -> float:
    return member.lr * (1 - member.limit.dampening) / (1 - (member.limit.momentum or 0))


def _scale(member: _Member | None, reference: _Member) -> Tensor | float:
    if member is None:
        return 0.0
    same = member.threshold == reference.threshold
    relative = 1.0 if same else math.sqrt(reference.threshold / member.threshold)
    preconditioner = member.limit.preconditioner
    return relative if preconditioner is None else relative * preconditioner.rsqrt()


def _flatten(
    values: Sequence[Tensor | float], parameters: Sequence[Tensor], like: Tensor
) -> Tensor | float:
    """One value for each parameter as a (d,) vector, or as a number if they are all that number."""
    if all(isinstance(value, float | int) and value == values[0] for value in values):
        return values[0]
    pieces = [
        torch.as_tensor(value, dtype=like.dtype, device=like.device).expand(parameter.shape)
        for value, parameter in zip(map(local, values), map(local, parameters), strict=True)
    ]
    return torch.cat([piece.reshape(-1) for piece in pieces])
