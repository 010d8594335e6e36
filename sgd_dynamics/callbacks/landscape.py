"""Callbacks for the path of the weights and the loss around it."""

import math
from dataclasses import dataclass, replace
from typing import Any

from sgd_dynamics.callbacks.context import Context
from sgd_dynamics.instruments import Section, distance, landscape
from sgd_dynamics.linalg import Estimate

_EIGENVECTORS = {"eigenvector": 1, "plane": 2, "update": 0}


@dataclass(frozen=True)
class Distance:
    """Logs distance/from_start, since the first measurement, and distance/update, the last step."""

    def __call__(self, context: Context) -> dict[str, Any]:
        objective, update = context.objective, context.last_update
        start, theta = context.state.setdefault("distance/start", {}), objective.theta
        # By name, since a layer that is thawed later starts where it was frozen.
        for name, part in objective.slices.items():
            if name not in start:
                start[name] = theta[part].clone()
        return {
            "distance/from_start": distance(objective, start),
            "distance/update": None if update is None else update.square().sum().sqrt(),
        }


@dataclass(frozen=True)
class Landscape:
    """Draws the loss and its quadratic model, with the options of `instruments.landscape`.

    `along` is "eigenvector" (the top one), "plane" (the top two) or "update" (the last one).
    """

    along: str = "eigenvector"
    span: float | None = None
    points: int | None = None

    def __post_init__(self) -> None:
        if self.along not in _EIGENVECTORS:
            raise ValueError(f"along must be one of {list(_EIGENVECTORS)}, not {self.along!r}.")

    def announce(self, context: Context) -> None:
        if k := _EIGENVECTORS[self.along]:
            context.request("hessian", k)

    def __call__(self, context: Context) -> dict[str, Any]:
        k, key = _EIGENVECTORS[self.along], f"landscape/{self.along}"
        along = context.top("hessian", k) if k else context.last_update
        if along is None:
            return {}
        section = landscape(context.objective, along, span=self.span, points=self.points)
        values: dict[str, Any] = {f"{key}_model_error": section.model_error}
        if not k:
            section = replace(section, labels=("multiple of the last update (−1: before it)",))
            values[f"{key}_slope"], values[f"{key}_curvature"] = _derivatives(context, section)
        return {**values, key: section.plot() if context.draws else None}


def _derivatives(context: Context, section: Section) -> tuple[Estimate, Estimate]:
    """g·u and uᵀHu along the section's one direction u, with the subset's errors."""
    objective, u = context.objective, section.directions[:, 0]
    errors = [math.nan if context.subset_factor else 0.0] * 2
    if context.subset_factor and objective.separable:
        errors = [context.stderr(objective.slopes(u)), context.stderr(objective.curvatures(u, u))]
    slope, curvature = float(section.slopes), float(section.curvatures)
    return Estimate(slope, errors[0]), Estimate(curvature, errors[1])
