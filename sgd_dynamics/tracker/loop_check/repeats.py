"""Finds a loop whose random numbers, or whose shuffled batches, come again."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from sgd_dynamics.samplers import RandomReshuffle
from sgd_dynamics.tracker.loop_check.calls import Portion
from sgd_dynamics.tracker.loop_loss import LoopLoss

STEPS, IN_A_ROW = 4096, 3
COMPARED, FEWEST_ROWS = 2, 8  # steps, and the rows of a batch that no chance puts together twice


class Reseeding:
    """Watches PyTorch's stream on the host for the first steps. An evaluation may set its seed."""

    def __init__(self) -> None:
        self._steps = self._again = self._last = 0
        self._seen: set[int] = set()

    @property
    def found(self) -> bool:
        return self._again >= IN_A_ROW

    def see(self) -> None:
        """Call it at each step. One that draws nothing leaves the state, and repeats no draw."""
        self._steps += 1
        if self._steps <= STEPS and not self.found:
            state = zlib.crc32(torch.get_rng_state().numpy().data)
            self._again = self._again + 1 if state != self._last and state in self._seen else 0
            self._last = state
            self._seen.add(state)


@dataclass
class Cycling:
    """Sets some early steps beside those an epoch later. `itertools.cycle` stores an epoch.

    `early` has the digests of their inputs, by that later step, and `again` whether they came.
    """

    early: dict[int, list[int]] = field(default_factory=dict)
    again: list[bool] = field(default_factory=list)

    @property
    def found(self) -> bool:
        return self.again == [True] * COMPARED

    def wants(self, step: int) -> bool:
        return all(self.again) and step in self.early

    def see(self, step: int, portions: Sequence[Portion], loss: LoopLoss) -> None:
        """Call it at each step that is checked."""
        calls, setting = (call for one in portions for call in one.calls[:1]), loss.setting()
        digests = [call.digest for call in calls if (call.rows or 0) >= FEWEST_ROWS]
        if self.wants(step):
            self.again.append(not set(digests).isdisjoint(self.early[step]))
        elif len(self.early) < COMPARED and setting.scheme == RandomReshuffle.name:
            # A model may get the same inputs at every step, and choose its examples later.
            new = set(digests).difference(*self.early.values())
            if new and loss.ranks == 1:
                self.early[step + setting.steps_per_epoch] = digests
