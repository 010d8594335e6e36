"""Checks that autograd's Hessian product is the derivative of the gradient.

It is not where the code stops gradients, as spectral norm, DoRA and bootstrapped targets do, and it
fails or is silently zero where an operation has no second derivative. Rounding can spoil it too.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from sgd_dynamics.linalg import fixed_noise, random_signs
from sgd_dynamics.objective.autograd import NoDerivative
from sgd_dynamics.objective.chunking.graph import Graph
from sgd_dynamics.objective.model.snapshot import Snapshot
from sgd_dynamics.objective.model.survey import Survey
from sgd_dynamics.objective.model.trial import revealing_weights

# Relative steps. A small one crosses no kink, and a large one outlasts rounding to float32.
STEPS = {torch.float64: (1e-6, 1e-8, 1e-3), torch.float32: (1e-3, 1e-2)}
AGREED, ROUNDED = 1e-3, 0.03
CONSISTENT = 1e-2  # how far the forward and the backward difference may part


class Derivatives(NamedTuple):
    """`flaw` says why no Hessian describes the training. `missing`: why autograd has none."""

    flaw: str | None = None
    missing: str | None = None


def check_derivatives(snapshot: Snapshot, survey: Survey) -> Derivatives:
    """On the survey's examples. Only code that leaves autograd needs more than one product."""
    if survey.samples:
        return Derivatives(
            "The model or loss samples from its own outputs, as REINFORCE does. The Hessian holds "
            "those draws fixed, so it is not the change in the mean gradient."
        )
    if _uses_an_alias(snapshot, survey):
        return Derivatives(
            "The model or loss reads a tensor that shares memory with a weight, as detach() "
            "without clone() gives. It moves with that weight, which the Hessian leaves out."
        )
    if not survey.leaves_autograd:
        graph = Graph(snapshot, survey, snapshot.weights(), survey.probe, 0)
        product = _product(graph, snapshot, snapshot.theta)
        return Derivatives(missing=product if isinstance(product, str) else None)
    if snapshot.device.type != "mps":
        with suppress(RuntimeError, TypeError):  # some code runs only in its own precision
            return _compared(snapshot.double(), survey)
    return _compared(snapshot, survey)


def check_rounding(snapshot: Snapshot, survey: Survey) -> str | None:
    """Why float32 cannot give the products at these very weights, or None."""
    if not survey.poles or snapshot.dtype == torch.float64 or snapshot.device.type == "mps":
        return None
    generator = torch.Generator(snapshot.device).manual_seed(0)
    vector, found = random_signs(snapshot.theta.shape, snapshot.theta, generator), []
    for one in (snapshot, snapshot.double()):
        try:
            graph = Graph(one, survey, one.weights(), survey.probe, 0)
            product = _product(graph, one, vector.to(one.dtype))
        except (RuntimeError, TypeError):  # some code runs only in its own precision
            return None
        if isinstance(product, str):
            return None
        found.append((float(graph.loss.detach()), product))
    (loss, product), (true_loss, truth) = found
    error = float((product - truth).norm() / truth.norm())
    # Another loss means other noise, which each precision draws in its own way.
    if not error > ROUNDED or (survey.noisy and not math.isclose(loss, true_loss, rel_tol=AGREED)):
        return None
    return (
        "Rounding to float32 spoils the Hessian's products at these weights, as where code divides "
        "by a small value or a matrix is nearly singular. Use model.double(), or a stable formula."
    )


def _uses_an_alias(snapshot: Snapshot, survey: Survey) -> bool:
    def loss() -> Tensor:
        return Graph(snapshot, survey, snapshot.weights(), survey.probe, 0).loss.detach()

    if not (aliases := snapshot.frozen.aliases):
        return False
    before, values = loss(), [alias.data for alias in aliases]
    try:
        for alias in aliases:
            alias.data = 1.5 * alias + 0.1
        return not loss().allclose(before)
    finally:
        for alias, own in zip(aliases, values, strict=True):
            alias.data = own


def _product(graph: Graph, snapshot: Snapshot, vector: Tensor) -> Tensor | str:
    """Or else the reason why there is none."""
    try:
        return snapshot.flatten(graph.hessian_product(snapshot.unflatten(vector)))
    except NoDerivative as error:
        return error.cause


def _line(snapshot: Snapshot) -> tuple[Tensor, Tensor]:
    """A point a little off the weights, which may sit exactly on a kink, and a direction."""
    weights = [weight.detach() for weight in revealing_weights(snapshot)]
    sizes = snapshot.flatten([w.square().mean().sqrt().expand_as(w) for w in weights])
    shift, direction = fixed_noise([sizes, sizes])
    return snapshot.flatten(list(weights)).addcmul_(sizes, shift, value=0.01), direction.mul_(sizes)


def _compared(snapshot: Snapshot, survey: Survey) -> Derivatives:
    """Vectors are let go early, since each is twice as large as the model."""
    centre, direction = _line(snapshot)
    snapshot = snapshot.replaced(theta=centre)

    def graph_at(step: float) -> Graph:
        theta = centre.add(direction, alpha=step).requires_grad_()
        return Graph(snapshot, survey, snapshot.weights(theta), survey.probe, 0)

    def loss_and_gradient(step: float) -> tuple[float, Tensor]:
        graph = graph_at(step)
        return float(graph.loss.detach()), snapshot.flatten(graph.gradient)

    graph = graph_at(0.0)
    gradient = snapshot.flatten(graph.gradient)
    # A weight with no gradient, as a padding row, never moves.
    direction.masked_fill_(gradient == 0, 0)
    product = _product(graph, snapshot, direction)
    del graph
    missing = product if isinstance(product, str) else None
    mismatch, is_gradient = None, False
    for step in STEPS[snapshot.dtype]:
        (ahead, after), (behind, before) = loss_and_gradient(step), loss_and_gradient(-step)
        doubt = float((after + before).sub_(gradient, alpha=2).norm()) / step
        difference = after.sub_(before).div_(2 * step)
        del after, before
        noise = 64 * torch.finfo(snapshot.dtype).eps * float(gradient.norm()) / step
        size = float(difference.norm())
        if not doubt <= CONSISTENT * size + noise:
            continue
        slope = (ahead - behind) / (2 * step)
        scale = float((gradient * direction).norm())
        is_gradient |= abs(slope - float(gradient @ direction)) <= AGREED * scale
        if not isinstance(product, str):
            error = float((product - difference).norm())
            if error <= AGREED * size + doubt + noise:
                return Derivatives()
            mismatch = mismatch or error / max(size, float(product.norm()))
        elif is_gradient:
            return Derivatives(missing=missing)
    names = ", ".join(sorted(name.removesuffix("Backward") for name in survey.custom_functions))
    if mismatch and names and is_gradient:
        return Derivatives(missing=f"the autograd function {names} has no second derivative")
    if not (mismatch or missing):
        return Derivatives()
    by = f" (they differ by {mismatch:.1%})" if mismatch else ""
    return Derivatives(
        f"The model or loss stops or alters gradients, as detach(), no_grad and spectral norm do, "
        f"so the Hessian's products are not the change in its gradient{by}. Its eigenvalues do "
        "not say whether training is stable.",
        missing,
    )
