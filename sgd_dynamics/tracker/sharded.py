"""The loop's loss and the check of the loop, for a model that `fully_shard` has sharded."""

import math
import threading
import weakref
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sgd_dynamics import callbacks, torch_private
from sgd_dynamics.objective import Objective, plain_module
from sgd_dynamics.objective.collectives import gather
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.objective.sharded.layout import common_mesh, outer_units, stored_weights
from sgd_dynamics.objective.sharded.objective import ShardedObjective
from sgd_dynamics.objective.sharded.passes import Passes, ShardedForwardLoss
from sgd_dynamics.objective.sharded.rounds import Rounds
from sgd_dynamics.tracker.frames import loss_scale, running_loss
from sgd_dynamics.tracker.loop_check import afterwards
from sgd_dynamics.tracker.loop_check.check import LoopCheck
from sgd_dynamics.tracker.loop_check.findings import WHOLE_LOSS, Findings
from sgd_dynamics.tracker.loop_loss import LoopLoss
from sgd_dynamics.tracker.sketches import sketch

SUPPORTED = (*map(type, callbacks.defaults()), callbacks.HessianTrace)
COMPARED_ROUNDS = 16
# The loop's loss must be this close to ours, or within so many standard deviations.
CLOSE, DEVIATIONS = 0.25, 6


def check_sharded(
    model: nn.Module, given: Sequence[callbacks.Callback], distributed: bool | None
) -> None:
    common_mesh(model)
    if distributed is False:
        raise ValueError("All ranks must measure a sharded model. Leave out distributed=False.")
    for kind in map(type, given):
        if kind.__module__.startswith(callbacks.__name__) and kind not in SUPPORTED:
            names = ", ".join(each.__name__ for each in SUPPORTED)
            raise ValueError(
                f"{kind.__name__} cannot measure a sharded model. Choose from {names}."
            )


class ShardedLoss(LoopLoss):
    """Its objectives and forward passes take all the ranks."""

    @property
    def groups(self) -> list[Batch]:
        return list(self._rounds(None).batches)

    @property
    def is_sum(self) -> bool:
        if self._is_sum is None:
            self._is_sum = self._passes(None, is_sum=False).traits.is_sum
        return self._is_sum

    def objective(self, modes: tuple[bool, ...] | None, limit: int | None = None) -> Objective:
        return ShardedObjective(self._passes(modes, self.is_sum), self._rounds(limit), self.factor)

    def forward_only(self, modes: tuple[bool, ...] | None) -> Any:
        return ShardedForwardLoss(self._passes(modes, self.is_sum), self.factor)

    def _rounds(self, limit: int | None) -> Rounds:
        return Rounds.dealt(self.data.measured(limit), self.ranks)

    def _passes(self, modes: tuple[bool, ...] | None, is_sum: bool) -> Passes:
        program = self.descended.program._replace(model=plain_module(self.model))
        selection = self.options["parameters"]
        if selection is None:
            stored = {weight for _, weight in stored_weights(self.model)}
            selection = [weight for weight in self.trained if weight in stored] or None
        return Passes(
            program, self._rounds(None), selection, modes, self.options["dropout"], is_sum
        )


class _Counter:
    """A `Witness` that sees each backward pass at the model's outputs, where FSDP hides none."""

    def __init__(self, model: nn.Module, trained: Sequence[Tensor]) -> None:
        self.losses: list[Tensor] = []
        self.left: dict[Tensor, Tensor] = {}  # Sketches of this rank's gradients after backward.
        self._trained, self._thread = trained, threading.get_ident()
        self._latest: Any = lambda: None
        self._units = outer_units(model)
        hook = torch.compiler.disable(self._after_call)
        self._handles = [unit.register_forward_hook(hook) for unit in self._units]

    @property
    def passes(self) -> int:
        return len(self.losses)

    def watch(self, *_: Any, **__: Any) -> None:
        """Begin the next step's count."""
        self.losses, self._trained = [], []

    def tell(self, batch: Any) -> None:
        """The batch itself is not replayed."""

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    rest = remove

    def _after_call(self, module: nn.Module, args: Any, output: Any) -> None:
        if module in self._units:  # A copy of the model has the hook too.
            self._thread = threading.get_ident()
            for tensor in tensors(output):
                if tensor.requires_grad:
                    tensor.register_hook(self._on_backward)

    def _on_backward(self, _: Tensor) -> None:
        loss = running_loss(self._thread)
        if loss is not None and loss is not self._latest():
            self._latest = weakref.ref(loss)
            self.losses.append(loss.detach().sum())
            torch_private.after_backward(self._note_gradients)

    def _note_gradients(self) -> None:
        self.left = {
            weight: sketch({"": weight.grad}) for weight in self._trained if weight.grad is not None
        }


class ShardedCheck(LoopCheck):
    """Counts the batches of a step, and compares their loss with that of other batches.

    That tells whether the loop divides by their number, and shows a loss that is far off.
    """

    def __init__(self, loss: LoopLoss, enabled: bool) -> None:
        super().__init__(loss, enabled=False)
        if enabled and loss.trained:
            self._witness: Any = _Counter(loss.model, loss.trained)
            self.settled = False

    @property
    def may_reach_back(self) -> bool:
        return not self.settled

    def count(self, step: int) -> None:
        """Kinds of steps are not told apart."""

    def expect(self, step: int, measured: bool, spiked: bool = False) -> None:
        """Later steps are not checked."""

    def _examine(self, witness: Any, optimizer: Optimizer, floor: float | None = None) -> Findings:
        return Findings(**gather(asdict(self._compare(witness, optimizer)))[0])

    def _compare(self, witness: _Counter, optimizer: Optimizer) -> Findings:
        loss, passes, scale = self._loss, witness.passes, loss_scale()
        findings = Findings(passes, accumulate=max(1, passes))
        seen = gather(sum(map(float, witness.losses)) / scale)
        if not passes:
            return findings
        afterwards.compare(findings, witness.left, optimizer, scale, ranks=1, together=False)
        ours = loss.forward_only(None)
        values = ours.along(0 * ours.snapshot.theta, [0], loss.groups[:COMPARED_ROUNDS])[0]
        mean, theirs = float(values.mean()) / ours.factor, loss.sign * sum(seen) / len(seen)
        if not (math.isfinite(theirs) and math.isfinite(mean) and mean):
            return findings
        spread = float(values.std(correction=len(values) > 1) / values.mean().abs())
        doubt = spread * math.sqrt(1 / passes + 1 / len(values))
        reduction = loss.ranks / (torch_private.gradient_divisor(loss.model) or loss.ranks)
        ratio, expected = reduction * theirs / mean, loss.expected(passes)
        usual = (expected, 1, passes, reduction, reduction * passes)
        factor = min(usual, key=lambda each: abs(ratio - each) / math.sqrt(each))
        if abs(ratio / factor - 1) > max(CLOSE, DEVIATIONS * doubt):
            findings.refusal = (
                f"The loop's first step has a loss of {theirs:.4g} over {passes} backward passes, "
                f"but loss_fn gives {mean:.4g} on a batch. {WHOLE_LOSS}"
            )
        elif factor != expected and abs(ratio / expected - 1) < DEVIATIONS / 2 * doubt:
            findings.notes.append(
                f"A step is taken to descend {expected:.4g} times the loss of a batch. It may be "
                f"{factor:.4g} times, but the batches' losses vary too much to tell."
            )
        else:
            findings.factor = factor
        return findings
