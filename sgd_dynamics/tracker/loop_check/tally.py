"""Counts how often each of our examples comes in two epochs of a loop that cuts its own batches.

Any order that deals whole epochs takes every example about twice in that time. Where nearly all
counts are so even, the others are no chance: the loop leaves those examples out, or repeats them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sgd_dynamics.tracker.loop_check import words
from sgd_dynamics.tracker.loop_check.census import Look
from sgd_dynamics.tracker.loop_check.chance import at_least
from sgd_dynamics.tracker.loop_check.index import Index

EPOCHS, FEWEST_STEPS, MOST_STEPS = 2, 8, 2048
UNSEEN_STEPS = 2  # The first check only counts the passes of so many.
# Random draws give two neighbouring counts to at most EVEN of the examples that they reach.
EVEN, CHANCE = 0.7, 1e-5
FEWEST_EXAMPLES, HARMLESS = 8, 0.005
TILT, FARTHEST = 0.03, 10  # in standard deviations of the examples


@dataclass
class Tally:
    """`counts` are by place, from so many `steps` since step `first`. `before` came last."""

    counts: dict[int, int] = field(default_factory=dict)
    draws: int = 0
    steps: int = 0
    first: int = 0
    before: list[int] = field(default_factory=list)
    done: bool = False

    def wants(self, steps_per_epoch: int) -> bool:
        return not self.done and FEWEST_STEPS <= steps_per_epoch <= MOST_STEPS / EPOCHS

    def see(
        self, step: int, looks: Sequence[Look], index: Index, spare: float, lump: float
    ) -> str | None:
        """A doubt, at the end. The share `spare` of the examples may be left over in an epoch."""
        self.first = self.first or step
        self.steps += bool(looks) and all(look.given is not None for look in looks)
        for look in looks:
            for place in set(look.places).difference(self.before):
                self.counts[place] = self.counts.get(place, 0) + 1
                self.draws += 1
            self.before = look.places
        broken = step + 1 - self.first - self.steps > UNSEEN_STEPS or step > 2 * MOST_STEPS
        if not broken and self.draws < EPOCHS * len(index):
            return None
        counts, self.counts, self.done = self.counts, {}, True
        if broken or not (places := index.distinct):
            return None
        found = torch.tensor([counts.get(place, 0) for place in places], device="cpu")
        return _judge(found, index.deviations[places], spare, lump)


def _judge(counts: Tensor, deviations: Tensor, spare: float, lump: float) -> str | None:
    seen = counts[counts > 0]
    sizes = seen.bincount(minlength=2)
    if not at_least(int((sizes[1:] + sizes[:-1]).max()) / lump, len(seen) / lump, EVEN) < CHANCE:
        return None
    excess = counts - seen.median()
    excess = torch.where(excess.abs() >= EPOCHS, excess, 0).double()
    odd, left_over = int(excess.count_nonzero()), spare * len(counts)
    many = odd > left_over + 4 * math.sqrt(left_over) + HARMLESS * len(counts)
    shifts = excess @ deviations.clamp(-FARTHEST, FARTHEST) / counts.sum()
    if odd < FEWEST_EXAMPLES or not (many or shifts.abs().max() > TILT):
        return None
    return words.FAVOURS if excess.sum() > 0 else words.LEFT_OUT
