"""What each kind of twin puts in `.grad`. Every function here returns a `Loop.backward`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.callbacks import Context
from sgd_dynamics.curvature import Hessian
from sgd_dynamics.experiments.comparison.problem import Problem
from sgd_dynamics.experiments.loop import Loop
from sgd_dynamics.objective import Objective
from sgd_dynamics.objective.data.trees import map_tensors
from sgd_dynamics.samplers import EpochSampler
from sgd_dynamics.theory.continuous_time.gradient_noise import noise_weights
from sgd_dynamics.theory.flows.flow import Flow
from sgd_dynamics.theory.flows.force import HORIZON
from sgd_dynamics.theory.flows.response import Response
from sgd_dynamics.theory.fluctuations import noise_as_weights
from sgd_dynamics.theory.sgd_epoch import Epoch

Backward = Callable[[Loop, Tensor], Tensor]

# Steps of gradient flow between two solves for the sharpness that sets its substeps.
_FLOW_REFRESH = 10
_FLOW_MOST_SUBSTEPS = 1000


def full_gradient(problem: Problem) -> Backward:
    """Gradient descent: g."""
    return _from_objective(problem, lambda loop, objective: objective.gradient())


def noisy_gradient(problem: Problem, scheme: type[EpochSampler], seed: int) -> Backward:
    """g plus Gaussian noise with the covariance of `scheme`'s batches, within and across steps."""
    weights = noise_weights(scheme, problem.n, problem.batch_size, seed)
    return _from_objective(problem, lambda loop, objective: objective.gradient(1 + next(weights)))


def gradient_flow(problem: Problem) -> Backward:
    """The mean gradient along dθ/dt = −g over the time η, so that a step of GD follows the flow.

    The integrator is classical Runge-Kutta in substeps h with hλ₁ ≤ 1; it is stable up to 2.78.
    """
    top = None

    def gradient(loop: Loop, objective: Objective) -> Tensor:
        nonlocal top
        if top is None or loop.step % _FLOW_REFRESH == 0:
            top = Hessian(objective).top(1, start=top, tol=1e-2)
        time = _rate(loop)
        needed = time * float(top.values[0].nan_to_num())
        if needed > _FLOW_MOST_SUBSTEPS:
            raise ValueError(
                f"At step {loop.step:,} gradient flow needs {needed:,.0f} substeps a step, and "
                f"the limit is {_FLOW_MOST_SUBSTEPS:,}. Lower the learning rate."
            )
        substeps = max(1, math.ceil(needed))
        start, h = objective.theta, time / substeps
        total = torch.zeros_like(start)
        for _ in range(substeps):
            total += _runge_kutta_slope(objective.at(start - h * total), h)
        return total / substeps

    return _from_objective(problem, gradient)


def regularized_gradient(problem: Problem, hold: int = 1) -> Backward:
    """The gradient of L + w·tr C, with w from `regularizer_weight`.

    For centred random signs ε, let G and M be the gradient and Hessian of n^(−1/2) Σ ε_z ℓ_z. Then
    2MG is an unbiased estimate of ∇ tr C. Each draw serves `hold` steps.
    """
    trace_gradient = torch.zeros(())

    def gradient(loop: Loop, objective: Objective) -> Tensor:
        nonlocal trace_gradient
        if loop.step % hold == 0:
            weights = noise_as_weights(_signs(torch.empty(problem.n, dtype=objective.dtype)))
            trace_gradient = 2 * objective.hessian_product(objective.gradient(weights), weights)
        return objective.gradient() + regularizer_weight(problem, _rate(loop)) * trace_gradient

    return _from_objective(problem, gradient)


def regularizer_weight(problem: Problem, lr: float) -> float:
    """η(k − 1)/(4(n − 1)), about c/(4n) or η/(4b).

    An epoch of shuffling moves the weights by c/(n − 1) times the gradient of (c/4)·tr C, less a
    share 1/k of it. An epoch of GD moves them by c times the gradient of its loss.
    """
    return lr * (problem.steps_per_epoch - 1) / (4 * (problem.n - 1))


def label_noise_gradient(problem: Problem, level: float) -> Backward:
    """The gradient over all examples, batch by batch, with fresh noise on their targets."""
    learner, objective, noisy = problem.learner, problem.objective, _target_noise(problem, level)
    groups = objective.examples.groups()
    if objective.chunks.adds_up:
        shares = [problem.batch_size / problem.n] * len(groups)
    elif objective.separable and not objective.chunks.is_sum:
        shares = [group.size / problem.n for group in groups]
    else:
        shares = [1 / len(groups)] * len(groups)

    def backward(loop: Loop, _: Tensor) -> Tensor:
        losses = []
        for group, share in zip(groups, shares, strict=True):
            batch = map_tensors(lambda tensor: tensor.to(objective.device, copy=True), group.data)
            with learner.passes():
                output, target = learner.program.predict(batch)
                loss = share * learner.program.loss(output, noisy(target))
            loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    return backward


def fisher_penalty_gradient(problem: Problem, weight: float | None) -> Backward:
    """A batch's gradient of L + weight·tr F. With None, the weight is `regularizer_weight`.

    With J the Jacobian of the batch's outputs, S the loss's Hessian in them and ε random signs,
    (Jᵀε)·(JᵀSε) is an unbiased estimate of tr F = tr JᵀSJ, and so is its gradient of ∇ tr F.
    """
    learner = problem.learner

    def backward(loop: Loop, indices: Tensor) -> Tensor:
        with learner.passes():
            output, target = learner.program.predict(problem.batch(indices))
            loss = learner.program.loss(output, target)
        if loop.step == 0:
            _require_curvature(loss, output)
        trace = _fisher_trace(loss, output, learner.weights)
        factor = regularizer_weight(problem, _rate(loop)) if weight is None else weight
        (loss + factor * trace).backward()
        return loss.detach()

    return backward


class FlowGradient:
    """The central flow, or with a `scheme` the mean path under that scheme's noise."""

    def __init__(self, problem: Problem, scheme: type[EpochSampler] | None, seed: int) -> None:
        epoch = Epoch(problem.n, problem.batch_size, problem.lr)
        self._flow = Flow(None if scheme is None else Response(scheme, epoch, HORIZON), seed)
        self._backward = _from_objective(
            problem, lambda loop, objective: self._flow.gradient(objective, _rate(loop))
        )

    def __call__(self, loop: Loop, indices: Tensor) -> Tensor:
        return self._backward(loop, indices)

    def predictions(self, context: Context) -> dict[str, Any]:
        """A callback: what GD does around the central flow. Its oscillation adds tr Σ/η to L."""
        variance, rank = self._flow.oscillation
        return {
            "flow/loss": context.loss + (variance / context.lr if context.lr else 0),
            "flow/oscillation": math.sqrt(max(variance, 0)),
            "flow/at_edge": rank,
        }


def _from_objective(problem: Problem, gradient: Callable[[Loop, Objective], Tensor]) -> Backward:
    def backward(loop: Loop, indices: Tensor) -> Tensor:
        weights, objective = problem.learner.weights, problem.objective_now(indices)
        parts = gradient(loop, objective).split([weight.numel() for weight in weights])
        for weight, part in zip(weights, parts, strict=True):
            weight.grad = part.view(weight.shape).to(weight.dtype)
        return objective.loss()

    return backward


def _rate(loop: Loop) -> float:
    return float(loop.optimizer.param_groups[0]["lr"])


def _signs(like: Tensor) -> Tensor:
    return 2 * torch.randint_like(like, 2) - 1


def _runge_kutta_slope(objective: Objective, h: float) -> Tensor:
    theta, slopes = objective.theta, [objective.gradient()]
    for fraction in (0.5, 0.5, 1):
        slopes.append(objective.at(theta - fraction * h * slopes[-1]).gradient())
    return (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3]) / 6


def _target_noise(problem: Problem, level: float) -> Callable[[Tensor], Tensor]:
    """Real targets get Gaussian noise of deviation `level`; a label is redrawn that often.

    It is drawn evenly from the labels in the data. Negative ones, which losses ignore, stay.
    """
    if (targets := problem.targets()) is None:
        raise ValueError("label-noise needs a target that is one tensor. Let forward= return one.")
    if targets.is_floating_point():
        return lambda target: target + level * torch.randn_like(target)
    if level > 1:
        raise ValueError(f"The label noise is a share of the labels, at most 1, not {level}.")
    labels = targets[targets >= 0].unique()

    def redraw(target: Tensor) -> Tensor:
        chosen = (torch.rand(target.shape, device=target.device) < level) & (target >= 0)
        return labels[torch.randint(len(labels), target.shape)].where(chosen, target)

    return redraw


def _curvature(loss: Tensor, output: Tensor, direction: Tensor) -> Tensor:
    """The loss's Hessian in the outputs, times `direction`."""
    (slope,) = _pulled_back(loss, [output], None)
    return _pulled_back(slope, [output], direction)[0] if slope.requires_grad else 0 * slope


def _require_curvature(loss: Tensor, output: object) -> None:
    """Without it the penalty would be 0, while the logged Fisher trace is not."""
    if not (
        isinstance(output, Tensor) and _curvature(loss, output, torch.randn_like(output)).any()
    ):
        raise ValueError(
            "fisher-penalty needs a loss that is curved in the model's output, which must be one "
            "tensor. Return logits and use cross_entropy in place of log_softmax with nll_loss."
        )


def _fisher_trace(loss: Tensor, output: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    signs = _signs(output)
    left = _pulled_back(output, parameters, signs)
    right = _pulled_back(output, parameters, _curvature(loss, output, signs))
    return torch.stack([(a * b).sum() for a, b in zip(left, right, strict=True)]).sum()


def _pulled_back(
    result: Tensor, sources: Sequence[Tensor], vector: Tensor | None
) -> tuple[Tensor, ...]:
    return torch.autograd.grad(result, sources, vector, create_graph=True, materialize_grads=True)
