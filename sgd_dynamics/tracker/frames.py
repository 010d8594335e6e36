"""What the calls under way tell about a training loop that hands us nothing itself."""

import inspect
import random
import sys
import threading
from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

_BACKWARD = inspect.unwrap(torch.autograd.backward).__code__
_GRAD = inspect.unwrap(torch.autograd.grad).__code__
_SCALED_STEP = GradScaler.step.__code__
_CONTAINERS = (tuple, list, dict, UserDict)
_NOT_THE_LOOPS = ("torch.", "sgd_dynamics.tracker", "_pytest", "pluggy")
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# A longer container holds a data set, not a batch.
LONGEST = 32


def frames(thread: int | None = None) -> Iterator[FrameType]:
    """A thread's frames from the innermost. A GPU's backward pass runs in another than the loop."""
    own = thread is None or thread == threading.get_ident()
    frame = inspect.currentframe() if own else sys._current_frames().get(thread or 0)
    while frame is not None:
        yield frame
        frame = frame.f_back


def running_loss(thread: int) -> Tensor | None:
    """The tensor whose `backward()` is under way. Checkpointing starts others inside it."""
    calls = [frame for frame in frames() if frame.f_code is _BACKWARD or frame.f_code is _GRAD]
    if calls and calls[0].f_code is _GRAD:  # A custom backward may ask for gradients on the side.
        return None
    if thread != threading.get_ident():
        calls = [frame for frame in frames(thread) if frame.f_code is _BACKWARD] or calls
    calls = [frame for frame in calls if frame.f_code is _BACKWARD]
    roots = calls[-1].f_locals["tensors"] if calls else None
    root = roots[0] if isinstance(roots, tuple | list) else roots
    return root if isinstance(root, Tensor) else None


def stepping_scaler() -> GradScaler | None:
    """The gradient scaler that is taking this step, if any."""
    scalers = (frame.f_locals["self"] for frame in frames() if frame.f_code is _SCALED_STEP)
    return next((scaler for scaler in scalers if scaler.is_enabled()), None)


def loss_scale() -> float:
    """The factor that a gradient scaler has put on this step's loss."""
    scaler = stepping_scaler()
    return scaler.get_scale() if scaler else 1.0


def _loops_frames(thread: int | None) -> Iterator[FrameType]:
    for frame in frames(thread):
        if not frame.f_globals.get("__name__", "").startswith(_NOT_THE_LOOPS):
            yield frame


def site(thread: int | None = None) -> int:
    """A number for the place in the loop's code that has led here."""
    return hash(tuple((frame.f_code, frame.f_lasti) for frame in _loops_frames(thread)))


def variables(thread: int | None = None) -> list[Any]:
    """The tensors and short containers that the loop's functions hold, from the innermost."""
    found = {}
    for frame in _loops_frames(thread):
        names = frame.f_locals
        held = {name: value for name, value in names.items() if _may_be_data(value)}
        found.update({id(value): value for value in held.values()})
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(names, dict):
            # Before Python 3.13 this is a copy that lasts as long as the call, and would keep
            # the first step's activations alive.
            for name in [name for name, value in names.items() if isinstance(value, Tensor)]:
                del names[name]
    return list(found.values())


def holds_a_generator() -> bool:
    """Whether the loop may draw random numbers that the global streams do not show."""
    scopes = (one for frame in _loops_frames(None) for one in (frame.f_locals, frame.f_globals))
    found = any(issubclass(type(value), _GENERATORS) for one in scopes for value in [*one.values()])
    variables()  # This lets go of the tensors that asking for the locals has kept.
    return found


def tensors_in(held: Sequence[Any]) -> list[Tensor]:
    """The tensors among these variables, and directly inside them."""
    opened = (list(item.values()) if isinstance(item, Mapping) else item for item in held)
    parts = (
        part for item in opened for part in (item if isinstance(item, list | tuple) else [item])
    )
    return list({id(part): part for part in parts if issubclass(type(part), Tensor)}.values())


def _may_be_data(value: Any) -> bool:
    kind = type(value)  # isinstance would ask lazy proxies for their class
    if issubclass(kind, Tensor):
        return not value.requires_grad
    return issubclass(kind, _CONTAINERS) and 0 < len(value) <= LONGEST
