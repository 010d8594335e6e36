"""Measures checkpoints one by one, and remembers which are done."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from sgd_dynamics.callbacks.context import START
from sgd_dynamics.checkpoints.finding import Source, Sources, arrivals
from sgd_dynamics.checkpoints.optimizers import Unmatched, rebuild, restore
from sgd_dynamics.checkpoints.reading import Checkpoint, Unreadable, read
from sgd_dynamics.checkpoints.weights import fingerprint, load_weights
from sgd_dynamics.objective import untouched
from sgd_dynamics.progress import progress_bar
from sgd_dynamics.run import Run, hold_folder
from sgd_dynamics.tracker import Tracker, check_options, outcome_of
from sgd_dynamics.tracker.options import MeasureOptions

# Hidden, so that it is never taken for a checkpoint.
MEMORY = ".measured.pt"
_SKIPPED = "A checkpoint was skipped. "


def measure_checkpoints(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor] | None,
    data: Any,
    folder_or_paths: Sources,
    *,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    follow: bool | float = False,
    notes: Iterable[str] = (),
    **options: Unpack[MeasureOptions],
) -> Run:
    """Measure saved weights as `track` measures live ones, and return the run, in step order.

    The model and the optimizer end as they began. With a `log_dir`, a later call measures only
    the checkpoints that are new.

    Args:
        folder_or_paths: a folder of checkpoints, a list of them, or a dict from steps to them.
        optimizer: one or several, built as in training. Without it, PyTorch's SGD, Adam, AdamW,
            RMSprop and Muon are rebuilt from their saved states.
        follow: wait for new checkpoints in the folder, until Ctrl-C or, given a number, until none
            has come for that many seconds.
        notes: caveats for the verdict.
        options: those of `track`, such as `log_dir`, `batch_size`, `examples` and `callbacks`.
    """
    if "every" in options:
        raise TypeError("every= does not apply: each checkpoint is measured. Pass a list of them.")
    check_options(options, Tracker)
    if not follow >= 0:
        raise ValueError(f"follow must be True, False or a number of seconds, not {follow!r}.")
    if not isinstance(folder_or_paths, str | PathLike | Mapping):
        folder_or_paths = list(folder_or_paths)
    given = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer or ())
    with ExitStack() as stack:
        stack.enter_context(untouched(next(model.parameters()).device))
        stack.callback(model.load_state_dict, _weights_on_cpu(model))
        for one in given:
            stack.callback(one.load_state_dict, copy.deepcopy(one.state_dict()))
        work = _Measurer(model, loss_fn, data, given, list(notes), options, stack)
        with suppress(*[KeyboardInterrupt] * bool(follow)):
            for sources in arrivals(folder_or_paths, follow):
                work.measure(sources)
        if work.tracker is None or not work.tracker.records:
            if work.skipped:
                reason = next(iter(work.skipped.values()))
                raise ValueError(f"No checkpoint could be measured. {reason}")
            raise FileNotFoundError(
                f"There are no checkpoints in {folder_or_paths}. Name the folder that holds their "
                "files (.pt, .pth, .ckpt, .bin, .safetensors) or the Trainer's sub-folders."
            )
    return work.tracker.run


def _weights_on_cpu(model: nn.Module) -> dict[str, Any]:
    state = model.state_dict()
    for name, value in state.items():
        state[name] = value.to("cpu", copy=True) if isinstance(value, Tensor) else value
    return state


class _Measurer:
    """The tracker is made at the first readable checkpoint, which tells the optimizer."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Any,
        data: Any,
        optimizers: list[Optimizer],
        notes: list[str],
        options: MeasureOptions,
        stack: ExitStack,
    ) -> None:
        self.tracker: Tracker | None = None
        self.skipped: dict[Path, str] = {}
        self._model, self._problem, self._options = model, (loss_fn, data), options
        self._optimizers, self._given = optimizers, bool(optimizers)
        # Only SGD's limit does not depend on its state.
        self._stands_in = self._given and all(isinstance(one, SGD) for one in optimizers)
        self._notes, self._stack = notes, stack
        self._stamps: list[str] = []
        self._fingerprints: dict[int, int] = {}

    def measure(self, sources: list[Source]) -> None:
        outlines = {s: one for s in sources if (one := self._read(s, "meta")) is not None}
        if not outlines:
            return
        tracker = self.tracker or self._start(list(outlines.values()))
        steps = {
            s: self._step(s, one) for s, one in outlines.items() if s.stamp not in self._stamps
        }
        if len(sources) == 1 and not tracker.records:
            steps = {source: step or 0 for source, step in steps.items()}
        for source in [source for source, step in steps.items() if step is None]:
            del steps[source]
            self._skip(
                source, f"{source.path} does not tell its step: pass a dict from steps to paths."
            )
        with progress_bar("Checkpoints", len(steps)) as advance:
            for source in sorted(steps, key=lambda source: steps[source] or 0):
                if checkpoint := self._read(source, "cpu"):
                    self._measure(tracker, source, checkpoint)
                advance()
        others = [note for note in tracker.run.notes if not note.startswith(_SKIPPED)]
        tracker.run.notes = others + [_SKIPPED + reason for reason in self.skipped.values()]

    def _start(self, outlines: list[Checkpoint]) -> Tracker:
        states = next((one.optimizers for one in reversed(outlines) if one.optimizers), [])
        if states and not self._given:
            try:
                self._optimizers = rebuild(self._model, states)
                self._notes.append(
                    "The optimizer was rebuilt from its saved state. Pass optimizer= if it was a "
                    "class of your own, or did not list the weights in the model's order."
                )
            except Unmatched as reason:
                self._notes.append(
                    f"The optimizer's state is unused, as {reason}: pass optimizer=."
                )
        tracker = Tracker(self._model, self._optimizers or None, *self._problem, **self._options)
        if (folder := tracker.run.path) is not None:
            self._stack.enter_context(hold_folder(folder))
            if (folder / MEMORY).exists():
                memory = torch.load(folder / MEMORY, weights_only=True)
                tracker.load_state_dict(memory["tracker"])
                self._stamps, self._fingerprints = memory["stamps"], memory["fingerprints"]
        self._stack.push(lambda kind, *_: tracker.close(outcome_of(kind), measure=False))
        tracker.note(*self._notes)
        self.tracker = tracker
        self._remember(tracker)
        return tracker

    def _step(self, source: Source, checkpoint: Checkpoint) -> int | None:
        assert self.tracker is not None
        named = source.named_step(self.tracker.run.setting.steps_per_epoch)
        return next((s for s in (source.step, checkpoint.step, named) if s is not None), None)

    def _measure(self, tracker: Tracker, source: Source, checkpoint: Checkpoint) -> None:
        step, where = self._step(source, checkpoint) or 0, str(source.path)
        load_weights(self._model, checkpoint.weights, where)
        mark = fingerprint(self._model.parameters())
        if self._fingerprints.get(step, mark) != mark:
            raise ValueError(
                f"Step {step:,} has been measured with other weights than those in {where}. Keep "
                "each training's checkpoints apart, and give each its own folder of results."
            )
        if step not in self._fingerprints:
            known = bool(self._optimizers and checkpoint.optimizers)
            if known:
                restore(self._optimizers, checkpoint.optimizers, where)
                self._stands_in = False
            elif self._stands_in:
                tracker.note(
                    "No optimizer was saved, so the given one's rate stands for all steps."
                )
            else:
                tracker.note("A checkpoint with no usable state of the optimizer has no criteria.")
            later = [record for record in tracker.records if record["step"] > step]
            tracker.start_at(step)
            tracker.measure(criteria=known or self._stands_in)
            tracker.run.seconds.clear()  # No training runs here, so it is no share of anything.
            tracker.records.extend(later)
            tracker.start_at(tracker.records[-1]["step"])
        self._fingerprints[step] = mark
        self._stamps.append(source.stamp)
        self._remember(tracker)

    def _read(self, source: Source, device: str) -> Checkpoint | None:
        self.skipped.pop(source.path, None)
        try:
            return read(source.path, device)
        except Unreadable as error:
            self._skip(source, str(error))
            return None

    def _skip(self, source: Source, reason: str) -> None:
        self.skipped[source.path] = reason
        warnings.warn(_SKIPPED + reason, RuntimeWarning, stacklevel=2)

    def _remember(self, tracker: Tracker) -> None:
        """Save what a later call needs, less the solvers' starts, which are as large as models."""
        if tracker.run.path is None:
            return
        state = tracker.state_dict()
        kept = state["callbacks"].items()
        state["callbacks"] = {key: value for key, value in kept if not str(key).startswith(START)}
        memory = {"tracker": state, "stamps": self._stamps, "fingerprints": self._fingerprints}
        partial = Path(tracker.run.path, f"{MEMORY}.partial")
        torch.save(memory, partial)
        partial.replace(tracker.run.path / MEMORY)
