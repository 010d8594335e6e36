"""Callbacks for the implicit bias of shuffling. They cost too much to be on by default.

They describe plain SGD without replacement at one rate, coupled weight decay included. For any
other run they log the reason as `drift/note` in place of the values that need an epoch. Standard
errors hold the probes' noise and the subset's, which is taken from the term that leads in cλ.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.callbacks.context import Context
from sgd_dynamics.curvature import Hessian
from sgd_dynamics.estimation.parts import halves, with_subset_error
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.objective import Objective
from sgd_dynamics.samplers import Incremental
from sgd_dynamics.statistics import propagate
from sgd_dynamics.theory.drift.hypotheses import outside_the_theory
from sgd_dynamics.theory.drift.local_model import LocalModel
from sgd_dynamics.theory.drift.regularizer import sampled_trace
from sgd_dynamics.theory.drift.sums import Found, sampled_drift
from sgd_dynamics.theory.fluctuations import half_trace_gradient
from sgd_dynamics.theory.saddles.prediction import overlaps
from sgd_dynamics.theory.sgd_epoch import Epoch


@dataclass(frozen=True)
class _Sampling:
    """Probing stops at a relative standard error of `tol`, or after `max_probes` probes."""

    tol: float = 0.1
    max_probes: int = 16

    def _drift(self, context: Context, epoch: Epoch) -> Found:
        def compute() -> Found:
            return self._sample(_local_model(context, epoch), epoch, context.step)

        return context.shared(f"drift/{self.tol}/{self.max_probes}", compute)

    def _sample(self, local: LocalModel, epoch: Epoch, seed: int) -> Found:
        return sampled_drift(local, epoch, tol=self.tol, max_probes=self.max_probes, seed=seed)


class Regularizer(_Sampling):
    """tr(S₀C), which shuffling descends along flat directions, and its small-c form."""

    def __call__(self, context: Context) -> dict[str, Any]:
        epoch = _epoch(context)
        if isinstance(epoch, str):
            return {"drift/note": epoch}
        weighted = sampled_trace(
            _local_model(context, epoch),
            epoch,
            tol=self.tol,
            max_probes=self.max_probes,
            seed=context.step,
        )
        trace, weight = context.uniform.trace("covariance"), epoch.lr * (epoch.steps - 1) / 4
        subset = weighted.value * trace.stderr / trace.value if trace.value else 0.0
        return {
            "drift/regularizer": Estimate(weighted.value, math.hypot(weighted.stderr, subset)),
            "drift/regularizer_small_c": Estimate(weight * trace.value, weight * trace.stderr),
            **_scope(context),
        }


class DriftSize(_Sampling):
    """The length of the drift D in an epoch, against that of GD's k steps."""

    def __call__(self, context: Context) -> dict[str, Any]:
        epoch = _epoch(context)
        if isinstance(epoch, str):
            return {"drift/note": epoch}
        found = self._drift(context, epoch)
        local = _local_model(context, epoch)
        length, gd = found.drift.length(), Estimate(float(found.gd_step.norm()))
        if context.subset_factor:
            length, gd = self._on_all_data(context, epoch, found)
        decay = local.weight_decay * context.objective.theta
        norm = context.uniform.estimator.gradient_norm(None, decay)
        return {
            "drift/length": length,
            "drift/gd_length": gd,
            "drift/ratio": _ratio(length, gd),
            "drift/locality": Estimate(epoch.c * norm.value, epoch.c * norm.stderr),
            **_scope(context),
        }

    def _on_all_data(
        self, context: Context, epoch: Epoch, found: Found
    ) -> tuple[Estimate, Estimate]:
        """The lengths of D and of GD's step, less what the subset's noise adds to them.

        At a fixed H both are means over examples, so that the squared distance between the values
        of two halves of s examples is 2/(s·f) times what that noise adds to the squared length.
        """
        objective, local = context.objective, _local_model(context, epoch)
        length, gd = found.drift.length(), Estimate(float(found.gd_step.norm()))
        parts = halves(objective) if objective.separable else []
        if not parts:
            return Estimate(length.value, math.nan), Estimate(gd.value, math.nan)
        first, second = (
            self._sample(replace(local, objective=part), epoch, seed)
            for seed, part in enumerate(parts, start=context.step + 1)
        )
        share = context.subset_factor * parts[0].n / 2
        probing = first.drift.stderr**2 + second.drift.stderr**2
        drift_gap = float((first.drift.value - second.drift.value).square().sum() - probing)
        gd_gap = float((first.gd_step - second.gd_step).square().sum())
        # Each half is judged along the other's vectors, in which its own noise has no part.
        on_drift, on_gd = [], []
        for part, other in zip(parts, (second, first), strict=True):
            on_drift.append(2 * _drift_terms(part, epoch, found, other.drift.value))
            pulled = found.series.apply(local.product, other.gd_step[None].to(part.dtype))[0]
            # An example's gradient where the steps end, as errors in g and in H both move that.
            at_end = part.slopes(pulled) + part.curvatures(pulled, other.gd_step.to(part.dtype))
            on_gd.append(2 * epoch.c * at_end)
        return (
            _shortened(length, share * drift_gap, context.stderr(torch.cat(on_drift))),
            _shortened(gd, share * gd_gap, context.stderr(torch.cat(on_gd))),
        )


class SaddleOverlap(_Sampling):
    """The bottom eigenvalue, the overlap |u| of its eigenvector v, and the speed |v·D| along it."""

    def __call__(self, context: Context) -> dict[str, Any]:
        bottom, epoch = context.bottom(tol=1e-2, vector_tol=0.1), _epoch(context)
        objective, v = context.objective, bottom.pairs.vectors[:, 0]
        values: dict[str, Any] = {
            "saddle/eigenvalue": bottom.estimate(0),
            "saddle/converged": bottom.pairs.converged,
        }
        each, pushes = overlaps(objective, v), {}
        along = {"saddle/u": Estimate(abs(float(each.mean())), context.stderr(each))}
        if context.subset_factor and each.isfinite().all():
            mean = objective.hessian_product(objective.gradient())
            pushes["saddle/u"] = half_trace_gradient(objective) + mean
        if isinstance(epoch, str):
            values["drift/note"] = epoch
        else:
            found, subset = self._drift(context, epoch), 0.0
            if context.subset_factor:
                subset = context.stderr(_drift_terms(objective, epoch, found, v))
            push, pushes["saddle/speed"] = found.drift.along(v), found.drift.value
            along["saddle/speed"] = Estimate(abs(push.value), math.hypot(push.stderr, subset))
            values |= _scope(context)

        def turned(part: Objective) -> dict[str, Estimate]:
            """Along the vector that other examples would give."""
            other = Hessian(part).bottom(1, v, tol=1e-2).vectors[:, 0]
            return along | {k: Estimate(abs(float(other.to(w) @ w))) for k, w in pushes.items()}

        return values | with_subset_error(objective, context.subset_factor, along, turned, along)


def _drift_terms(objective: Objective, epoch: Epoch, found: Found, v: Tensor) -> Tensor:
    """Each example's term in v·D, (m,): the leading one, v·ΔH_z Δg_z, roughly damped.

    They are NaN, for unknown, where an example's loss depends on its batch.
    """
    v, each = v.to(objective.dtype), overlaps(objective, v)
    if each.isfinite().all():
        each -= objective.slopes(objective.hessian_product(v))
        each -= objective.curvatures(v, objective.gradient())
    damping = float((found.drift.value.norm() / found.smith.value.norm()).nan_to_num(0, 0, 0))
    # Curvature damps Δg_z and then its image. Along a flat v, as D itself is, only the first acts.
    return max(damping, math.sqrt(damping)) * epoch.smith_factor * (each - each.mean())


def _shortened(length: Estimate, excess: float, error: float) -> Estimate:
    """`length` less an `excess` ± `error` in its square, which is floored at its standard error."""
    error = math.hypot(error, (length.value + length.stderr) ** 2 - length.value**2)
    square = max(length.value**2 - excess, 0.0)
    value = math.sqrt(error if error > square else square)
    return Estimate(value, error / (2 * value) if value else error)


def _ratio(above: Estimate, below: Estimate) -> Estimate | None:
    return propagate(torch.div, [above, below]) if below.value else None


def _epoch(context: Context) -> Epoch | str:
    """The run's epoch at the present rate, or why the theory does not describe the run."""
    setting, update = context.setting, context.update
    if setting.replacement or setting.steps_per_epoch < 2:
        return "No drift: it needs two or more batches an epoch, drawn without replacement."
    if not setting.uniform:
        return "No drift: it assumes a uniformly shuffled order."
    if setting.scheme == Incremental.name:
        return "No drift: it is a mean over shuffled orders, and this run keeps the stored one."
    if setting.update != "plain" or update is None or update.scale is not None:
        return "No drift: the theory is for SGD with one rate and no momentum."
    if not context.lr > 0:
        return "No drift: the rate is 0."
    drop_last = setting.steps_per_epoch * setting.batch_size < setting.n
    return Epoch(setting.n, setting.batch_size, context.lr, drop_last)


def _local_model(context: Context, epoch: Epoch) -> LocalModel:
    def compute() -> LocalModel:
        decay = context.update.weight_decay if context.update else 0.0
        return LocalModel.of(context.hessian, context.uniform.top("hessian", 1), epoch.c, decay)

    return context.shared("drift/local_model", compute)


def _scope(context: Context) -> dict[str, bool]:
    return {"drift/outside_theory": bool(outside_the_theory(context.objective))}
