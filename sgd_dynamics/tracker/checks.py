"""Mistakes in setting up a tracker, named before training starts."""

import inspect
import json
from argparse import Namespace
from collections.abc import Iterable, Mapping
from dataclasses import asdict, is_dataclass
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
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function, not {type(loss_fn).__name__}. {_ORDER}")
    refuse_sharded(model)
    select_parameters(model, None)


def plain_config(config: Any) -> dict[str, Any]:
    """Hyperparameters in a mapping, a dataclass or argparse's namespace, as JSON values."""
    if isinstance(config, Namespace):
        config = vars(config)
    elif is_dataclass(config) and not isinstance(config, type):
        config = asdict(config)
    if not isinstance(config, Mapping | None):
        raise TypeError(f"config must be a dict of hyperparameters, not {type(config).__name__}.")
    return json.loads(json.dumps(dict(config or {}), default=str))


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


def checked_loggers(loggers: Any) -> list[Any]:
    checked = list(loggers) if isinstance(loggers, Iterable) else None
    if checked is None or not all(map(callable, checked)):
        raise TypeError(
            f"loggers must be a list of functions of a record, as in [wandb.log], not {loggers!r}."
        )
    return checked


def require_same_sizes(saved: Setting, present: Setting) -> None:
    for name in ("n", "batch_size", "steps_per_epoch", "examples", "optimizer"):
        if getattr(saved, name) != getattr(present, name):
            raise ValueError(
                f"The state was saved with {name} = {getattr(saved, name)}, but this tracker has "
                f"{getattr(present, name)}. Build it as before, or start a new run."
            )
