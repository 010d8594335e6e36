"""Private copies of users' models and functions, with all the state that they reach.

`copy.deepcopy` shares functions, so a copied model's hooks and its loss would still read and write
the user's objects. Here a function is copied too, with its closure and the globals that it names.
Libraries' own objects, such as files, loggers, trainers and data sets, are shared.
"""

import copy
import dataclasses
import dis
import io
import random
import sys
import sysconfig
import weakref
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from itertools import count
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from sgd_dynamics.objective.model.caches import CACHED, ReadOnlyCache
from sgd_dynamics.objective.own_streams import Stream

T = TypeVar("T")
# A longer container holds data, and its items are shared.
LONGEST = 10_000
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_TABLES, _CONTAINERS = frozenset({dict, OrderedDict, list, set}), (dict, list, set, deque)
_NEUTRAL = {"abc", "builtins", "collections", "typing"}
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OURS = __name__.partition(".")[0]


def private_copy(item: T) -> T:
    """A copy that can be used without any effect on `item` or on what it reaches."""
    return Copier(clone)(item)


def clone(tensor: Tensor) -> Tensor:
    values = tensor.detach().clone()
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(values, tensor.requires_grad)
    return values


class Copier:
    """Copies objects so that what they share among themselves stays shared.

    `tensor` makes the copy of each tensor. `memo` gives the copies of some objects, by their ids.
    """

    def __init__(
        self, tensor: Callable[[Tensor], Tensor], memo: dict[int, Any] | None = None
    ) -> None:
        self.tensor, self.memo = tensor, memo or {}
        self.packages: set[str] = set()  # that define a module seen so far, and count as the user's
        self.modules: list[nn.Module] = []  # the copies
        self.streams: list[Stream] = []  # the copies of random generators
        # The classes of the objects copied, and the classes and Python modules that code names.
        self.kinds: set[type | ModuleType] = set()
        self.attributes = {"forward"}  # that the functions copied may use
        self._globals: dict[int, dict[str, Any]] = {}
        self._originals: dict[int, Any] = {}  # of the objects, by their copies' ids
        self._alive: list[Any] = []  # so that no id is used twice

    def __call__(self, item: Any) -> Any:
        kind = type(item)
        if kind in _ATOMS:
            return item
        if id(item) in self.memo:
            return self.memo[id(item)]
        self._alive.append(item)
        if kind in _TABLES and not item:  # Most of a module's state is empty tables of hooks.
            return self.memo.setdefault(id(item), kind())
        if isinstance(item, _CONTAINERS):
            return self._container(item)
        self.memo[id(item)] = result = self._copy(item)
        return result

    def _copy(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return self.tensor(item)
        if isinstance(item, torch.jit.ScriptModule):
            return self._scripted(item)
        if isinstance(item, nn.Module):
            self.packages.add(_package(type(item)))
            self.modules.append(self._object(item, nn.Module.__getstate__(item)))
            return self.modules[-1]
        if isinstance(item, weakref.ref) and isinstance(item(), nn.Module):
            return weakref.ref(self(item()))
        if isinstance(item, tuple):
            items = item if len(item) > LONGEST else list(map(self, item))
            if all(a is b for a, b in zip(item, items, strict=True)):
                return item
            return type(item)(*items) if hasattr(item, "_fields") else type(item)(items)
        if isinstance(item, FunctionType):
            return self._function(item)
        if isinstance(item, MethodType):
            self.attributes.add(getattr(item, "__name__", ""))
            return MethodType(item.__func__, self(item.__self__))
        if isinstance(item, type | ModuleType):
            self.kinds.add(item)
            return item
        if isinstance(item, partial):
            return partial(self(item.func), *self(item.args), **self(item.keywords))
        if isinstance(item, CACHED) and not is_library(item.__module__ or ""):
            self.memo[id(item)] = item  # for a function that calls itself
            return ReadOnlyCache(item, self(item.__wrapped__), self._originals)
        if isinstance(item, staticmethod | classmethod):
            return type(item)(self(item.__func__))
        if isinstance(item, Stream) and not isinstance(item, random.SystemRandom):
            self.streams.append(copy.deepcopy(item))
            return self.streams[-1]
        if isinstance(item, count):
            return copy.deepcopy(item)
        if type(item) is np.ndarray:
            return item.copy()
        if isinstance(item, BuiltinMethodType) and isinstance(item.__self__, list | dict | Stream):
            return getattr(self(item.__self__), item.__name__)  # such as `losses.append`
        if self._is_users(type(item)):
            return self._object(item, _state(item))
        plain = _package(type(item)) in ("builtins", "itertools", "torch")
        return _Withheld() if plain and isinstance(item, Iterator) else item

    def _container(self, item: Any) -> Any:
        self.memo[id(item)] = result = item.copy() if type(item) in _TABLES else copy.copy(item)
        if len(item) > LONGEST:
            return result
        if isinstance(item, set):
            result.clear()
            result.update(map(self, item))
        elif isinstance(item, dict):
            pairs = [(self(key), self(value)) for key, value in item.items()]
            if any(key not in result for key, _ in pairs):  # modules or parameters as keys
                result.clear()
            for key, value in pairs:
                if key not in result or result[key] is not value:
                    result[key] = value
        else:
            for index, value in enumerate(item):
                result[index] = self(value)
        return result

    def _object(self, item: Any, state: dict[str, Any]) -> Any:
        self.kinds.add(type(item))
        base: Any = SimpleNamespace if isinstance(item, SimpleNamespace) else object
        try:
            self.memo[id(item)] = result = base.__new__(type(item))
        except TypeError:  # its state lies in compiled code
            return item
        self._originals[id(result)] = item
        if hasattr(result, "__dict__") and not hasattr(item, "__slots__"):
            vars(result).update({name: self(value) for name, value in state.items()})
        else:
            for name, value in state.items():
                object.__setattr__(result, name, self(value))
        return result

    def _scripted(self, module: nn.Module) -> nn.Module:
        result = copy.deepcopy(module)
        for original, part in zip(module.modules(), result.modules(), strict=True):
            self.memo[id(original)] = part
            own = (original.named_parameters(recurse=False), original.named_buffers(recurse=False))
            for name, tensor in (pair for pairs in own for pair in pairs):
                setattr(part, name, self(tensor))
        return result

    def _function(self, function: FunctionType) -> FunctionType:
        scope, names = function.__globals__, frozenset[str]()
        if not is_library(scope.get("__name__") or ""):
            used, named = code_names(function.__code__)
            self.attributes |= used
            names = named & scope.keys()
        elif not function.__closure__:
            return function
        if names:
            if id(scope) not in self._globals:
                self._globals[id(scope)] = dict(scope)
            scope = self._globals[id(scope)]
        originals = function.__closure__ or ()
        fresh = [cell for cell in originals if id(cell) not in self.memo]
        self.memo.update({id(cell): CellType() for cell in fresh})
        cells = tuple(self.memo[id(cell)] for cell in originals)
        result = FunctionType(function.__code__, scope, function.__name__, None, cells)
        self.memo[id(function)] = result
        for cell in fresh:
            with suppress(ValueError):  # the cell is empty
                self.memo[id(cell)].cell_contents = self(cell.cell_contents)
        scope.update({name: self(function.__globals__[name]) for name in names})
        result.__defaults__ = self(function.__defaults__)
        result.__kwdefaults__ = self(function.__kwdefaults__)
        vars(result).update(self(vars(function)))
        return result

    def _is_users(self, kind: type) -> bool:
        if kind in (SimpleNamespace, Namespace):
            return True
        # A copy's finalizer would close what the original still uses.
        if issubclass(kind, Enum) or hasattr(kind, "__del__"):
            return False
        if kind.__module__ == "builtins":
            return False
        ours = self.packages - {"torch", "lightning", "pytorch_lightning"}
        return dataclasses.is_dataclass(kind) or all(
            _package(base) in _NEUTRAL | ours or not is_library(base.__module__)
            for base in kind.__mro__
        )


class _Withheld:
    """Stands in for an iterator, which measuring would use up."""

    def __iter__(self) -> "_Withheld":
        return self

    def __next__(self) -> Any:
        raise ValueError(
            "The model, loss_fn or forward= takes items from an iterator, which measuring would "
            "take from training. Put those items into the batches."
        )


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """A script's class is stored by name: loading it by value would replace its methods."""
        by_name = isinstance(item, type) and item.__module__ == "__main__"
        found = by_name and getattr(sys.modules["__main__"], item.__qualname__, None) is item
        return NotImplemented if found else super().reducer_override(item)


def dumps(item: Any) -> bytes:
    """A pickle that holds copied functions, which have no names to be found by."""
    _Pickler(file := io.BytesIO()).dump(item)
    return file.getvalue()


def _state(item: Any) -> dict[str, Any]:
    if isinstance(item, SimpleNamespace):
        return vars(item)
    state: Any = object.__getstate__(item)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return {**(attributes or {}), **(slots or {})}


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


@cache
def is_library(module: str) -> bool:
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    installed = file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file
    return module != "__main__" and (installed or package in (_OURS, *sys.stdlib_module_names))


@cache
def code_names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """All the names that a function uses, and the global ones, in nested functions too."""
    nested = [code_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    named = (step.argval for step in dis.get_instructions(code) if "GLOBAL" in step.opname)
    return (
        frozenset(code.co_names).union(*(used for used, _ in nested)),
        frozenset(named).union(*(inner for _, inner in nested)),
    )
