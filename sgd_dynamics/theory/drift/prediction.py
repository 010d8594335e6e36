"""The predicted drift of one shuffled epoch away from GD (Beneventano, Theorems 1 to 3)."""

import warnings
from dataclasses import dataclass, field

from torch import Tensor

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.curvature import Hessian
from sgd_dynamics.linalg import Eigenpairs, Estimate
from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.theory.drift import dense, hypotheses
from sgd_dynamics.theory.drift.local_model import LocalModel
from sgd_dynamics.theory.drift.sums import exact_drift, sampled_drift
from sgd_dynamics.theory.sgd_epoch import Epoch
from sgd_dynamics.theory.vector_estimate import VectorEstimate


@dataclass(frozen=True, eq=False)
class DriftPrediction(VectorEstimate):
    """D, in the units of the parameters per epoch: `value` (d,) in float64, and `stderr`.

    `smith` is the form for cλ → 0, −η²k(k − 1)/(2(n − 1)) · ½∇tr C. `gd_step` (d,) is GD's own
    move in the epoch, on the quadratic model. The theory takes `locality`, c‖g‖, and
    `hessian_variance`, ‖c²/(2n) · mean ΔH_z²‖, to be small; `caveats` names every hypothesis that
    fails. A probe makes `products_per_probe` Hessian products; `probes` is 0 for an exact sum.
    """

    epoch: Epoch
    smith: VectorEstimate = field(repr=False)
    gd_step: Tensor = field(repr=False)
    eigenpairs: Eigenpairs = field(repr=False)
    locality: float
    hessian_variance: Estimate
    smooth: bool
    caveats: tuple[str, ...]
    probes: int
    products_per_probe: int

    @property
    def sharp(self) -> VectorEstimate:
        """The part of D in the span of the top eigenvectors, `eigenpairs.vectors`."""
        vectors = self.eigenpairs.vectors.to(self.groups)
        return VectorEstimate(self.groups @ vectors @ vectors.T)

    @property
    def flat(self) -> VectorEstimate:
        """The rest of D."""
        return VectorEstimate(self.groups - self.sharp.groups)

    def __str__(self) -> str:
        epoch, top = self.epoch, self.eigenpairs.values
        error = "exact" if self.is_exact else f"standard error {float(self.stderr):.2g}"
        lines = [
            f"Drift of one shuffled epoch (n = {epoch.n}, b = {epoch.batch_size}, "
            f"k = {epoch.steps}, η = {epoch.lr:.3g}, cλ₁ = {epoch.c * float(top[0]):.3g})",
            f"  length {self.length().value:.3g} ({error}); "
            f"GD moves {float(self.gd_step.norm()):.3g}",
            f"  {self.sharp.length().value:.3g} in the top {len(top)} eigendirections, "
            f"{self.flat.length().value:.3g} in the rest",
            f"  Smith et al.'s small-c form has length {self.smith.length().value:.3g}",
            f"  assumed small: c‖g‖ = {self.locality:.2g}, "
            f"‖c²/(2n)·mean ΔH²‖ = {self.hessian_variance.value:.2g}",
        ]
        return "\n".join(lines + [f"  Caveat: {caveat}" for caveat in self.caveats])


def predict_drift(
    objective: Objective,
    *,
    lr: float,
    batch_size: int,
    drop_last: bool = False,
    directions: int = 5,
    exact: bool | None = None,
    tol: float = 0.05,
    max_probes: int = 256,
    seed: int = 0,
) -> DriftPrediction:
    """Where one freshly shuffled epoch of plain SGD ends on average, relative to k steps of GD.

        D = −η²/(n − 1) · Σ_{p+q ≤ k−2} A^p mean_z[ΔH_z A^q (Δg_z + ΔH_z w_{k−2−p−q})]

    with A = I − ηH and w_t GD's displacement after t steps. The objective's examples are the
    training set. A small problem (n·d² ≤ 10⁹) is summed exactly. Any other is sampled without
    matrices, until `stderr` ≤ `tol`·‖value‖ or for `max_probes` probes; `exact` forces the choice.
    The top `directions` eigenvectors count as sharp. Warns if the loss is outside the theory.
    """
    epoch = Epoch(objective.n, batch_size, lr, drop_last)
    whole_number("directions", directions, minimum=1)
    with untouched(objective.device):
        objective = epoch.as_trained(objective)
        is_exact = dense.sums_exactly(objective, exact)
        objective = objective.double() if is_exact else objective
        hessian = Hessian(objective)
        top = hessian.top(min(directions, objective.dim))
        if is_exact:
            found = exact_drift(objective, epoch)
        else:
            local = LocalModel.of(hessian, top, epoch.c)
            found = sampled_drift(local, epoch, tol=tol, max_probes=max_probes, seed=seed)
        variance = hypotheses.hessian_variance(objective, epoch, found.dense_hessian, seed)
        locality = epoch.c * float(objective.gradient().norm())
    outside = hypotheses.outside_the_theory(objective)
    for reason in outside:
        warnings.warn(reason, stacklevel=2)
    lowest = found.series.centre - found.series.radius
    doubts = hypotheses.not_small(epoch, lowest, float(top.values[0]), locality, variance.value)
    return DriftPrediction(
        groups=found.drift.groups,
        epoch=epoch,
        smith=found.smith,
        gd_step=found.gd_step,
        eigenpairs=top,
        locality=locality,
        hessian_variance=variance,
        smooth=not objective.kinks,
        caveats=(*outside, *doubts, *found.caveats),
        probes=found.probes,
        products_per_probe=5 * found.series.degree + 1,
    )
