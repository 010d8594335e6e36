"""Whether differences that were seen at several steps are more than chance."""

import math
from collections.abc import Sequence

import torch
from scipy.special import betainc, ndtri, stdtrit

FALSE_ALARMS = 1e-6  # for each statistic at each step


def departs(
    steps: Sequence[Sequence[float]],
    harmless: float,
    shared: float = 0.0,
    noise: Sequence[Sequence[float]] = (),
) -> bool:
    """Whether a statistic's mean is far from zero. All steps may have an error `shared`.

    Values that are little more than signs often agree by chance. Their `noise` is then needed:
    the variance that each would have if there were no difference.
    """
    table = torch.tensor(steps, device="cpu")
    spread = stdtrit(len(table) - 1, 1 - FALSE_ALARMS) * table.std(0)
    if noise:
        spread = spread.maximum(ndtri(1 - FALSE_ALARMS) * table.new_tensor(noise).mean(0).sqrt())
    chance = spread / math.sqrt(len(table))
    allowed = (chance.square() + shared**2).sqrt().clamp(min=harmless)
    return bool((table.mean(0).abs() > allowed).any())


def at_least(hits: float, trials: float, chance: float) -> float:
    """The chance of so many `hits` or more. Neither count need be whole."""
    return float(betainc(hits, trials - hits + 1, chance)) if hits > 0 else 1.0
