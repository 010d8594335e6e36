"""Keeps enough of a recent step to check it later, for a record that no checked step led up to.

Nobody knows beforehand which step is the last, or after which the user will call `measure()`.
"""

import math
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from sgd_dynamics.objective import untouched
from sgd_dynamics.objective.data.trees import tensors, with_tensors
from sgd_dynamics.objective.random_streams import saved_streams
from sgd_dynamics.run import Record, Run
from sgd_dynamics.tracker.frames import running_loss, variables
from sgd_dynamics.tracker.loop_check import candidates
from sgd_dynamics.tracker.loop_check.calls import Call, Portion
from sgd_dynamics.tracker.loop_check.level import lately
from sgd_dynamics.tracker.loop_check.outputs import outputs_in
from sgd_dynamics.tracker.loop_check.replay import Replay
from sgd_dynamics.tracker.loop_check.tap import Tap
from sgd_dynamics.tracker.loop_check.witness import KEPT_CALLS
from sgd_dynamics.tracker.loop_loss import LoopLoss
from sgd_dynamics.tracker.watch.sensor import Raw

GAP = 8  # steps, in a short run
TOLERANCE, HALF_TOLERANCE = 1e-3, 0.02
HARDER, BATCHES = 1.5, 48
LARGEST = 4  # A variable of over so many times the size of a batch is not kept.


@dataclass(eq=False)
class _Receipt:
    """A step's last backward pass: its `loss` over the scaler's `scale`, at these `weights`."""

    step: int
    passes: int = 0
    calls: list[Call] = field(default_factory=list)
    held: list[Any] = field(default_factory=list)
    loss: Any = math.nan
    scale: Any = 1.0
    weights: dict[Tensor, Tensor] = field(default_factory=dict)


class Receipts:
    """Taking one never waits for the device, and copies only the weights and the batch.

    They are believed only once one has held, and none has failed, beside a check that agreed.
    """

    __torch_unserializable__ = True  # Pickling a weight then drops the hook without a warning.

    def __init__(self, loss: LoopLoss, enabled: bool) -> None:
        self._loss, self._enabled, self.believed = loss, enabled, False
        self._tap, self._thread = Tap(loss.model), threading.get_ident()
        self._handles: list[RemovableHandle] = []
        self._calls: list[Call] = []
        self._call: Call | None = None
        self._open: _Receipt | None = None
        self._latest: _Receipt | None = None
        self._next = 0

    def expect(self, step: int) -> None:
        """Call it before the batches of each step. The short one that ends an epoch will not do."""
        if not self._enabled or step < self._next:
            return
        setting, trained = self._loss.setting(), self._loss.trained
        if setting.short_batch and step % setting.steps_per_epoch == 0:
            return
        self._open, self._next = _Receipt(step), step + max(GAP, step // 128)
        reached = [weight for weight in trained if weight.grad is not None] or trained
        self._handles = [weight.register_hook(self) for weight in reached[-1:]]
        self._tap.open(self)

    def before_call(self, args: Any, kwargs: Any) -> None:
        self._thread, self._call = threading.get_ident(), None
        if torch.is_grad_enabled() and running_loss(self._thread) is None:
            device = self._loss.weights[0].device
            held = [*tensors((args, kwargs)), *variables(self._thread)]
            call = self._call = Call(
                ((), {}), 0, None, rewind=saved_streams(device), variables=held
            )
            if torch.is_autocast_enabled(device.type):
                call.autocast = torch.get_autocast_dtype(device.type)

    def after_call(self, output: Any) -> None:
        if call := self._call:
            self._calls.append(call)
            del self._calls[:-KEPT_CALLS]
            for tensor in outputs_in(output):
                tensor.register_hook(partial(_reach, call))

    def __call__(self, _: Tensor | None) -> None:
        loss = running_loss(self._thread)
        if self._open and loss is not None and loss.numel() == 1:
            self._open.passes += 1
            self._open.loss, self._open.held = loss.detach(), variables(self._thread)
            self._open.calls, self._calls = self._calls, []

    def see(self, sensed: Callable[[], Raw]) -> None:
        """Call it when the step has its gradient."""
        if (receipt := self._open) is None:
            return
        self.stop()
        if receipt.passes == self._loss.passes:
            self._latest, receipt.scale = receipt, sensed().scale
            calls = [call for call in receipt.calls if call.reached]
            held = (item for call in calls[:1] for item in call.variables)
            receipt.held = self._copies([*held, *receipt.held])
            for call in receipt.calls:
                call.forget()
            receipt.calls = calls
            receipt.weights = {weight: weight.detach().clone() for weight in self._loss.trained}

    def stop(self, for_good: bool = False) -> None:
        self._open, self._call, self._calls = None, None, []
        self._tap.close(for_good)
        while self._handles:
            self._handles.pop().remove()

    def test(self, modes: tuple[bool, ...] | None) -> None:
        """Call it after a step that was checked, and was as measured."""
        if self._latest:
            self.believed = self._enabled = self._holds(self._latest, modes) is True
            self._latest = self._latest if self._enabled else None

    def differs(self, since: int, modes: tuple[bool, ...] | None) -> bool:
        """Whether a step after this one was seen to have another loss than `loss_fn` gives now."""
        latest = self._latest
        return bool(
            self.believed and latest and latest.step > since and self._holds(latest, modes) is False
        )

    def is_easier(self, run: Run, record: Record, modes: tuple[bool, ...] | None) -> bool:
        """Whether the steps' loss is far lower than that of our batches, which are augmented.

        That is taken at a recent step's weights, since the last step may have thrown them off.
        """
        drawn = self._loss.data.examples.augmented and self._loss.draws_fairly
        if not (self._latest and drawn) or run.changed:
            return False
        if not 0 < HARDER * (level := lately(run, record["step"])) < record.get("probe/loss", 0):
            return False
        loss = self._loss.forward_only(modes)
        back, batches = (
            loss.change_since(self._latest.weights),
            self._loss.data.measured().groups()[:BATCHES],
        )
        ours = loss.along(back, [-1.0], batches)[0]
        own = float(self._latest.loss / self._latest.scale) * self._latest.passes
        own *= self._loss.sign * self._loss.habits.later / self._loss.rate_factor
        return bool(ours.mean() - 3 * ours.std() / len(ours) ** 0.5 > HARDER * max(level, own))

    def _copies(self, held: list[Any]) -> list[Any]:
        """Of what may be the batch or a part of it, since the loop may write over that."""
        ours, copies = self._loss.groups[0].data, []
        most = LARGEST * sum(map(torch.numel, tensors(ours)))
        for item in {id(item): item for item in held}.values():
            loose = isinstance(item, Tensor)
            parts = [item] if loose else candidates.unpacked(item, ours) or []
            plain = parts and all(isinstance(part, Tensor) for part in parts)
            with suppress(RuntimeError):  # Such as the inputs of torch.func.
                if plain and sum(map(torch.numel, parts)) <= most:
                    parts = [part.detach().clone() for part in parts]
                    copies.append(parts[0] if loose else with_tensors(ours, parts))
        return copies

    def _holds(self, receipt: _Receipt, modes: tuple[bool, ...] | None) -> bool | None:
        """None if no guess at its batch can be run, or its loss is not finite."""
        loss, ours = self._loss, self._loss.groups[0]
        share = loss.factor * loss.rate_factor / (loss.habits.later * receipt.passes)
        theirs, found = float(receipt.loss) / float(receipt.scale) / share, None
        calls = receipt.calls
        tolerance = HALF_TOLERANCE if any(call.autocast for call in calls) else TOLERANCE
        portion = Portion(0, 0, receipt.held, calls=calls)
        with (
            suppress(Exception),
            untouched(loss.weights[0].device),
            warnings.catch_warnings(action="ignore"),  # A wrong guess may make the loss warn.
        ):
            replay = Replay(loss, loss.trained, calls, 1.0, modes)
            replay.move_to(receipt.weights)
            size = max(group.size for group in loss.groups)
            for batch in candidates.from_variables(portion, ours, size, by_rows=False):
                with suppress(Exception):
                    if math.isclose(replay.trial(batch).loss, theirs, rel_tol=tolerance):
                        return True
                    found = False
        return found if math.isfinite(theirs) else None


def _reach(call: Call, _: Tensor | None) -> None:
    call.reached = True
