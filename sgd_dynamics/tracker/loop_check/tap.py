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
_HOOKS: "weakref.WeakKeyDictionary[nn.Module, list[RemovableHandle]]" = weakref.WeakKeyDictionary()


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
    """A compiled or scripted model is not heard. All taps on a model share one pair of hooks."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.heard = model, False

    def open(self, listener: Listener) -> None:
        if isinstance(self.model, torch.jit.ScriptModule):
            return
        self.heard = False
        _OPEN.setdefault(self.model, {})[self] = listener
        if self.model not in _HOOKS:
            _HOOKS[self.model] = [
                self.model.register_forward_pre_hook(_before_call, prepend=True, with_kwargs=True),
                self.model.register_forward_hook(_after_call, always_call=True),
            ]

    def close(self, for_good: bool = False) -> None:
        (taps := _OPEN.get(self.model, {})).pop(self, None)
        # Hooks that never ran may have been compiled in, and removing them would compile again.
        if (self.heard or for_good) and not taps:
            for handle in _HOOKS.pop(self.model, ()):
                handle.remove()
