"""How much of the loss's sharpening SGD's noise cancels, from one run's own weights."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.callbacks.context import Context
from sgd_dynamics.curvature import Hessian
from sgd_dynamics.estimation.parts import with_subset_error
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.objective import Objective
from sgd_dynamics.samplers import SAMPLERS
from sgd_dynamics.seeds import torch_generator
from sgd_dynamics.theory.drift.hypotheses import outside_the_theory
from sgd_dynamics.theory.flows.curvature_gradient import curvature_gradients
from sgd_dynamics.theory.flows.force import HORIZON, PROBE_TOL, probe_force
from sgd_dynamics.theory.flows.response import Response
from sgd_dynamics.theory.schemes import has_known_noise
from sgd_dynamics.theory.sgd_epoch import Epoch

# Close eigenvalues trade their vectors, so the top few count by (λ_i/λ₁) to this power.
_EIGENVALUES, _POWER = 4, 16


@dataclass(frozen=True)
class NoiseShare:
    """Logs flow/noise_share, −(∇λ₁·f)/(∇λ₁·g), with f the force of the run's noise.

    flow/sharpening, −η∇λ₁·g, and flow/flattening, η∇λ₁·f, are the two changes of λ₁ in a step, as
    shares of λ₁, and flow/flattened is the sum of the second over all steps so far. There is no
    share while the loss alone would lower λ₁. `probes` samples give f.

    The run rattles around its mean path, and its gradient is mostly that rattle. So all is measured
    at the mean of where it will be `settle` steps later, by as many steps of GD on a copy.
    """

    probes: int = 16
    settle: int = 16

    def __post_init__(self) -> None:
        whole_number("probes", self.probes, minimum=2)
        whole_number("settle", self.settle, minimum=0)

    def __call__(self, context: Context) -> dict[str, Any]:
        response = _response(context)
        if isinstance(response, str):
            return {"flow/note": response}
        top = context.top("hessian", 1)
        if not top.values[0] > 0:
            return {"flow/note": "No noise share: the loss has no positive curvature."}
        # A longer step than 1/λ₁ would damp the sharpest direction less, or not at all.
        rate = min(context.lr, 1 / float(top.values[0]))
        objective, slope, lasting = self._settled(context.objective, rate, top.vectors)
        generator = torch_generator(context.step)
        probes = (
            probe_force(objective, response, generator, PROBE_TOL) for _ in range(self.probes)
        )
        forces = context.lr * torch.stack([probe.force for probe in probes])

        def changes(at: Objective, slope: Tensor, lasting: Tensor) -> dict[str, Estimate]:
            sharpening = Estimate(-context.lr * float(at.gradient() @ slope))
            return {"sharpening": sharpening, "flattening": Estimate.mean_of(forces @ lasting)}

        sharpening, flattening = with_subset_error(
            context.objective,
            context.subset_factor,
            changes(objective, slope, lasting),
            lambda part: changes(*self._settled(part, rate, top.vectors)),
        ).values()
        return {
            "flow/sharpening": sharpening,
            "flow/flattening": flattening,
            "flow/flattened": _running_total(context, flattening),
            "flow/noise_share": _share(flattening, sharpening),
            "flow/outside_theory": bool(outside_the_theory(context.objective)),
        }

    def _settled(
        self, objective: Objective, rate: float, start: Tensor
    ) -> tuple[Objective, Tensor, Tensor]:
        """The objective after the steps of GD, ∇ ln λ₁ there, and what lasts of that slope."""
        for _ in range(self.settle):
            objective = objective.at(objective.theta - rate * objective.gradient())
        slope = lasting = _relative_slope(objective, start)
        # g has been damped by these steps. A push of f along a sharp direction fades as fast.
        for _ in range(self.settle):
            lasting = lasting - rate * objective.hessian_product(lasting)
        return objective, slope, lasting


def _relative_slope(objective: Objective, start: Tensor) -> Tensor:
    """∇ ln λ₁, (d,), smoothed over the eigenvalues close to λ₁."""
    pairs = Hessian(objective).top(_EIGENVALUES, start=start)
    weights = (pairs.values / pairs.values[0]).clamp(min=0) ** _POWER
    close = weights > 1e-3
    slopes = curvature_gradients(objective, pairs.vectors[:, close].T)
    return weights[close] @ slopes / (weights[close] @ pairs.values[close])


def _running_total(context: Context, flattening: Estimate) -> Estimate:
    """By the trapezoid rule over the measurements. Their errors count as independent."""
    earlier = [record for record in context.records if "flow/flattening" in record]
    steps = torch.tensor([*(record["step"] for record in earlier), context.step]).double()
    weights = (torch.cat([steps[1:], steps[-1:]]) - torch.cat([steps[:1], steps[:-1]])) / 2
    rates = [(r["flow/flattening"], r.get("flow/flattening_stderr", 0.0)) for r in earlier]
    values, errors = weights * weights.new_tensor([*rates, (flattening.value, flattening.stderr)]).T
    return Estimate(float(values.sum()), float(errors.norm()))


def _share(flattening: Estimate, sharpening: Estimate) -> Estimate | None:
    if not sharpening.value > 0:
        return None
    share = flattening.value / sharpening.value
    error = math.hypot(flattening.stderr, share * sharpening.stderr)
    return Estimate(share, error / sharpening.value)


def _response(context: Context) -> Response | str:
    """The run's noise at the present rate, or why the theory does not describe the run."""
    setting, update = context.setting, context.update
    scheme = SAMPLERS.get(setting.scheme)
    if setting.full_batch or scheme is None or not has_known_noise(scheme):
        return "No noise share: it needs batches from a uniform shuffle, or drawn with replacement."
    if setting.update != "plain" or update is None or update.scale is not None:
        return "No noise share: it is for SGD with one rate and no momentum."
    if torch.as_tensor(update.weight_decay).any():
        return "No noise share: it is for SGD without weight decay."
    if not context.lr > 0:
        return "No noise share: the rate is 0."
    if not context.objective.separable:
        return "No noise share: the loss has no term for each example."
    return Response(scheme, Epoch(setting.n, setting.batch_size, context.lr), HORIZON)
