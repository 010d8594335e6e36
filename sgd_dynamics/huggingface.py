"""The tracker and the samplers for the Transformers `Trainer`."""

import copy
import inspect
import math
import traceback
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import torch
import torch.nn.functional as F
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerControl

from sgd_dynamics.objective import module_modes, plain_module
from sgd_dynamics.run import Outcome, Record, scalars
from sgd_dynamics.run.numbered import claim_folder, release_folder
from sgd_dynamics.samplers import EpochSampler, RandomReshuffle, scheme_of
from sgd_dynamics.samplers.nesting import nesting
from sgd_dynamics.tracker import Tracker, check_options
from sgd_dynamics.tracker.loss_check import rehearsal, require_same_loss
from sgd_dynamics.tracker.options import TrackOptions

STATE_FILE = "dynamics.pt"
IGNORED = -100
LOSS_TOL = 1e-4
_SPAN = ("start_positions", "end_positions")
_BATCHES = "batch_samples"  # A variable of the trainer's loop: no hook gets a step's batches.
_NO_BATCHES = "This Trainer does not show a step's batches, so update/batch_ratio is not logged."


class DynamicsCallback(TrainerCallback):
    """Tracks a `Trainer`: `Trainer(..., callbacks=[DynamicsCallback(every=50)])`.

    `options` are those of `track`. The trainer supplies the rest, and the run goes to `dynamics/`
    in its `output_dir`, or to `dynamics-2/` if that holds another. The losses of the usual heads
    are known. For another, pass `loss_fn(logits, labels)`, which gets a causal model's labels
    already shifted, and `forward=` if need be. Unless `check_loss` is False, one batch shows
    whether the loss is the trainer's own. `tracker` exists from the start of training, and its
    state is saved in each checkpoint.
    """

    def __init__(
        self,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        *,
        check_loss: bool = True,
        **options: Unpack[TrackOptions],
    ) -> None:
        check_options(options, Tracker)
        self.loss_fn, self.check_loss, self.options = loss_fn, check_loss, options
        self.tracker: Tracker | None = None
        self._observes = False
        self._folder: Path | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.tracker:  # The trainer tells no callback when an exception ends its run.
            self._abandon(args, "interrupted")
        if not (training := _locals_with("resume_from_checkpoint")):
            raise RuntimeError(
                "DynamicsCallback cannot find the training loop. It works only inside "
                "Trainer.train(), and not in a version of Transformers that has rewritten it."
            )
        trainer, model = training["self"], given["model"]
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise ValueError("DynamicsCallback does not support FSDP or DeepSpeed. Use DDP.")
        self._output_dir = Path(trainer._get_output_dir(training["trial"]))
        # The loop's batches are those that the model gets only if nothing prepares them further.
        plain = type(trainer)._prepare_inputs is Trainer._prepare_inputs
        self._observes = plain and "prepare" not in self.options
        loss_fn = self.loss_fn or partial(_head_loss, model, args.label_smoothing_factor)
        options: dict[str, Any] = {
            "accumulate": args.gradient_accumulation_steps,
            "averages_batches": True,
            "forward": _head_forward,
            "prepare": trainer._prepare_inputs,
            "check_loop": self.check_loss,
            **self.options,
            "loggers": [*self.options.get("loggers", ()), *_loggers(trainer)],
        }
        saved = _saved_state(training["resume_from_checkpoint"])
        if "log_dir" not in options:
            options["log_dir"] = self._folder = _own_folder(args, self._output_dir, saved.get("id"))
        try:
            self.tracker = Tracker(
                model, given["optimizer"], loss_fn, given["train_dataloader"], **options
            )
            if self.check_loss:
                _check_loss(trainer, self.tracker, loss_fn, options["forward"])
            if saved:
                self.tracker.load_state_dict(saved)
            else:
                self.tracker.start_at(state.global_step)
        except Exception:
            self._abandon(args, "failed")
            raise

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not (self.tracker and self._observes):
            return
        if not (batches := _locals_with(_BATCHES).get(_BATCHES, ())):
            self._observes = False
            self.tracker.note(_NO_BATCHES)
            warnings.warn(_NO_BATCHES, RuntimeWarning, stacklevel=2)
        for batch in batches:
            self.tracker.observe(batch=batch)

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.tracker and args.should_save:
            file = self._output_dir / f"checkpoint-{state.global_step}" / STATE_FILE
            partial_file = file.with_suffix(".partial")
            torch.save(self.tracker.state_dict(), partial_file)
            partial_file.replace(file)
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.tracker and control.should_training_stop:
            self.tracker.close()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        # By now the trainer may have swapped the last weights for the best ones.
        if self.tracker:
            self.tracker.close(measure=not args.load_best_model_at_end)

    def _abandon(self, args: Any, outcome: Outcome) -> None:
        if self.tracker:
            self.tracker.close(outcome)
        if not args.process_index:
            release_folder(self._folder)


class SamplerMixin:
    """Gives a `Trainer` one of our samplers.

        class ShufflingTrainer(SamplerMixin, Trainer): ...
        ShufflingTrainer(model, args, train_dataset=data, sampler=sgd.FlipFlopRandomReshuffle)

    `sampler` is a scheme, seeded by `data_seed` or else `seed`, or an instance, whose scheme,
    options and seed are used. A subclass may set it as a class attribute instead.
    """

    sampler: type[EpochSampler] | EpochSampler = RandomReshuffle

    def __init__(
        self, *args: Any, sampler: type[EpochSampler] | EpochSampler | None = None, **kwargs: Any
    ) -> None:
        self.sampler = self.sampler if sampler is None else sampler
        scheme = self.sampler if isinstance(self.sampler, type) else type(self.sampler)
        if not issubclass(scheme, EpochSampler):
            raise TypeError(f"sampler must be a scheme such as RandomReshuffle, not {sampler!r}.")
        self._scheme = scheme_of(self.sampler)
        super().__init__(*args, **kwargs)

    def get_train_dataloader(self: Any) -> Any:
        loader = super().get_train_dataloader()  # type: ignore[misc]
        if not isinstance(nesting(loader)[-1], EpochSampler):
            raise ValueError(
                "The trainer did not take SamplerMixin's sampler, so the order would be another. "
                "A stream cannot take one: pass a data set with an index, or leave out the mixin."
            )
        return loader

    def _get_train_sampler(self: Any, train_dataset: Any = None) -> EpochSampler:
        dataset = self.train_dataset if train_dataset is None else train_dataset
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        if isinstance(self.sampler, EpochSampler):
            seed = self.sampler.seed
        # Accelerate deals the batches out to the ranks, so each rank needs the whole order.
        return self._scheme(dataset, seed=seed, rank=0, world_size=1)


def _locals_with(name: str) -> dict[str, Any]:
    """The variables of the trainer's running loop: callbacks get neither it nor its batches."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if name in frame.f_code.co_varnames and isinstance(frame.f_locals.get("self"), Trainer):
            return dict(frame.f_locals)
    return {}


def _loggers(trainer: Any) -> list[Callable[[Record], None]]:
    """The integrations of `report_to`. `trainer.log` would print, and reset a pending log."""

    def log(callback: Any, record: Record) -> None:
        state = copy.copy(trainer.state)
        state.global_step = record["step"]
        logs = scalars(record, "dynamics/")
        callback.on_log(trainer.args, state, TrainerControl(), model=trainer.model, logs=logs)

    return [
        partial(log, callback)
        for callback in trainer.callback_handler.callbacks
        if any(".integrations." in kind.__module__ for kind in type(callback).__mro__)
    ]


def _saved_state(checkpoint: str | None) -> dict[str, Any]:
    if checkpoint and (file := Path(checkpoint, STATE_FILE)).exists():
        return torch.load(file, map_location="cpu", weights_only=True)
    return {}


def _own_folder(args: Any, parent: Path, identity: str | None) -> Path:
    """A second `train()` needs one, and so does each retry of `auto_find_batch_size`."""
    folder = None if args.process_index else claim_folder(parent, identity)
    return broadcast_object_list([folder])[0]


def _check_loss(trainer: Any, tracker: Tracker, loss_fn: Any, forward: Any) -> None:
    """Refuse another loss than the trainer's, and account for a multiple of it in its steps."""
    model, batch = plain_module(trainer.model), tracker.examples.groups()[0].data
    without_dropout = tuple(False for _ in module_modes(model))
    with rehearsal(model, loss_fn, forward, without_dropout) as (model, loss):
        ours, stepped = loss(batch), _step_loss(trainer, model, batch)
        if math.isclose(ours, stepped, rel_tol=LOSS_TOL, abs_tol=1e-8):
            return
        # A compute_loss_func may not work without a count of labels.
        theirs = stepped if trainer.compute_loss_func else trainer.compute_loss(model, dict(batch))
    require_same_loss(ours, float(torch.as_tensor(theirs).detach()), LOSS_TOL)
    factor = stepped / ours
    if math.isclose(factor, round(factor), rel_tol=LOSS_TOL):
        # A head that ignores the count of labels has its batches added up, not averaged.
        tracker.scale_loss(round(factor))
    else:
        # It divides by a count of labels that is not the model's own.
        tracker.scale_rate(factor)


def _step_loss(trainer: Any, model: nn.Module, batch: Mapping[str, Any]) -> float:
    """What `training_step` would descend in one step, if each of its batches were this one."""
    args = trainer.args
    if args.n_gpu > 1:  # Under DataParallel the count is shaped for the wrapped model.
        return float(trainer.compute_loss(model, dict(batch)).detach())
    accumulate = args.gradient_accumulation_steps
    labels = trainer._get_num_items_in_batch([batch] * accumulate, args.device)
    loss = float(trainer.compute_loss(model, dict(batch), num_items_in_batch=labels).detach())
    summed = getattr(trainer, "loss_is_scaled_for_ga", None)
    if summed is None:
        counted = trainer.model_accepts_loss_kwargs and labels is not None
        summed = counted or trainer.compute_loss_func is not None
    return loss * accumulate if summed else loss


def _head_forward(model: Any, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Logits with the classes last, and the labels that they should predict."""
    inputs = {key: value for key, value in batch.items() if key not in ("labels", *_SPAN)}
    if all(key in batch for key in _SPAN):
        output = model(**inputs)
        logits = torch.stack([output["start_logits"], output["end_logits"]], dim=1)
        positions = torch.stack([batch[key].reshape(-1) for key in _SPAN], dim=1).clamp(min=0)
        return logits, positions.masked_fill(positions >= logits.shape[-1], IGNORED)
    if "labels" not in batch:
        raise ValueError(
            f"The batch has no labels, only {', '.join(batch)}. "
            "Pass loss_fn and forward=, a function (model, batch) -> (output, target)."
        )
    labels, generates = batch["labels"], hasattr(model, "can_generate") and model.can_generate()
    if generates and model.config.is_encoder_decoder:
        inputs["labels"] = labels  # The decoder's inputs are made from them.
    output = model(**inputs)
    logits = output["logits"] if isinstance(output, Mapping) else output[0]
    if generates:  # Prompt tuning puts tokens of its own in front, which have no labels.
        labels = F.pad(labels, (logits.shape[1] - labels.shape[1], 0), value=IGNORED)
        if not model.config.is_encoder_decoder:
            labels = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    return logits, labels


def _head_loss(model: nn.Module, smoothing: float, logits: Tensor, labels: Tensor) -> Tensor:
    problem = getattr(getattr(model, "config", None), "problem_type", None)
    if problem == "regression" or (problem is None and logits.shape[-1] == 1):
        return F.mse_loss(logits, labels.reshape(logits.shape).to(logits.dtype))
    if problem == "multi_label_classification" or (problem is None and labels.is_floating_point()):
        return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))
    return F.cross_entropy(
        logits.flatten(0, -2), labels.flatten(), ignore_index=IGNORED, label_smoothing=smoothing
    )
