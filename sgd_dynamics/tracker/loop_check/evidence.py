"""What is known of one step of the loop, and the means to run its batch again."""

import copy
import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from sgd_dynamics.objective.random_streams import borrowed_streams, seed_noise, stream_states
from sgd_dynamics.tracker.loop_check.arithmetic import HALVES
from sgd_dynamics.tracker.loop_check.calls import stay
from sgd_dynamics.tracker.loop_check.findings import Findings
from sgd_dynamics.tracker.loop_check.gradients import Fit, worst_layer
from sgd_dynamics.tracker.loop_check.replay import Replay, Trial, as_layer, output_distance
from sgd_dynamics.tracker.loop_check.witness import Witness
from sgd_dynamics.tracker.loop_loss import LoopLoss

TOLERANCE, HALF_TOLERANCE = 0.02, 0.08
NOTICEABLE = 1e-5  # A distance between two gradients that rounding hardly reaches.
BLUR_MARGIN = 2.0
FEWEST_DRAWS = 4  # Fewer batches do not show the range of an augmentation.
INPUT_BATCHES = 64  # So many of our batches show the range of inputs.


class Blur(NamedTuple):
    """How far the loop's arithmetic may put these from ours, relative to their size."""

    outputs: float
    gradient: float


class Evidence:
    """`calls` and `gradient` are of the step's `last` portion. `scale` is the gradient scaler's.

    Only at the `first` steps, where augmentation's effect is small, are sizes compared.
    """

    def __init__(
        self, witness: Witness, loss: LoopLoss, scale: float, findings: Findings, first: bool
    ) -> None:
        self.first, self.witness = first, witness
        self.portions, self.probed = witness.portions, witness.probed
        self.drew = witness.drew is not False
        self.loss, self.findings, self.last = loss, findings, witness.portions[-1]
        self.calls = self.last.calls
        self.replay = Replay(loss, witness.compared, self.calls, scale)
        self.replay.arithmetic = self.last.arithmetic
        self.weights = list(self.replay.weights.values())
        self.gradient = [
            as_layer(self.last.gradient.get(p, torch.zeros(p.shape, dtype=p.dtype, device="cpu")))
            for p in self.weights
        ]
        self.groups = loss.groups[:INPUT_BATCHES]
        self.size = loss.data.examples.batch_size or self.groups[0].size
        dtypes = {*(p.dtype for p in self.weights), *(call.autocast for call in self.calls)}
        half = dtypes & HALVES or scale != 1 or not self.calls
        self.tolerance = HALF_TOLERANCE if half else TOLERANCE
        self.trials: list[Trial] = []
        self.tried: list[Any] = []  # The batch of each.
        self.matched: Any = None  # That which gave the loop's gradient.
        self.by_rows = False  # Whether the model's first input has a row for each example.

    @property
    def times(self) -> int:
        """The step's factor over that of one portion. Pieces of a summed batch add up to it."""
        count, accumulate = len(self.portions), self.findings.accumulate
        return accumulate if count > accumulate and self.loss.is_sum else count

    @property
    def share(self) -> float:
        """The factor on one portion's loss, if the loop is as we were told."""
        seen = self.findings.accumulate
        planned = max(seen, self.loss.data.accumulate)
        return self.loss.expected(planned) * seen / (planned * self.times * self.findings.later)

    @property
    def measured_share(self) -> float:
        """The same, if the loop is as it is measured by now."""
        loss = self.loss
        return loss.factor * loss.rate_factor / (loss.habits.later * self.times)

    @cached_property
    def blur(self) -> Blur:
        """It is seen by rounding the weights once more, and is endless under the kernels' noise."""
        arithmetic, device = self.last.arithmetic, self.weights[0].device
        if not (arithmetic.is_coarse or arithmetic.own_kernels):
            return Blur(0.0, 0.0)
        replay, trials = copy.copy(self.replay), []
        replay.calls = [replace(call, rewind=stay) for call in self.calls]
        for rounding in (0.0, arithmetic.rounding / 2):
            with borrowed_streams(device):
                seed_noise(0, device)
                replay.theta = replay.theta * (1 + rounding * torch.randn_like(replay.theta))
                start = stream_states(device)
                trials.append(replay.trial(self.groups[0].data))
                if arithmetic.own_kernels and stream_states(device) != start:
                    return Blur(math.inf, math.inf)
        outputs = ([t for call in trial.calls for t in call.outputs] for trial in trials)
        moved = output_distance(*outputs), worst_layer(trials[0].gradient, trials[1].gradient)[0]
        return Blur(*(BLUR_MARGIN * one for one in moved))

    def is_blurred(self, trial: Trial) -> bool:
        """Whether the `blur` may be all that parts this gradient from a multiple of the loop's."""
        return Fit.of(self.last.loss, self.gradient, trial).distance < self.blur.gradient

    def is_deterministic(self) -> bool:
        """A model or a loss with a state of its own is never repeated."""
        if self.last.arithmetic.own_kernels and self.blur.gradient == math.inf:
            return False
        once, twice = (self.replay.trial(self.groups[0].data, again=one) for one in (False, True))
        same = not once.drew and math.isclose(once.loss, twice.loss, rel_tol=1e-6)
        return same and (not self.calls or self.replay.is_repeatable())

    def doubt_hooks(self, layer: int) -> None:
        self.findings.doubt = f"A hook, such as a mask, changes the gradient of {self.name(layer)}."

    def name(self, layer: int) -> str:
        return list(self.replay.weights)[layer]
