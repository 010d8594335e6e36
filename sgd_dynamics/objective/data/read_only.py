"""Stops a write to data that a private copy shares with the user, before it happens."""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sgd_dynamics.objective.data.trees import tensors

_IN_PLACE = {"__setitem__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"}


class SharedWrite(BaseException):
    """No `Exception`, which a data set that skips its broken examples would swallow."""


class ReadOnly(TorchFunctionMode):
    """While active, raises `SharedWrite` in place of a write to the memory that it protects.

    PyTorch has no read-only tensors, and ignores that flag in `from_numpy`, so addresses decide.
    """

    def __init__(self) -> None:
        super().__init__()
        self._starts: list[int] = []  # of ranges that do not overlap, in order
        self._ends: list[int] = []

    def tensor(self, tensor: Tensor) -> Tensor:
        """Protects a tensor, with all its views."""
        with suppress(RuntimeError):  # A sparse tensor has no one address.
            storage = tensor.untyped_storage()
            self._protect(storage.data_ptr(), storage.nbytes())
        return tensor

    def array(self, array: np.ndarray) -> np.ndarray:
        """A view, to which NumPy refuses to write with a `ValueError`."""
        reach = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
        start = array.ctypes.data + sum(min(part, 0) for part in reach)
        self._protect(start, sum(map(abs, reach)) + array.itemsize)
        view = array.view()
        view.flags.writeable = False
        return view

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        if writes or kwargs.get("inplace") or "out" in kwargs:
            target = kwargs["out"] if "out" in kwargs else [*args, *kwargs.values()][0]
            if any(map(self._holds, tensors(target))):
                raise SharedWrite
        result = func(*args, **kwargs)
        if name in ("numpy", "__array__") and self._covers(result.ctypes.data):
            result.flags.writeable = False
        return result

    def _holds(self, tensor: Tensor) -> bool:
        try:
            return self._covers(tensor.data_ptr())
        except RuntimeError:
            return False

    def _covers(self, address: int) -> bool:
        place = bisect_right(self._starts, address)
        return place > 0 and address < self._ends[place - 1]

    def _protect(self, start: int, size: int) -> None:
        met = slice(bisect_right(self._ends, start), bisect_right(self._starts, start + size))
        self._starts[met] = [min([start, *self._starts[met]])]
        self._ends[met] = [max([start + size, *self._ends[met]])]
