"""At which steps to measure."""

from bisect import bisect_right
from collections.abc import Callable, Collection
from dataclasses import replace
from math import ceil, inf
from numbers import Integral

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from sgd_dynamics.objective.sharded.layout import is_fully_sharded
from sgd_dynamics.stability import Setting

Every = int | str | Collection[int] | None

# What the default callbacks cost: in plain gradients on a fixed subset, and in the gradients of
# single examples for a sample that is drawn to an accuracy of 5%.
SUBSET_COST, SAMPLE_COST = 50, 22_000
# Batch norm ties the examples together, so that per-example quantities lose their shortcuts.
# A recurrent layer is measured step by step, while training has a fused kernel for it.
SLOW_LAYERS = (_BatchNorm, nn.RNNBase)
SLOW_SUBSET_COST, SLOW_SAMPLE_COST = 200, 120_000
# A sharded model's samples are whole batches, so it costs about so many training steps.
SHARDED_STEPS = 1000
# The share that the widest gap adds, the first gap, and its growth. Drawn samples go with long
# runs, whose early measurements must be few to keep the whole within a quarter.
SUBSET_GAPS, SAMPLE_GAPS = (0.25, 8, 2), (0.1, 16, 3)


def measurement_cost(setting: Setting, model: nn.Module, accuracy: float | None = None) -> float:
    """Roughly, in training's gradients of one example. `accuracy` is None for a fixed subset."""
    if is_fully_sharded(model):
        return SHARDED_STEPS * setting.batch_size
    slow = any(isinstance(module, SLOW_LAYERS) for module in model.modules())
    per_example = SLOW_SUBSET_COST if slow else SUBSET_COST
    if accuracy is None:
        return per_example * setting.examples
    sampled = (SLOW_SAMPLE_COST if slow else SAMPLE_COST) * (0.05 / accuracy) ** 2
    return min(sampled, per_example * setting.n)


def make_grid(
    every: Every, setting: Setting, model: nn.Module, accuracy: float | None = None
) -> Callable[[int], float]:
    """A function from a step to the next measured step after it, or infinity."""
    if every is None:
        cost = measurement_cost(setting, model, accuracy)
        drawn = cost < measurement_cost(replace(setting, examples=setting.n), model) and accuracy
        overhead, first, growth = SAMPLE_GAPS if drawn else SUBSET_GAPS
        affordable = cost / (overhead * setting.batch_size)
        gaps = [first]
        while gaps[-1] < affordable:
            gaps.append(min(gaps[-1] * growth, ceil(affordable)) if drawn else gaps[-1] * growth)
        return lambda step: _after(step, gaps)
    gap = setting.steps_per_epoch if isinstance(every, str) and every == "epoch" else every
    if _is_step(gap) and isinstance(gap, Integral) and gap:
        return lambda step: (step // int(gap) + 1) * int(gap)
    if isinstance(every, Collection) and not isinstance(every, str) and all(map(_is_step, every)):
        steps = [*sorted(map(int, every)), inf]
        return lambda step: steps[bisect_right(steps, step)]
    raise ValueError(
        f'every must be a positive whole number, "epoch", a list of steps or None, not {every!r}.'
    )


def _is_step(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _after(step: int, gaps: list[int]) -> int:
    """Each gap is taken once, and the last one ever after."""
    last = 0
    for gap in gaps[:-1]:
        if (last := last + gap) > step:
            return last
    return last + ((step - last) // gaps[-1] + 1) * gaps[-1]
