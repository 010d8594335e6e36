"""Keeps a pass from harming what it shares with training on a GPU.

A GPU checks an index or a probability only inside the kernel, and a failure there ends all use of
the device. But passes try guesses, cut batches and rows that the loop may skip. And cuDNN's
recurrent layers take their dropout masks from one stream, which cannot be put back.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sgd_dynamics import torch_private
from sgd_dynamics.objective.layers.rewrites import RECURRENT, recurrent_dropout, unfused
from sgd_dynamics.objective.model.bounds import CHANCES, BoundsChecked


def device_guard(device: torch.device) -> AbstractContextManager[Any]:
    """Enter it before the rules of a pass, so that it sees the calls that they make."""
    return nullcontext() if device.type == "cpu" else _Guard()


class _Guard(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").removesuffix("_")
        if name in RECURRENT and recurrent_dropout(args):
            return unfused(func, args)
        # Most calls take no index, and are spared the slower look at their operations.
        risky = name in CHANCES or _holds_an_index((*args, *kwargs.values()))
        with BoundsChecked() if risky and torch_private.has_dispatch_mode() else nullcontext():
            return func(*args, **kwargs)


def _holds_an_index(items: Any) -> bool:
    return any(
        _holds_an_index(item)
        if type(item) in (list, tuple)
        else isinstance(item, Tensor) and item.dtype in (torch.int64, torch.int32)
        for item in items
    )
