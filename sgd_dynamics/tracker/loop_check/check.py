"""Decides which of a loop's later steps are checked: some now and then, and unusual ones."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from torch.optim import Optimizer

from sgd_dynamics.objective.collectives import gather
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.tracker.loop_check import words
from sgd_dynamics.tracker.loop_check.census import Look
from sgd_dynamics.tracker.loop_check.changes import Shape
from sgd_dynamics.tracker.loop_check.glance import Glance
from sgd_dynamics.tracker.loop_check.later import OPENING, LaterCheck
from sgd_dynamics.tracker.loop_check.repeats import Cycling, Reseeding
from sgd_dynamics.tracker.loop_check.restarts import Restarts
from sgd_dynamics.tracker.loop_check.witness import Witness
from sgd_dynamics.tracker.loop_loss import LoopLoss

# Checks come at measurements, after a spike, when a glance sees a change, and else at gaps of a
# quarter of the steps so far.
SHORTEST_GAP, LONGEST_GAP = 8, 512
# Checks go on until so many examples were seen, since a loop may treat a few of them otherwise.
EXAMPLES, MOST_STEPS = 1024, 48
FIRST_LOOKS = 64  # So many of the first steps all show which examples they take.


class LoopCheck(LaterCheck):
    """Each step is examined, or glanced at, or only has its operations counted."""

    def __init__(self, loss: LoopLoss, enabled: bool) -> None:
        super().__init__(loss, enabled)
        self._restarts, self._reseeding = Restarts(loss), Reseeding()
        self._cycling = Cycling()
        self._glance: Glance | None = None
        self._glanced: list[list[int]] = []  # at the latest check or soon after, and most lately
        self._due = self._awaited = False

    def remove(self) -> None:
        super().remove()
        if self._glance:
            self._glance.end()
        self._glance, self._due, self._waiting = None, False, False

    def state_dict(self) -> dict[str, Any]:
        own = {"glanced": self._glanced, "awaited": self._awaited, "cycling": asdict(self._cycling)}
        return super().state_dict() | own

    def resume(self, state: Mapping[str, Any] | None) -> None:
        super().resume(state)
        if state and self._witness:
            self._glanced, self._awaited = state.get("glanced", []), state.get("awaited", False)
            self._cycling = Cycling(**state.get("cycling", {}))

    def expect(self, step: int, measured: bool, spiked: bool = False) -> None:
        """Call it before the batches of each step, which is `measured` if a record follows it."""
        if self._witness is None:
            return
        self._rhythm.begin()
        if not self.settled:
            return
        gap, census = step - self._checked_at, self._census
        turning = self._drawing.tail.wants(step - self._origin)
        young = step - self._origin <= FIRST_LOOKS or self._drawing.tallies(self._loss)
        changed = self._glanced[:1] != self._glanced[-1:] and gap >= step // 32
        wanted = (measured or gap >= min(LONGEST_GAP, step // 4)) and gap >= SHORTEST_GAP
        data = self._loss.data
        examples = min(EXAMPLES, 1.5 * data.examples.population)  # By then all have come.
        examples = EXAMPLES if data.examples.augmented else examples
        thorough = min(MOST_STEPS, examples // data.rank_batch_size)
        in_a_row = step - self._origin <= max(OPENING, thorough * (not self.doubt))
        in_a_row |= self._pattern.wants(step) or self._resemblance.undecided
        in_a_row |= self._cycling.wants(step)
        in_a_row |= self._drifts and gap >= max(2, step // 64)
        in_a_row |= bool(self.doubt and self._agreeing)
        # Either may only mean that the data has changed, which a check finds out.
        lost = (census.lost and not self._pattern.inexact) or self._drawing.coverage.partial
        on_this_rank = self._switches.found or bool(self._loaders.changed)
        lost = lost or (on_this_rank and not self._loss.together)
        lost = lost and self._checked_at < step - 1 and not self.doubt
        self._due = bool(self._odd or spiked or changed or wanted or in_a_row or lost)
        awaited = self._awaited if self._loss.together else self._rhythm.awaits(step)
        self._waiting = awaited and not self._due
        looks = census.recognizes or (data.examples.augmented and self._loss.shuffled)
        if self._due or self._waiting:
            self._witness.watch(self._loss.trained, detailed=True)
        elif _glances_at(step) or (looks and (census.undecided or young or turning)):
            direct = bool(self._first and self._first.direct)
            tap = self._witness.tap if looks else None
            self._glance = Glance(self._loss, Shape.measured(self._loss).size, tap, direct)

    def count(self, step: int) -> None:
        """Call it first when a step has its gradient."""
        self._kind = self._rhythm.see(step)
        if self._first is None:
            self._origin = step - 1
        if self._witness:
            self._switches.see()
            self._loaders.see(step - self._origin, self.verbatim)
        if self._witness and self._loss.ranks == 1:
            for sign, doubt in ((self._restarts, words.PART), (self._reseeding, words.RESEEDS)):
                sign.see()
                if sign.found:
                    self.doubt_all(doubt)

    def spoil_count(self) -> None:
        self._rhythm.spoil()

    def wants_step(self, step: int) -> bool:
        """Whether `repeat` is to be called. A step that was watched in vain is let go."""
        if self._waiting and self._witness:
            new = bool(self._kind and not self._kind.examined)
            self._due = any(self._loss.from_all(new))
            self._rhythm.waited += 1
            self._rhythm.checks += self._due
            if not self._due:
                if self._drawing.tallies(self._loss) and self._first and self._first.direct:
                    self._take_looks(step, _looks_at(self._witness, self._loss))
                self._witness.rest()
        return self._due

    def repeat(self, step: int, optimizer: Optimizer, refresh: Callable[[], bool]) -> str | None:
        """Call it when the step has its gradient. It describes a change that has now lasted.

        `refresh` reads the data again and says whether it has changed, which may explain a step.
        """
        self._glanced = self._glanced[-1:]
        self._cycling.see(step, self._witness.portions if self._witness else (), self._loss)
        if self.keeps_its_order and (
            self._loss.data.examples.augmented or not self._loss.is_divisible
        ):
            self.doubt_all(words.CYCLES)
        return self._judge(step, optimizer, refresh)

    def end_step(self, step: int) -> None:
        glance, self._glance, self._left = self._glance, None, None
        watched, self._due, self._waiting = self._due or self._waiting, False, False
        if glance:
            looks = list(map(tuple, glance.end()))
            seen = self._loss.from_all((glance.passes, glance.sized, looks, glance.dropped_rows))
            if any(one[3] for one in seen) and self._takes_whole_batches:
                self._pattern.always = self._pattern.always or words.SOME_ROWS
                self._lasting_doubt()
            self._glanced = [*self._glanced[:1], [n for one in seen for n in one[:2]]]
            self._take_looks(step, seen[0][2])
        if self._loss.together and (glance or watched):  # Only then do the ranks talk anyway.
            self._awaited = any(gather(self._rhythm.awaits(step + 1)))

    @property
    def keeps_its_order(self) -> bool:
        """Whether each epoch has the first one's batches, though the loader shuffles."""
        return self._cycling.found

    @property
    def _takes_whole_batches(self) -> bool:
        """Else the first step has shown that loss_fn leaves out the same rows."""
        size = Shape.measured(self._loss).size
        return bool(self._first and self._first.smallest == size < self._loss.setting().n)


def _looks_at(witness: Witness, loss: LoopLoss) -> list[Look]:
    calls = (call for portion in witness.portions for call in portion.calls[:1])
    looks = (Look.at(loss, call.rows or 0, [], tensors(call.inputs)) for call in calls)
    return list(filter(None, looks))


def _glances_at(step: int) -> bool:
    """Once in each stretch of 8 to 64 steps, at a place that falls in with no epoch's length."""
    gap = max(SHORTEST_GAP, min(64, 2 ** step.bit_length() // 128))
    return step % gap == zlib.crc32(b"%d" % (step // gap)) // 256 % gap
