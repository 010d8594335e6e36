"""Turns every step's numbers into the run's watched rows and spikes."""

import copy
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch.optim import Optimizer

from sgd_dynamics.objective import plain_module
from sgd_dynamics.run import Run
from sgd_dynamics.run.history import ORDER
from sgd_dynamics.tracker.loop_loss import LoopLoss
from sgd_dynamics.tracker.watch.mixing import Mixing
from sgd_dynamics.tracker.watch.rows import SHORTEST, Step, Window, ends_window
from sgd_dynamics.tracker.watch.sensor import Raw, Sensor
from sgd_dynamics.tracker.watch.shrinking import Shrinking
from sgd_dynamics.tracker.watch.spikes import SpikeFinder
from sgd_dynamics.tracker.watch.staircase import FIXED_LOSS, Staircase
from sgd_dynamics.tracker.watch.transfer import Entry, Transfer

RECENT = 16  # The criteria allow for the mean clipping of so many steps.
# Rounding leaves an unclipped gradient this close to what backward gave.
UNCLIPPED = 1e-4
_PARTS = {
    "window": Window,
    "finder": SpikeFinder,
    "mixing": Mixing,
    "staircase": Staircase,
    "shrinking": Shrinking,
}


class Watcher:
    """`spiked` says that a spike has begun; whoever acts on it resets it.

    `has_loss` says that the loop's loss was seen, and `emptied` that it has stepped after throwing
    a gradient away.
    """

    def __init__(self, loss: LoopLoss) -> None:
        self.sensor = Sensor(loss.weights, loss.trained, reduced=loss.ranks > 1)
        self.window, self.finder = Window(), SpikeFinder()
        self.mixing, self.staircase, self.shrinking = Mixing(), Staircase(), Shrinking()
        self.spiked = self.has_loss = self.emptied = False
        self._loss, self._transfer = loss, Transfer(loss.together)
        self._clips: list[float] = []
        self._extra: dict[str, Any] = {}

    @property
    def clip(self) -> float:
        """The mean factor by which the latest steps were clipped, or else the one under way."""
        clips = self._clips or [self._clip(self._present())]
        known = [factor for factor in clips if factor > 0]
        return sum(known) / len(known) if known else 1.0

    def present_loss(self) -> float:
        """That of the step under way, on the scale of the measured one."""
        return self._loss_in(self._present())

    def see_gradient(self, optimizer: Optimizer, verbatim: bool) -> None:
        """Call it once the first optimizer's gradient is read and step 0 is measured.

        The loop is `verbatim` if it is known to take the data's examples as they are.
        """
        if not self.mixing.sketches:
            return
        self.mixing.verbatim = verbatim
        if not self._loss.habits.uniform:  # The loop adds to its gradient, perhaps noise.
            self.mixing.noise = 0.0
        raw, scale = self._present(), getattr(optimizer, "grad_scale", None)
        factor = self._loss.rate_factor * (clip if (clip := self._clip(raw)) > 0 else 1.0)
        factor *= self._loss.sign * float(1 if scale is None else scale)
        weights = dict(plain_module(self._loss.model).named_parameters())
        self._extra |= self.mixing.see(weights, factor, self._loss_in(raw))

    def add(self, run: Run, step: int, lr: Any, extra: Mapping[str, Any]) -> None:
        """Take the step that has just ended, with `extra` values for its row."""
        rate = float(lr) if isinstance(lr, float | int) else None
        known = {"step": step, "lr": rate, "extra": {**self._extra, **extra}}
        self._extra = {}
        self._transfer.put(known, self.sensor.take(lr))
        if step % SHORTEST == 0:
            self._digest(run, self._transfer.send())

    def catch_up(self, run: Run, alone: bool = False) -> None:
        """Wait for every step so far. It is a collective operation unless `alone`."""
        self._digest(run, self._transfer.send(wait=True, alone=alone))

    def receive(self, run: Run) -> None:
        """Call it before the loss may change, since steps are read on the loss's scale."""
        self._digest(run, self._transfer.receive())

    def start_anew(self, run: Run, since: float) -> None:
        """The loop changed after step `since`, so a leap of its loss since then is no spike."""
        self.catch_up(run)
        run.spikes[:] = [spike for spike in run.spikes if spike.step <= since]
        self.finder, self.spiked = SpikeFinder(), False

    def take_for_the_loss(self, run: Run, factor: float) -> None:
        """So much of what seemed to be clipping was a factor on the loss."""
        self._clips = [min(clip / factor, 1.0) for clip in self._clips]
        self.shrinking, self.mixing.sketches = Shrinking(whole_at=0), []
        self.start_anew(run, math.inf)

    def finish(self, run: Run) -> None:
        self.sensor.remove()
        self.catch_up(run, alone=True)
        if self.window.count:
            run.watched.append(self.window.row())
        self._alert(run)

    def state_dict(self) -> dict[str, Any]:
        return {
            **{name: asdict(getattr(self, name)) for name in _PARTS},
            "sensor": self.sensor.state_dict(),
            "transfer": copy.deepcopy(self._transfer.state_dict()),
            "flags": (self.spiked, self.has_loss),
            "clips": list(self._clips),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: kind(**state.get(name, {})) for name, kind in _PARTS.items()})
        self.mixing.sketches = [sketch.cpu() for sketch in self.mixing.sketches]
        self.sensor.load_state_dict(state["sensor"])
        self._transfer.load_state_dict(state["transfer"], self._loss.weights[0])
        (self.spiked, self.has_loss), self._clips = state["flags"], state["clips"]

    def _digest(self, run: Run, entries: list[Entry]) -> None:
        steps: list[Step] = []
        k = run.setting.steps_per_epoch
        # An epoch may end on a few examples, whose loss and gradient scatter far more.
        short = run.setting.short_batch
        for known, raw in entries:
            steps.append(step := self._step(known, raw))
            extra = dict(known["extra"])
            fixed = extra.pop(FIXED_LOSS, None)
            self.has_loss |= not math.isnan(step.loss)
            if not (short and step.step % k == 0):
                self.spiked |= self.finder.see(step, run.spikes)
            self.window.extra |= extra | self.staircase.see(step, fixed, k)
            if self.has_loss and step.overflowed:
                self.window.extra.setdefault("steps/first_not_finite", step.step)
            self._clips.append(step.clip)
            self.shrinking.see(step.step, self._ratio(raw), raw.norm)
            self.emptied |= 0 < raw.left < math.inf and raw.norm == 0
            if ends_window(step.step):
                self.window.add(steps)
                run.watched.append(self.window.row())
                self.window, steps = Window(), []
                self._alert(run)
        if steps:
            self.window.add(steps)
        del self._clips[:-RECENT]

    def _alert(self, run: Run) -> None:
        # A sampler that is known to shuffle fully is not the cause of whatever noise there is.
        order = None if self._loss.shuffled else self.mixing.alert()
        # In a poorly mixed order, an epoch's start also brings other kinds of examples.
        mixed = run.setting.uniform and not order
        staircase = self.staircase.alert(run.setting.steps_per_epoch) if mixed else None
        for topic, sentence in ((ORDER, order), ("staircase", staircase)):
            run.alerts.pop(topic, None)
            if sentence:
                run.alerts[topic] = sentence

    def _step(self, known: Mapping[str, Any], raw: Raw) -> Step:
        clip = self._clip(raw)
        lr = (raw.lr if raw.lr >= 0 else 0.0) if known["lr"] is None else known["lr"]
        norm = raw.norm / clip if clip > 0 else raw.norm
        return Step(known["step"], lr, self._loss_in(raw), norm, clip)

    def _loss_in(self, raw: Raw) -> float:
        loss = raw.loss * self._loss.passes * self._loss.habits.later
        loss = loss / (raw.scale * self._loss.rate_factor) if math.isnan(raw.told) else raw.told
        return self._loss.sign * loss

    def _clip(self, raw: Raw) -> float:
        factor = self._ratio(raw)
        return 1.0 if factor > 1 - UNCLIPPED else factor

    def _ratio(self, raw: Raw) -> float:
        """The loop's factor on the gradient after backward, beyond the one that it always has."""
        habits = self._loss.habits
        if not (habits.uniform and 0 < raw.left < math.inf):
            return math.nan
        return raw.used * raw.scale / (raw.left * habits.later)

    def _present(self) -> Raw:
        return Raw._make(map(float, self.sensor.peek()))
