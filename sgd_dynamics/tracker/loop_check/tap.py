"""Hooks on the user's model that tell a listener of its calls, and change nothing."""

import weakref
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle


class Listener(Protocol):
    def before_call(self, args: Any, kwargs: Any) -> None: ...

    def after_call(self, output: Any) -> None: ...


# The hooks are plain functions, so that a copy or a pickle of the model holds no listener.
_OPEN: "weakref.WeakKeyDictionary[nn.Module, dict[Tap, Listener]]" = weakref.WeakKeyDictionary()


def _before_call(module: nn.Module, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        for tap, listener in _OPEN.get(module, {}).items():
            tap.heard = True
            listener.before_call(args, kwargs)


def _after_call(module: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        for listener in _OPEN.get(module, {}).values():
            listener.after_call(output)


class Tap:
    """A compiled or scripted model is not heard."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.heard = model, False
        self._handles: list[RemovableHandle] = []

    def open(self, listener: Listener) -> None:
        if isinstance(self.model, torch.jit.ScriptModule):
            return
        self.heard = False
        _OPEN.setdefault(self.model, {})[self] = listener
        if not any(tap._handles for tap in _OPEN[self.model]):
            self._handles = [
                self.model.register_forward_pre_hook(_before_call, prepend=True, with_kwargs=True),
                self.model.register_forward_hook(_after_call, always_call=True),
            ]

    def close(self, for_good: bool = False) -> None:
        _OPEN.get(self.model, {}).pop(self, None)
        # Hooks that never ran may have been compiled in, and removing them would compile again.
        while (self.heard or for_good) and self._handles:
            self._handles.pop().remove()
