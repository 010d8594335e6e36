"""Batch sharpness: the mean over real batches of g_BᵀH_B g_B/‖g_B‖²."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sgd_dynamics.callbacks.context import Context
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.objective import Objective
from sgd_dynamics.stability import Update, Watch
from sgd_dynamics.stability.events import CRITERIA
from sgd_dynamics.statistics import on_host, scatter, skewed

# Each batch needs a graph of its own. Few will do on a subset, where an event is confirmed on more.
SCREENING_BATCHES, MOST_BATCHES = 32, 512
# Under an accuracy, as many as hold these examples, within these limits.
DRAWN_EXAMPLES, FEWEST_DRAWN, MOST_DRAWN = 512, 6, 16
_EVENT = "stochastic_edge"


def batch_sharpness(context: Context, update: Update, confirming: bool) -> Estimate | None:
    """None if the examples make no whole batch that has a gradient."""
    size = context.setting.batch_size
    if context.sampled:
        count = min(max(DRAWN_EXAMPLES // size, FEWEST_DRAWN), MOST_DRAWN)
    else:
        count = SCREENING_BATCHES if context.subset_factor and not confirming else MOST_BATCHES
    quotients: list[float] = []
    found, taken = None, 0
    while (batches := context.estimator.batches(size, taken, count)) is not None:
        values = on_host(_quotients(batches, size, update))
        quotients += values[~values.isnan()].tolist()  # A batch with no gradient has no direction.
        found = _mean(quotients, context.setting.full_batch) if quotients else None
        count = taken = taken + count
        if 2 * taken > SCREENING_BATCHES or not (found and _undecided(context, update, found)):
            break
    return found


def _mean(quotients: list[float], full_batch: bool) -> Estimate:
    mean, count = sum(quotients) / len(quotients), len(quotients)
    exact = full_batch and count == 1
    stderr = 0.0 if exact else math.sqrt(scatter(mean, [1] * count, quotients) / count)
    return skewed(Estimate(mean, stderr))


def _undecided(context: Context, update: Update, found: Estimate) -> bool:
    """Whether an event that is still awaited hangs on an error above the accuracy."""
    if not (context.sampled and context.accuracy) or context.setting.obstacle(_EVENT):
        return False
    distance = abs(found.value - CRITERIA[_EVENT][1] * update.threshold)
    if found.stderr <= context.accuracy * found.value or distance > found.stderr:
        return False
    watch = Watch.kept_in(context.state, _EVENT, context.setting, context.records)
    return watch.finding().step is None


def _quotients(objective: Objective, size: int, update: Update) -> Tensor:
    """In the coordinates in which the optimizer has a single rate."""
    decay, scale = update.weight_decay, update.scale
    shift = decay * objective.theta
    if scale is None and not (isinstance(decay, Tensor) or objective.by_differences):
        curvatures, norms = objective.batch_curvatures(size, shift)
        return curvatures / norms + decay
    quotients, first = [], objective.first_draw
    for draw, group in enumerate(objective.examples.groups(size)):
        batch = objective.part(replace(objective.examples, batches=[group]), first + draw)
        gradient = (batch.gradient() + shift) * (1 if scale is None else scale)
        move = gradient * (1 if scale is None else scale)
        curvature = move @ (batch.hessian_product(move) + decay * move)
        total = objective.shards.total
        quotients.append(total(curvature) / total(gradient.square().sum()))
    return torch.stack(quotients)
