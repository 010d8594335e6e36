"""The only code that calls the user's model and loss, and what it says when they do not fit."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointFunction

from sgd_dynamics.objective.model.parameters import wrapped_module

Forward = Callable[[Any, Any], Any]
LossFn = Callable[[Any, Any], Tensor] | None
USE_FORWARD = "Pass forward=, a function (model, batch) -> (output, target)."


class Program(NamedTuple):
    """A model with its loss. Without `loss_fn`, the model or `forward` returns the loss itself."""

    model: nn.Module
    loss_fn: LossFn
    forward: Forward | None

    def predict(self, data: Any) -> tuple[Any, Any]:
        """(output, target) of a batch."""
        try:
            if self.loss_fn is None:
                return _returned_loss((self.forward or _all_arguments)(self.model, data)), None
            result = (self.forward or _pair)(self.model, data)
        except RuntimeError as error:
            if "returns multiple views" not in str(error):
                raise
            raise ValueError(
                "The model's forward changes a trainable weight in place, so it has no fixed loss "
                "to measure. Move that constraint to after optimizer.step()."
            ) from error
        except TypeError as error:
            if self.forward is None:
                error.add_note(f"Does the model take other arguments? {USE_FORWARD}")
            raise
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(
                "forward(model, batch) must return a pair (output, target). "
                "If it returns the loss, pass None as loss_fn."
            )
        return result[0], result[1]

    def loss(self, output: Any, target: Any) -> Tensor:
        try:
            loss = output if self.loss_fn is None else self.loss_fn(output, target)
        except (TypeError, AttributeError) as error:
            if isinstance(output, Tensor) or self.forward is not None:
                raise
            raise ValueError(
                f"The model returns a {type(output).__name__}, which loss_fn does not take "
                f"({error}). {USE_FORWARD} If the model returns its loss, pass None as loss_fn."
            ) from error
        if not _is_number(loss):
            what = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(
                f"loss_fn must return one number as a tensor, but gave {what}. "
                'Use reduction="mean" or "sum", and add up a dict of losses.'
            )
        return loss.reshape(())


def _pair(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise ValueError(f"A batch is a {type(batch).__name__}, not a pair (x, y). {USE_FORWARD}")
    return model(batch[0]), batch[1]


def _all_arguments(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _returned_loss(output: Any) -> Tensor:
    """The number itself, the entry "loss", the sum of a dict, or the one number in a tuple."""
    if isinstance(output, Mapping):
        terms = [output["loss"]] if "loss" in output else list(output.values())
    elif isinstance(output, tuple | list):
        numbers = [item for item in output if _is_number(item)]
        terms = numbers if len(numbers) == 1 else []
    else:
        terms = [getattr(output, "loss", output)]
    if not terms or not all(map(_is_number, terms)):
        raise ValueError(
            f"With None as loss_fn, the model must return its loss, but which part of this "
            f"{type(output).__name__} is the loss is not clear. Pass forward=, a function "
            "(model, batch) -> loss, or a loss_fn(output, target)."
        )
    return sum((term.reshape(()) for term in terms[1:]), terms[0].reshape(()))


def _is_number(item: Any) -> bool:
    return isinstance(item, Tensor) and item.numel() == 1


def make_plain(module: nn.Module) -> None:
    """Strip a copied module of what belongs to training and not to the function."""
    state = vars(module)
    for name in state.keys() & {"_backward_hooks", "_backward_pre_hooks"}:
        state[name] = {}
    if "_original_forward" in state:  # Accelerate's mixed precision
        state["forward"] = state["_original_forward"]
    if (inner := wrapped_module(module)) is not None:
        state["forward"] = inner
    if isinstance(module, nn.SyncBatchNorm):  # the ranks work on different chunks
        state["forward"] = partial(nn.BatchNorm1d.forward, module)


_patching = threading.RLock()


@contextmanager
def eagerly(keep: Callable[[Tensor], Tensor] = Tensor.detach) -> Iterator[None]:
    """Run compiled code eagerly, and checkpointed code once: a rerun would miss our rewrites.

    What a checkpoint would drop is passed to `keep` instead. Other threads are left as they are.
    """
    ours, hooked, reentrant = (
        threading.get_ident(),
        saved_tensors_hooks.__init__,
        CheckpointFunction.apply,
    )

    def hooks(self: Any, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() == ours:
            args, kwargs = (lambda tensor: keep(tensor), lambda tensor: tensor), {}
        hooked(self, *args, **kwargs)

    def call(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if threading.get_ident() == ours:
            return function(*args)
        return reentrant(function, preserve_rng_state, *args)

    with _patching, ExitStack() as stack:
        for owner, name, new in (
            (saved_tensors_hooks, "__init__", hooks),
            (CheckpointFunction, "apply", call),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, new)
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
