"""Whether a loop that cuts its own batches makes them as we do: evenly, and at random."""

from dataclasses import dataclass, field

import torch
from scipy.special import chdtri

from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.objective.data.trees import equal, map_tensors
from sgd_dynamics.tracker.loop_check.calls import host_copy
from sgd_dynamics.tracker.loop_check.census import Look
from sgd_dynamics.tracker.loop_check.chance import departs
from sgd_dynamics.tracker.loop_check.evidence import Evidence
from sgd_dynamics.tracker.loop_check.gradients import norm
from sgd_dynamics.tracker.loop_check.index import Index
from sgd_dynamics.tracker.loop_loss import LoopLoss

REPEATS, FEWEST_LOOKS, KEPT = 3, 32, 64
TILT = 0.15  # in standard deviations of the examples
FEWEST_PAIRS, HARMLESS = 6, 0.02
# Random batches give squares of 1 on average. No single one counts for more than LARGEST.
ALIKE, LARGEST, RARE = 3.0, 16.0, 1e-9


@dataclass
class Favour:
    """Whether the loop draws some kinds of example more often. `means` are the latest batches'.

    A sorted order also keeps to one kind for a while. So it is judged only once examples have come
    back within the first epoch, in so many `repeats`; those of a sliding window do not count.
    """

    early: list[list[int]] = field(default_factory=list)
    repeats: int = 0
    means: list[list[float]] = field(default_factory=list)

    def see(self, looks: list[Look], index: Index, first_epoch: bool) -> bool:
        for places in (look.places for look in looks if look.places):
            if first_epoch and self.repeats < REPEATS and len(self.early) < KEPT:
                returned = set(places).difference(*self.early[-1:]) & set().union(*self.early)
                self.repeats += 0 if index.twins else len(returned)
                self.early = [*self.early, places] if self.repeats < REPEATS else []
            if self.repeats >= REPEATS:
                means = index.scores[places].mean(0).chunk(2)[0].tolist()
                earlier = [one for one in self.means if len(one) == len(means)]
                self.means = [*earlier, means][-KEPT:]
        return len(self.means) >= FEWEST_LOOKS and departs(self.means, TILT)


@dataclass
class Grouping:
    """Whether the loop's batches hold examples that belong together. Ask only if that `matters`.

    `squares` are those of each batch's mean statistics over their errors, by its first example.
    """

    squares: dict[int, list[float]] = field(default_factory=dict)
    differences: list[list[float]] = field(default_factory=list)

    def are_alike(self, looks: list[Look], index: Index) -> bool:
        for places in (look.places for look in looks if look.places and len(self.squares) < KEPT):
            squares = len(places) * index.scores[places].mean(0).square()
            self.squares[min(places)] = squares.clamp(max=LARGEST).tolist()
        count, totals = len(self.squares), map(sum, zip(*self.squares.values(), strict=False))
        return count > 0 and max(totals) > max(ALIKE * count, chdtri(count, RARE))

    def shows_in_the_loss(self, differences: list[float]) -> bool:
        if differences:
            self.differences = [*self.differences, differences][-KEPT:]
        return len(self.differences) >= FEWEST_PAIRS and departs(self.differences, HARMLESS)


def matters(loss: LoopLoss) -> bool:
    """Whether our random batches may stand for others, under a loss that can tell."""
    return not loss.shuffled and loss.data.examples.mixed and not loss.is_divisible


def regrouped(step: Evidence) -> list[float]:
    """What it does to the loss and the gradient's length to deal two of the loop's batches anew."""
    if not matters(step.loss):
        return []
    own = Batch.of(map_tensors(host_copy, step.matched))
    earlier, step.witness.matched = step.witness.matched, own
    if earlier is None or own.size != earlier.size or len(both := merge([earlier, own])) > 1:
        return []
    if equal(earlier.data, own.data):
        return []
    order = torch.randperm(2 * own.size, generator=torch.Generator().manual_seed(0), device="cpu")
    sides = []
    for batches in ([earlier, own], both[0].take(order).split(own.size)):
        a, b = (step.replay.trial(batch.data) for batch in batches)
        sides.append((a.loss + b.loss, norm(list(map(torch.add, a.gradient, b.gradient)))))
    return [2 * (a - b) / (abs(a) + abs(b) or 1) for a, b in zip(*sides, strict=True)]
