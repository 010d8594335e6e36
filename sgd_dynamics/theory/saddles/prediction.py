"""The predicted escape from a saddle or across a flat region (Beneventano, Propositions 5 to 7)."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.arguments import positive
from sgd_dynamics.curvature import Hessian
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.theory.drift.hypotheses import SMALL
from sgd_dynamics.theory.drift.prediction import predict_drift
from sgd_dynamics.theory.fluctuations import example_blocks, is_plain_mean
from sgd_dynamics.theory.sgd_epoch import Epoch


@dataclass(frozen=True, eq=False)
class EscapePrediction:
    """Epochs of reshuffling to move `distance` along the unit vector v = `direction`.

    `eigenvalue` is λ = vᵀHv, `u` is mean_z⟨v, H_z g_z⟩, and `speed` is |v·D| an epoch, beside
    GD's own `gd_speed`. `epochs` comes from both, by the exact kernel, and is inf where they never
    get that far. The other counts are for a stationary point: `small_c_epochs`, 2b/(ηc|u|) a unit
    of distance, and the paper's two as printed, for flat directions with c² for c, and for λ < 0,
    which is NaN where it means nothing.
    """

    direction: Tensor = field(repr=False)
    distance: float
    eigenvalue: float
    u: float
    speed: Estimate
    gd_speed: float
    epochs: Estimate
    small_c_epochs: float
    printed_flat_epochs: float
    printed_strict_epochs: float
    caveats: tuple[str, ...]

    def __str__(self) -> str:
        lines = [
            f"Along a direction with λ = {self.eigenvalue:.3g} and u = {self.u:.3g}, an epoch's "
            f"drift is {self.speed.value:.3g} and GD's move {self.gd_speed:.3g}.",
            f"Epochs to go {self.distance:g}:",
            f"  {self.epochs.value:.4g} ± {self.epochs.stderr:.2g} from both, by the exact kernel",
            f"  {self.small_c_epochs:.4g} from the drift alone, if every cλ were small",
            f"  {self.printed_flat_epochs:.4g} as printed for λ = 0, "
            f"{self.printed_strict_epochs:.4g} as printed for λ < 0",
        ]
        return "\n".join(lines + [f"  Caveat: {caveat}" for caveat in self.caveats])


def predict_escape(
    objective: Objective,
    *,
    lr: float,
    batch_size: int,
    direction: Tensor | None = None,
    distance: float = 1.0,
    drop_last: bool = False,
    **options: Any,
) -> EscapePrediction:
    """How long the drift takes to carry SGD along `direction`, by default H's bottom eigenvector.

    The mean position s along it follows s ← (1 − ηλ)^k s + v·(D + GD's step) from epoch to epoch,
    with the derivatives held at their present values. `options` go to `predict_drift`.
    """
    epoch = Epoch(objective.n, batch_size, lr, drop_last)
    positive("distance", distance)
    with untouched(objective.device):
        trained = epoch.as_trained(objective)
        v = escape_direction(trained, direction)
        image = trained.hessian_product(v.to(trained.dtype)).double()
        drift = predict_drift(
            objective, lr=lr, batch_size=batch_size, drop_last=drop_last, **options
        )
        u = float(overlaps(trained, v).mean())
    eigenvalue, push = float(v @ image), drift.along(v)
    caveats = list(drift.caveats)
    if epoch.c * float((image - eigenvalue * v).norm()) > SMALL:
        caveats.append("The direction is far from an eigenvector, which the counts assume.")
    descent = float(v @ drift.gd_step)
    step = abs(push.value + descent)
    growth = epoch.c * eigenvalue * -float(epoch.gain(v @ image))
    epochs = _epochs(step, growth, distance)
    error = epochs - _epochs(step + push.stderr, growth, distance) if push.stderr else 0.0
    flat = distance * 2 * batch_size / (lr * epoch.c * abs(u)) if u else math.inf
    return EscapePrediction(
        direction=v,
        distance=distance,
        eigenvalue=eigenvalue,
        u=u,
        speed=Estimate(abs(push.value), push.stderr),
        gd_speed=abs(descent),
        epochs=Estimate(epochs, error if math.isfinite(epochs) else 0.0),
        small_c_epochs=flat,
        printed_flat_epochs=flat / epoch.c,
        printed_strict_epochs=_printed_strict(epoch, u, eigenvalue),
        caveats=tuple(caveats),
    )


def escape_direction(objective: Objective, direction: Tensor | None) -> Tensor:
    """`direction`, or else the Hessian's bottom eigenvector, as a float64 unit vector (d,)."""
    if direction is None:
        bottom = Hessian(objective).bottom(1)
        if not bottom.converged:
            raise ValueError(
                "The Hessian's bottom eigenvector did not converge, as happens when many "
                "directions are flat or the model has diverged. Pass direction=."
            )
        direction = bottom.vectors[:, 0]
    v = torch.as_tensor(direction, dtype=torch.float64, device=objective.device).detach()
    if v.shape != (objective.dim,) or not 0 < v.norm() < math.inf:
        raise ValueError(f"direction must be a finite non-zero vector of shape ({objective.dim},)")
    return v / v.norm()


def overlaps(objective: Objective, v: Tensor) -> Tensor:
    """⟨v, H_z g_z⟩ for each example, (n,), whose mean is u; NaN unless `is_plain_mean`."""
    v = v.to(objective.theta)
    if not is_plain_mean(objective):
        return v.new_full((objective.n,), math.nan)
    return torch.cat([product(rows) @ v for rows, product in example_blocks(objective)])


def _epochs(step: float, growth: float, distance: float) -> float:
    """The m at which s ← (1 + growth)s + step, from 0, reaches `distance`."""
    if step >= distance:
        return 1.0
    if step == 0:
        return math.inf
    if growth == 0:
        return distance / step
    if growth <= -2:
        # The position alternates in sign as it grows; this is when its envelope arrives.
        rate = math.log(-1 - growth)
        return math.log(distance * -growth / step - 1) / rate if rate else math.inf
    if distance * growth / step <= -1:
        return math.inf
    return math.log1p(distance * growth / step) / math.log1p(growth)


def _printed_strict(epoch: Epoch, u: float, eigenvalue: float) -> float:
    """Proposition 5: 2(ln η + ln|u| + 2 ln c − ln b)/(cλ)."""
    if eigenvalue >= 0 or u == 0:
        return math.nan
    count = 2 * math.log(epoch.lr * abs(u) * epoch.c**2 / epoch.batch_size) / (epoch.c * eigenvalue)
    return count if count > 0 else math.nan
