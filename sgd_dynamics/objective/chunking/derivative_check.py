"""Checks a custom autograd function's second derivative, which PyTorch may silently take as 0."""

import torch

from sgd_dynamics.objective.chunking.graph import Graph
from sgd_dynamics.objective.model.snapshot import Snapshot
from sgd_dynamics.objective.model.survey import Survey

STEP = 1e-7


def check_custom_functions(snapshot: Snapshot, survey: Survey) -> None:
    """Compare a Hessian product with a difference of gradients, in float64 on a few examples."""
    if not survey.custom_functions:
        return
    snapshot = snapshot.double()
    generator = torch.Generator(snapshot.device).manual_seed(0)
    direction = torch.empty_like(snapshot.theta).normal_(generator=generator)

    def graph_at(step: float) -> Graph:
        moved = snapshot.replaced(theta=snapshot.theta + step * direction)
        return Graph(moved, survey, moved.weights(), [survey.probe], 0)

    after, before = (snapshot.flatten(graph_at(step).pullback.gradient) for step in (STEP, -STEP))
    difference = (after - before) / (2 * STEP)
    product = snapshot.flatten(graph_at(0.0).hessian_product(snapshot.unflatten(direction)))
    if (product - difference).norm() > 1e-4 * difference.norm() + 1e-7 * after.norm():
        names = ", ".join(sorted(name.removesuffix("Backward") for name in survey.custom_functions))
        raise ValueError(
            f"The custom autograd function {names} has no correct second derivative. Write its "
            "backward in differentiable operations on saved tensors, without once_differentiable."
        )
