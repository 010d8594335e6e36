"""Private copies of the user's data objects, which share the data itself.

Reading can change what is read: a counter moves, a random generator is made or advanced, a file is
opened. A copy takes those changes, and the user's object stays as it was.
"""

import contextlib
import copy
import dis
import enum
import functools
import io
import logging
import multiprocessing.connection
import multiprocessing.queues
import os
import queue
import random
import socket
import sysconfig
import threading
import types
from collections import deque
from collections.abc import Iterable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader

from sgd_dynamics.objective.data.generators import restarted
from sgd_dynamics.objective.isolation import Stream

# Larger arrays hold the data, and are shared. A flat one is often an order that gets shuffled.
SMALL_BYTES, FLAT_BYTES = 2**20, 2**26
LONG = 64  # items in a container that holds data
_SHARED = str | bytes | int | float | None | type | ModuleType | enum.Enum | logging.Logger
_CONSUMED = (
    queue.Queue,
    queue.SimpleQueue,
    multiprocessing.queues.Queue,
    multiprocessing.connection.Connection,
    socket.socket,
    threading.Thread,
)
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
    "<frozen",
)


class Copier:
    """Copies objects and functions with all that they reach, including your modules' variables.

    `streams` are the copies' random generators, and `originals` those that they were copied from.
    `consumed` are the objects that could not be copied and that reading would use up, such as a
    queue. The objects in `keep` are shared, and so are all arrays if `arrays` is False. If it is
    True, no NumPy array is.
    """

    def __init__(self, keep: Iterable[object] = (), arrays: bool | None = None) -> None:
        self.streams: list[Stream] = []
        self.originals: list[Stream] = []
        self.consumed: list[object] = []
        self.classes: set[type] = set()
        self._arrays = arrays
        self._copies: dict[int, tuple[Any, Any]] = {id(item): (item, item) for item in keep}

    def __call__(self, item: Any) -> Any:
        if isinstance(item, _SHARED):
            return item
        if id(item) not in self._copies:
            self._remember(item, self._copy(item))
        return self._copies[id(item)][1]

    def _remember(self, item: Any, twin: Any) -> Any:
        self._copies[id(item)] = item, twin  # The item is held so that its id stays its own.
        return twin

    def _copy(self, item: Any) -> Any:
        if isinstance(item, Tensor | np.ndarray):
            return self._array(item)
        if isinstance(item, Stream) and not isinstance(item, random.SystemRandom):
            self.originals.append(item)
            self.streams.append(copy.deepcopy(item))
            return self.streams[-1]
        if isinstance(item, dict | list | tuple | set | deque):
            return self._container(item)
        if isinstance(item, FunctionType):
            return self._function(item)
        if isinstance(item, MethodType):
            return MethodType(self(item.__func__), self(item.__self__))
        if isinstance(item, BuiltinMethodType) and not isinstance(item.__self__, _SHARED):
            return getattr(self(item.__self__), item.__name__)
        if type(item) is functools.partial:
            return functools.partial(self(item.func), *self(item.args), **self(item.keywords))
        if isinstance(item, GeneratorType) and item.gi_frame and (twin := self._generator(item)):
            return twin
        if isinstance(item, io.IOBase):
            return self._file(item)
        # An iterator written in Python has its place in attributes, but a loader's has workers.
        from_library = type(item).__module__.startswith(("torch.", "torchdata."))
        if isinstance(item, _CONSUMED) or (isinstance(item, Iterator) and from_library):
            self.consumed.append(item)
            return item
        return self._object(item)

    def _array(self, array: Any) -> Any:
        if self._arrays is False or isinstance(array, np.memmap):
            return array
        if isinstance(array, np.ndarray):
            if self._arrays or array.nbytes <= (FLAT_BYTES if array.ndim == 1 else SMALL_BYTES):
                return array.copy()
            view = array.view()
            view.flags.writeable = False
            return view
        size = array.numel() * array.element_size()
        if size > (FLAT_BYTES if array.dim() == 1 else SMALL_BYTES):
            return array
        twin = array.detach().clone()
        return nn.Parameter(twin, array.requires_grad) if type(array) is nn.Parameter else twin

    def _container(self, items: Any) -> Any:
        if isinstance(items, tuple):
            if len(items) > LONG or not (type(items) is tuple or hasattr(items, "_make")):
                return items
            return getattr(items, "_make", tuple)(map(self, items))
        if type(items) is list and len(items) > LONG:
            return _CopiedWhenRead(items)
        twin = self._remember(items, copy.copy(items))
        if len(items) <= LONG and isinstance(items, dict | list):
            for key in list(items) if isinstance(items, dict) else range(len(items)):
                if (value := self(items[key])) is not items[key]:
                    twin[key] = value
        return twin

    def _object(self, item: Any) -> Any:
        kind = type(item)
        try:
            if hasattr(kind, "__del__"):  # The copy must not close what it shares.
                kind = types.new_class(kind.__name__, (kind,))
                kind.__del__ = lambda _: None
            twin = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
            vars(twin)
        except TypeError:  # Its state is not in attributes.
            return self._iterator(item) if isinstance(item, Iterator) else item
        self._remember(item, twin)
        self.classes.add(type(item))
        state: Any = object.__getstate__(item)
        attributes, slots = state if isinstance(state, tuple) else (state or {}, {})
        if isinstance(item, DataLoader):
            attributes = {**attributes, "_iterator": None}  # Its workers are not ours to use.
        vars(twin).update({name: self(value) for name, value in (attributes or {}).items()})
        for name, value in slots.items():
            object.__setattr__(twin, name, self(value))
        return twin

    def _iterator(self, iterator: Any) -> Any:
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

    def _function(self, function: FunctionType) -> Any:
        code, cells = function.__code__, function.__closure__ or ()
        if not (cells or is_users(code.co_filename)):
            return function
        fresh = [cell for cell in cells if id(cell) not in self._copies]
        for cell in fresh:
            self._remember(cell, CellType())
        scope = self._scope(function.__globals__)
        twin = FunctionType(code, scope, function.__name__, None, tuple(map(self, cells)))
        self._remember(function, twin)
        for cell in fresh:
            if cell != CellType():  # One is empty until its variable is assigned.
                self(cell).cell_contents = self(cell.cell_contents)
        twin.__defaults__ = self(function.__defaults__)
        twin.__kwdefaults__ = self(function.__kwdefaults__)
        vars(twin).update(self(vars(function)))
        self._copy_variables(code, function.__globals__)
        return twin

    def _generator(self, generator: Any) -> Any:
        variables = generator.gi_frame.f_globals
        self._copy_variables(generator.gi_code, variables)
        return restarted(generator, self._scope(variables), self)

    def _scope(self, variables: dict[str, Any]) -> dict[str, Any]:
        return vars(self._module(variables))

    def _module(self, variables: dict[str, Any]) -> ModuleType:
        if id(variables) not in self._copies:
            vars(self._remember(variables, ModuleType("copy"))).update(variables)
        return self._copies[id(variables)][1]

    def _copy_variables(self, code: CodeType, variables: dict[str, Any]) -> None:
        """Give the module's copy its own copies of the variables that `code` names."""
        if not is_users(code.co_filename):
            return
        for name in _names(code, "GLOBAL") & variables.keys():
            value = variables[name]
            if isinstance(value, ModuleType) and is_users(getattr(value, "__file__", None)):
                for member in _names(code, "LOAD_") & vars(value).keys():
                    self._scope(vars(value))[member] = self(vars(value)[member])
                value = self._module(vars(value))
            self._scope(variables)[name] = self(value)


class _CopiedWhenRead(list[Any]):
    """A long list, whose items are copied only when they are asked for."""

    def __getitem__(self, index: Any) -> Any:
        item = Copier(arrays=False)(super().__getitem__(index))
        self[index] = item
        return item

    def __iter__(self) -> Iterator[Any]:
        return (Copier(arrays=False)(item) for item in super().__iter__())


def is_users(file: str | None) -> bool:
    return file is not None and not file.startswith(_LIBRARIES)


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType, kind: str) -> set[str]:
    """The names in the instructions of this kind, in `code` and in the functions inside it."""
    steps = (step for step in dis.get_instructions(code) if step.opcode in dis.hasname)
    inner = (_names(part, kind) for part in code.co_consts if isinstance(part, CodeType))
    return {step.argval for step in steps if kind in step.opname}.union(*inner)
