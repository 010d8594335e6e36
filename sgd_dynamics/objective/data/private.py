"""Private copies of the user's data objects, which share the data itself.

Reading can change what is read: a counter moves, a random generator is made or advanced, a file is
opened. A copy takes those changes, and the user's object stays as it was.
"""

import contextlib
import copy
import ctypes
import enum
import io
import logging
import multiprocessing.connection
import multiprocessing.queues
import os
import queue
import random
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import (
    BuiltinMethodType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    new_class,
)
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from sgd_dynamics.objective.data.generators import call_behind
from sgd_dynamics.objective.data.read_only import ReadOnly
from sgd_dynamics.objective.model import copying

# Larger arrays hold the data, and are shared. A flat one is often an order that gets shuffled.
SMALL_BYTES, FLAT_BYTES = 2**20, 2**26
LONG = 64  # items in a container that holds data
_SHARED = type | ModuleType | enum.Enum | logging.Logger | random.SystemRandom
_C_VALUES: Any = ctypes.c_int.__base__, ctypes.Array
_RUNNERS = {"Trainer", "Accelerator", "Fabric"}  # They reach the whole of training.
_CONSUMED = (
    queue.Queue,
    queue.SimpleQueue,
    multiprocessing.queues.Queue,
    multiprocessing.connection.Connection,
    socket.socket,
    threading.Thread,
)


class Copier(copying.Copier):
    """Copies libraries' objects too, since their data sets and collators keep a state.

    `consumed` are what could not be copied and reading would use up, such as a queue.
    The objects in `keep` are shared. So are large arrays and tensors, or all if `arrays` is False,
    or none if it is True. `read_only` protects those.
    """

    def __init__(
        self,
        keep: Iterable[object] = (),
        arrays: bool | None = None,
        read_only: ReadOnly | None = None,
    ) -> None:
        self._arrays, self.read_only = arrays, read_only or ReadOnly()
        # A bound method would make a cycle, which keeps the user's loader and its workers alive.
        tensor = partial(_tensor, arrays, self.read_only)
        super().__init__(tensor, {id(item): item for item in keep})
        self.consumed: list[object] = []

    def _copy(self, item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return self._array(item)
        if isinstance(item, _SHARED) or (isinstance(item, tuple) and len(item) > LONG):
            return item
        if isinstance(item, _C_VALUES) and ctypes.sizeof(item) <= SMALL_BYTES:
            return type(item).from_buffer_copy(item)  # as in a counter that the workers share
        if isinstance(item, MethodType):
            return MethodType(self(item.__func__), self(item.__self__))
        if isinstance(item, BuiltinMethodType) and not isinstance(item.__self__, _SHARED | None):
            return getattr(self(item.__self__), item.__name__)
        if isinstance(item, GeneratorType) and (call := call_behind(item)):
            return self(call)()
        if isinstance(item, io.IOBase):
            return self._file(item)
        # An iterator written in Python has its place in attributes, but a loader's has workers.
        from_torch = type(item).__module__.startswith(("torch.", "torchdata."))
        if isinstance(item, _CONSUMED) or (isinstance(item, Iterator) and from_torch):
            self.consumed.append(item)
            return item
        if isinstance(item, Iterator) and not hasattr(item, "__dict__"):
            return self._iterator(item)
        return super()._copy(item)

    def _is_users(self, kind: type) -> bool:
        runs = (base for base in kind.__mro__ if copying.is_library(base.__module__))
        return kind.__dictoffset__ != 0 and not any(base.__name__ in _RUNNERS for base in runs)

    def _array(self, array: np.ndarray) -> np.ndarray:
        if isinstance(array, np.memmap):  # It may not fit in memory.
            return array
        copies = _copies(self._arrays, array.nbytes, array.ndim)
        return array.copy() if copies else self.read_only.array(array)

    def _container(self, item: Any) -> Any:
        if len(item) <= LONG:
            return super()._container(item)
        self._alive.append(item)
        if type(item) in (list, _CopiedWhenRead):
            twin = _CopiedWhenRead(list.copy(item))
            twin.copier = partial(Copier, (), bool(self._arrays), self.read_only)
        else:
            twin = copy.copy(item)
        self.memo[id(item)] = twin
        return twin

    def _object(self, item: Any, state: dict[str, Any]) -> Any:
        if isinstance(item, DataLoader):
            state = {**state, "_iterator": None}  # Its workers are not ours to use.
        twin = super()._object(item, state)
        if twin is not item and hasattr(type(item), "__del__"):
            # The copy must not close what it shares.
            quiet: Any = new_class(type(item).__name__, (type(item),))
            quiet.__del__ = lambda _: None
            object.__setattr__(twin, "__class__", quiet)
        return twin

    def _function(self, function: FunctionType) -> FunctionType:
        """Also copies what it takes from your other modules, as in `data.get_batch()`."""
        twin, names = super()._function(function), function.__code__.co_names
        for name in names if twin.__globals__ is not function.__globals__ else ():
            module = function.__globals__.get(name)
            if isinstance(module, ModuleType) and not copying.is_library(module.__name__):
                used = {
                    member: self(vars(module)[member]) for member in vars(module).keys() & names
                }
                twin.__globals__[name] = ModuleType(module.__name__)
                vars(twin.__globals__[name]).update(vars(module) | used)
        return twin

    def _iterator(self, iterator: Any) -> Any:
        if type(iterator).__reduce__ is object.__reduce__:  # Such as a database's cursor.
            self.consumed.append(iterator)
            return iterator
        try:
            build, arguments, *state = iterator.__reduce__()
            # Only a plain list's iterator can be put back in its place.
            twin = build(*(a.copy() if type(a) is _CopiedWhenRead else a for a in self(arguments)))
        except TypeError:
            self.consumed.append(iterator)
            return iterator
        if state and state[0] is not None:
            twin.__setstate__(self(state[0]))
        return twin

    def _file(self, file: Any) -> Any:
        """A file that is being read is opened again, so that its position is the copy's own."""
        if isinstance(file, io.BytesIO | io.StringIO):
            return copy.copy(file)
        if file.closed or not file.readable():
            return file
        name = str(getattr(file, "name", ""))
        text = type(file) is io.TextIOWrapper and type(file.buffer) is io.BufferedReader
        if (text or type(file) is io.BufferedReader) and os.path.isfile(name):
            with contextlib.suppress(OSError):  # A text file that is being iterated cannot tell.
                position, encoding = file.tell(), file.encoding if text else None
                twin = open(name, "r" if text else "rb", encoding=encoding)  # noqa: SIM115
                twin.seek(position)
                return twin
        self.consumed.append(file)
        return file


def _tensor(arrays: bool | None, read_only: ReadOnly, tensor: Tensor) -> Tensor:
    copies = _copies(arrays, tensor.numel() * tensor.element_size(), tensor.dim())
    return copying.clone(tensor) if copies else read_only.tensor(tensor)


def _copies(arrays: bool | None, size: int, dimensions: int) -> bool:
    return size <= (FLAT_BYTES if dimensions == 1 else SMALL_BYTES) if arrays is None else arrays


class _CopiedWhenRead(list[Any]):
    """A long list, whose items are copied only when they are asked for."""

    copier: Callable[[], Copier]

    def __getitem__(self, index: Any) -> Any:
        item = self.copier()(super().__getitem__(index))
        self[index] = item
        return item

    def __iter__(self) -> Iterator[Any]:
        return (self.copier()(item) for item in super().__iter__())
