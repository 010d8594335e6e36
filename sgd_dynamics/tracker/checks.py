"""Mistakes in setting up a tracker, named before training starts."""

import inspect
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from torch import nn

from sgd_dynamics.callbacks import Callback
from sgd_dynamics.objective import refuse_sharded
from sgd_dynamics.objective.model.parameters import select_parameters
from sgd_dynamics.stability import Setting

_ORDER = "The order is track(model, optimizer, loss_fn, loader)."


def check_model_and_loss(model: nn.Module, loss_fn: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}. {_ORDER}")
    if isinstance(loss_fn, type):
        raise TypeError(f"loss_fn is a class. Pass an instance: {loss_fn.__name__}().")
    if not (loss_fn is None or callable(loss_fn)):
        raise TypeError(f"loss_fn must be a function, not {type(loss_fn).__name__}. {_ORDER}")
    refuse_sharded(model, but_fully_shard=True)
    owners: dict[int, str] = {}
    for name, weight in select_parameters(model, None).items():
        address = weight.data_ptr() if type(weight) is nn.Parameter and weight.numel() else 0
        if address and owners.setdefault(address, name) != name:
            raise ValueError(
                f"{owners[address]} and {name} are two parameters in the same memory, which a copy "
                "of the model would part. Keep one, and use it in both places in forward."
            )


def check_options(options: Mapping[str, Any], track: type) -> None:
    """Refuse a misspelt option of `track` now, rather than when training starts."""
    known = inspect.getfullargspec(track).kwonlyargs
    if unknown := options.keys() - set(known):
        raise TypeError(f"Unknown option {', '.join(unknown)}. Choose from {', '.join(known)}.")


def checked_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    if not isinstance(callbacks, Iterable):
        raise TypeError(f"callbacks must be a list, such as [{callbacks!r}].")
    checked = list(callbacks)
    for callback in checked:
        if isinstance(callback, type) or not callable(callback):
            raise TypeError(
                f"{callback!r} is not a callback. Pass a function of the context, "
                "or an instance such as HessianEigenvalues(k=5)."
            )
    return checked


def checked_accuracy(accuracy: Any) -> float:
    if not (isinstance(accuracy, Real) and 0 < float(accuracy) < 1):
        raise ValueError(f"accuracy is a relative error between 0 and 1, not {accuracy!r}.")
    return float(accuracy)


def checked_loggers(loggers: Any) -> list[Any]:
    checked = list(loggers) if isinstance(loggers, Iterable) else None
    if checked is None or not all(map(callable, checked)):
        raise TypeError(
            f"loggers must be a list of functions of a record, as in [wandb.log], not {loggers!r}."
        )
    return checked


def require_same_sizes(saved: Setting, present: Setting) -> None:
    """Release 0.1.0 did not count a stream, and cut n and its subsets to other whole numbers."""
    released = saved.edition == 1
    names = ["batch_size", "optimizer"]
    if not (released and saved.scheme.startswith("stream")):
        names += ["steps_per_epoch", "n"] if released else ["steps_per_epoch", "n", "examples"]
    for name in names:
        before, now = getattr(saved, name), getattr(present, name)
        if before != now and not (
            released and name == "n" and abs(before - now) < saved.batch_size
        ):
            raise ValueError(
                f"The state was saved with {name} = {before}, but this tracker has {now}. "
                "Build it as before, or start a new run."
            )
