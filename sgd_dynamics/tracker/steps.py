"""Follows optimizers' steps through their hooks, at almost no cost."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from sgd_dynamics.objective import plain_module
from sgd_dynamics.tracker.frames import frames

_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__
_training = attrgetter("training")


def plain_optimizers(given: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    """The optimizers, inside the wrappers of Accelerate and Lightning."""
    found = []
    for optimizer in given if isinstance(given, list | tuple) else filter(None, [given]):
        if not isinstance(optimizer, Optimizer):
            kind = type(optimizer).__name__
            raise TypeError(f"Expected a torch.optim.Optimizer or a list of them, not {kind}.")
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner
        try:
            optimizer.register_step_pre_hook(lambda *_: None).remove()
        except AttributeError as error:
            raise TypeError(
                f"{type(optimizer).__name__} takes no step hooks, so its steps cannot be followed. "
                "Save checkpoints of the plain model, and pass them to measure_checkpoints."
            ) from error
        found.append(optimizer)
    return list(dict.fromkeys(found))


class StepHooks:
    """Follows the steps that are really taken. One has ended when every optimizer has stepped.

    It calls `before(has_closure)` as a step begins, `ready(optimizer, first)` when each optimizer
    has its gradient, and `after()` at the end. `groups` and `modes` are all the optimizers' options
    and the modules' modes at the latest step, or None before the first: by the time of a
    measurement a scheduler or an evaluation may have changed the live ones. `uneven` counts the
    steps in a row that some optimizer missed.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        before: Callable[[bool], None],
        ready: Callable[[Optimizer, bool], None],
        after: Callable[[], None],
    ) -> None:
        self.groups: list[dict[str, Any]] | None = None
        self.modes: tuple[bool, ...] | None = None
        self.uneven = 0
        self._model, self._before, self._ready, self._after = (
            plain_module(model),
            before,
            ready,
            after,
        )
        self._modules = list(self._model.modules())
        self._optimizers, self._depths = optimizers, dict.fromkeys(optimizers, 0)
        self._stepped: dict[Optimizer, list[dict[str, Any]]] = {}
        self._skipping = False
        # A compiled optimizer step must not trace the measurement.
        enter, leave = torch.compiler.disable(self._enter), torch.compiler.disable(self._leave)
        self._handles = [optimizer.register_step_pre_hook(enter) for optimizer in optimizers]
        self._handles.append(_keep_last(self._handles[:]))
        weakref.finalize(self, self._handles[-1].remove)
        for optimizer in optimizers:
            self._handles.append(handle := optimizer.register_step_post_hook(leave))
            _move(handle, last=False)  # Another may step a scheduler, or change the weights.

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def present_modes(self) -> tuple[bool, ...] | None:
        """`modes`, or None if the model has gained or lost modules since."""
        modules = list(self._model.modules())
        if modules != self._modules:
            self._modules, self.modes = modules, None
        return self.modes

    def state_dict(self) -> dict[str, Any]:
        numbers = self.groups and [_numbers(group) for group in self.groups]
        return {"groups": numbers, "modes": self.modes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.modes = state["modes"]
        if state["groups"]:
            live = (group for optimizer in self._optimizers for group in optimizer.param_groups)
            self.groups = [{**a, **b} for a, b in zip(live, state["groups"], strict=False)]

    def _enter(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        # A subclass that calls super().step() enters twice. So does the step after one that
        # raised, and only the stack tells them apart.
        depth = max(1, _steps_under_way(optimizer)) if self._depths[optimizer] else 1
        self._depths[optimizer] = depth
        if depth > 1:
            return None
        # The gradient scaler calls a fused optimizer even for a step that it is to skip.
        self._skipping = bool(getattr(optimizer, "found_inf", None))
        if self._skipping:
            return None
        if optimizer in self._stepped:  # The others have sat that step out.
            self._end()
        closure, first = (
            kwargs.get("closure", args[1] if len(args) > 1 else None),
            not self._stepped,
        )
        if first:
            self._before(callable(closure))
        if not callable(closure):
            self._ready(optimizer, first)
            return None
        closure = _followed_once(closure, partial(self._ready, optimizer, first))
        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure}
        return (args[0], closure, *args[2:]), kwargs

    def _leave(self, optimizer: Optimizer, *_: Any) -> None:
        self._depths[optimizer] -= 1
        if self._depths[optimizer] or self._skipping:
            return
        self._stepped[optimizer] = [_options(group) for group in optimizer.param_groups]
        if len(self._stepped) == len(self._optimizers):
            self._end()

    def _end(self) -> None:
        stepped, self._stepped = self._stepped, {}
        self.uneven = self.uneven + 1 if len(stepped) < len(self._optimizers) else 0
        self.groups = [
            group
            for optimizer in self._optimizers
            for group in stepped.get(optimizer) or map(_options, optimizer.param_groups)
        ]
        self.modes = tuple(map(_training, self._modules))
        self._after()


def _keep_last(handles: list[RemovableHandle]) -> RemovableHandle:
    """Later hooks may change the gradient or the rate, so these move behind them before a step."""

    def move(*_: Any) -> None:
        for handle in handles:
            _move(handle, last=True)

    return register_optimizer_step_pre_hook(torch.compiler.disable(move))


def _move(handle: RemovableHandle, last: bool) -> None:
    if (hooks := handle.hooks_dict_ref()) and handle.id in hooks:
        hooks.move_to_end(handle.id, last)


def _followed_once(closure: Callable[..., Any], then: Callable[[], None]) -> Callable[..., Any]:
    """A step with a closure has its gradient only after the first call of that."""
    waiting = [torch.compiler.disable(then)]

    def followed(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        if waiting:
            waiting.pop()()
        return loss

    return followed


def _options(group: dict[str, Any]) -> dict[str, Any]:
    options = group.copy()
    if isinstance(rate := options.get("lr"), Tensor):  # Schedulers change it in place.
        options["lr"] = rate.clone()
    return options


def _numbers(group: dict[str, Any]) -> dict[str, Any]:
    """The options that a scheduler may change, as plain floats."""
    numbers: dict[str, Any] = {
        key: float(value)
        for key, value in group.items()
        if isinstance(value, float) or (key == "lr" and value is not None)
    }
    if "betas" in group:
        numbers["betas"] = tuple(map(float, group["betas"]))
    return numbers


def _steps_under_way(optimizer: Optimizer) -> int:
    return sum(f.f_code is _STEP_WRAPPER and f.f_locals["self"] is optimizer for f in frames())
