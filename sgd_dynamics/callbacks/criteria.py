"""Measures the numbers that the stability criteria are functions of."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.callbacks.context import Context
from sgd_dynamics.estimation.parts import representative
from sgd_dynamics.linalg import Eigenpairs, Estimate
from sgd_dynamics.stability import (
    Proposition8,
    Update,
    batch_variance_factor,
    break_even_ratio,
    population_gradient_norm,
    transition_width,
)

# u and s² are first order in an eigenvector's error, unlike its eigenvalue. In radians.
VECTOR_TOL = 2e-3
# Top eigenvalues of C from which tr C² is bounded.
NOISE_RANK = 5
# Each batch behind batch sharpness needs a graph of its own. Few will do on a subset, where an
# event is confirmed on more.
SCREENING_BATCHES, MOST_BATCHES = 32, 512


@dataclass(frozen=True)
class Criteria:
    """The criteria at one step, in the coordinates S⁻¹θ in which the optimizer has a single rate.

    There the Hessian is S(H + W)S and the gradient S(g + Wθ), with W the coupled weight decay.
    `noise_from` is a smaller measurement of the same step, whose tr C and tr C² will do.
    """

    context: Context
    update: Update
    noise_from: Context | None = None

    def announce(self, events: Sequence[str]) -> None:
        vectors = 2 if "proposition_8" in events else 1 if "break_even" in events else 0
        self.context.request(self._matrix, max(vectors, 1), (VECTOR_TOL,) * vectors)

    def measure(self, events: Sequence[str]) -> dict[str, Any]:
        """The logged values of these events' criteria."""
        if self.update.left_out == 1:  # An adaptive optimizer has not yet taken a step.
            return {}
        self.announce(events)
        values: dict[str, Any] = {}
        if "edge_of_stability" in events:
            values |= self.sharpness()
        if "stochastic_edge" in events:
            values |= self.batch_sharpness()
        if "break_even" in events and self.context.objective.separable:
            values |= self.break_even()
        if "proposition_8" in events and self.context.objective.separable:
            values |= self.proposition_8()
        return values

    def sharpness(self) -> dict[str, Any]:
        sharpness, threshold = self._eigenvalue(0), self.update.threshold
        return {
            "stability/sharpness": sharpness,
            "stability/threshold": threshold if math.isfinite(threshold) else None,
            "stability/ratio": _divided(sharpness, threshold) if threshold > 0 else None,
            "stability/inverse_lr": 1 / self.update.rate if self.update.rate else None,
            "stability/left_out": None if self.update.scale is None else self.update.left_out,
            "stability/converged": self._top(1).converged,
        }

    def break_even(self) -> dict[str, Any]:
        context, setting = self.context, self.context.setting
        lr, sharpness = 2 / self.update.threshold, float(self._top(1).values[0])
        if not sharpness > 0:
            return {}
        factor = batch_variance_factor(setting.n, setting.batch_size, setting.replacement)
        factor *= self.update.noise_gain(sharpness)
        if not factor:
            return {"stability/break_even": break_even_ratio(lr, sharpness, 0)}
        deviations = _centred(context.curvatures(self._matrix, [(0, 0)])[0])
        variance = factor * context.variance(deviations)
        # Each example's first-order effect on the ratio, through λ₁ and through σ².
        effects = (1 - variance / sharpness**2) * deviations + factor * deviations**2 / sharpness
        ratio = break_even_ratio(lr, sharpness, variance)
        return {"stability/break_even": Estimate(ratio, lr / 2 * context.stderr(effects))}

    def batch_sharpness(self) -> dict[str, Any]:
        """The mean over whole batches of g_BᵀH_B g_B/‖g_B‖²."""
        setting = self.context.setting
        screening = self.context.subset_factor and self.noise_from is None
        most = SCREENING_BATCHES if screening else MOST_BATCHES
        batches = min(self.context.objective.n // setting.batch_size, most)
        if not batches:
            return {}
        quotients = self._batch_quotients(batches).double()
        quotients = quotients[~quotients.isnan()]  # A batch with no gradient has no direction.
        if not len(quotients):
            return {}
        if len(quotients) > 1:
            stderr = float(quotients.std()) / math.sqrt(len(quotients))
        else:
            stderr = 0.0 if setting.full_batch else math.nan
        value = Estimate(float(quotients.mean()), stderr)
        ratio = _divided(value, self.update.threshold) if self.update.kind == "plain" else None
        return {"stability/batch_sharpness": value, "stability/batch_sharpness_ratio": ratio}

    def proposition_8(self) -> dict[str, Any]:
        context, setting, lr = self.context, self.context.setting, self.update.rate
        if not lr or context.objective.dim < 2:
            return {}
        (cross,) = context.curvatures(self._matrix, [(0, 1)])
        slopes = context.objective.slopes(context.directions(self._matrix, 2)[:, 1])
        terms = 2 * _centred(slopes) * _centred(cross)
        raw_u = abs(float(terms.mean())) / (1 - context.subset_factor or 1)
        u_stderr = context.stderr(terms)
        inputs = {
            "lambda_1": self._eigenvalue(0),
            "lambda_2": self._eigenvalue(1),
            "gradient_norm": self._gradient_norm(),
            "u": Estimate(max(raw_u, u_stderr), u_stderr),
        }
        numbers = {name: estimate.value for name, estimate in inputs.items()}
        point = Proposition8(**numbers, lr=lr, steps=setting.steps_per_epoch, n=setting.n)
        # The eigenvectors turn into each other by about an error in H₁₂ over their gap.
        turning = context.stderr(cross) + float(self._top(2).residuals.norm())
        uncertain = raw_u < u_stderr or 2 * turning > point.lambda_1 - point.lambda_2
        names = ("u", "alpha", "threshold", "ratio", "locality")
        return {
            **_propagated(point, inputs, (*names, "log_ratio_paper", "log_ratio_exact")),
            "prop8/holds": point.holds,
            "prop8/undetermined": uncertain and point.hangs_on_u,
            "prop8/width": transition_width(lr, setting.steps_per_epoch),
        }

    @property
    def _uniform(self) -> bool:
        """Whether S(H + W)S is H + wI, and so has the Hessian's eigenvectors."""
        return self.update.scale is None and not isinstance(self.update.weight_decay, Tensor)

    @property
    def _matrix(self) -> str:
        return "hessian" if self._uniform else "preconditioned_hessian"

    @property
    def _scale(self) -> Tensor | float:
        return 1.0 if self.update.scale is None else self.update.scale

    def _top(self, k: int) -> Eigenpairs:
        pairs = self.context.top(self._matrix, k)
        shift = self.update.weight_decay if self._uniform else 0
        return replace(pairs, values=pairs.values + shift)

    def _eigenvalue(self, index: int) -> Estimate:
        value = float(self._top(index + 1).values[index])
        return Estimate(value, self.context.eigenvalue_stderrs(self._matrix, index + 1)[index])

    def _gradient_norm(self) -> Estimate:
        context, objective = self.context, self.context.objective
        gradient = self._scale * (context.gradient + self.update.weight_decay * objective.theta)
        squared_norm = float(gradient.double().square().sum())
        if not context.subset_factor:
            return Estimate(math.sqrt(squared_norm))
        source = self.noise_from or context
        trace, trace_of_square = source.shared("noise size", lambda: self._noise_size(source))
        norm, stderr = population_gradient_norm(
            squared_norm,
            context.subset_factor,
            trace=trace,
            trace_of_square=trace_of_square,
            along=context.variance(objective.slopes(self._scale * gradient)),
        )
        return Estimate(norm, stderr)

    def _noise_size(self, context: Context) -> tuple[float, float]:
        """tr C, and a bound on tr C²: no eigenvalue beyond the top ones exceeds their last."""
        if self.update.scale is None:
            trace, top = context.trace("covariance"), context.top("covariance", NOISE_RANK)
        else:
            scaled = context.covariance.scaled(self.update.scale)
            trace, top = scaled.trace(), scaled.top(NOISE_RANK)
        values = top.values.double().clamp(min=0)
        rest = max(trace.value - float(values.sum()), 0)
        return trace.value, float(values.square().sum() + rest * values[-1])

    def _batch_quotients(self, batches: int) -> Tensor:
        objective, decay = self.context.objective, self.update.weight_decay
        size, shift = self.context.setting.batch_size, decay * objective.theta
        if self._uniform:
            curvatures, norms = objective.batch_curvatures(size, shift, limit=batches)
            return curvatures / norms + decay
        quotients = []
        for indices in torch.arange(batches * size).split(size):
            batch = representative(objective, indices)
            gradient = self._scale * (batch.gradient() + shift)
            move = self._scale * gradient
            curvature = move @ (batch.hessian_product(move) + decay * move)
            quotients.append(curvature / gradient.square().sum())
        return torch.stack(quotients)


def _centred(values: Tensor) -> Tensor:
    return values.double() - values.double().mean()


def _divided(estimate: Estimate, divisor: float) -> Estimate:
    return Estimate(estimate.value / divisor, estimate.stderr / divisor)


def _propagated(
    point: Proposition8, inputs: dict[str, Estimate], names: Sequence[str]
) -> dict[str, Estimate]:
    """The finite results, with the errors of the inputs taken as independent."""
    moved = [
        replace(point, **{name: estimate.value + estimate.stderr})  # type: ignore[arg-type]
        for name, estimate in inputs.items()
        if estimate.stderr
    ]
    results = {}
    for name in names:
        if math.isfinite(value := getattr(point, name)):
            stderr = math.hypot(*(getattr(other, name) - value for other in moved))
            results[f"prop8/{name}"] = Estimate(value, stderr)
    return results
