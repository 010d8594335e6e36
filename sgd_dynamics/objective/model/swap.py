"""Puts other state into a live module for the length of a call."""

import copy
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

_BOOKKEEPING = frozenset(vars(nn.Module()))


def install(
    module: nn.Module, stand_ins: dict[int, Tensor], buffers: dict[str, Tensor], training: bool
) -> Callable[[], None]:
    """Change one module, and return the function that undoes this and what its forward changes."""
    state = vars(module)
    saved = state.copy()
    tables: tuple[Any, Any] = module._parameters, module._buffers
    entries = [dict(table.items()) for table in tables]
    was_training = module.training

    def undo() -> None:
        state.clear()
        state.update(saved)
        for table, originals in zip(tables, entries, strict=True):
            for name, tensor in originals.items():
                table[name] = tensor
        if module.training != was_training:  # TorchScript keeps it outside of __dict__
            module.training = was_training

    for name in saved.keys() - _BOOKKEEPING:
        if type(saved[name]) in (list, dict, set):
            state[name] = copy.copy(saved[name])
        elif type(saved[name]) is Tensor and not saved[name].requires_grad:
            state[name] = saved[name].clone()
    for name, parameter in entries[0].items():
        tables[0][name] = stand_ins.get(id(parameter), parameter)
    for name, buffer in buffers.items():
        tables[1][name] = buffer
    if training != was_training:
        module.training = training
    state.update(_backward_hooks={}, _backward_pre_hooks={})
    if "_original_forward" in state:  # Accelerate's mixed precision
        state["forward"] = state["_original_forward"]
    if isinstance(module, nn.SyncBatchNorm):  # the ranks work on different chunks
        state["forward"] = partial(nn.modules.batchnorm._BatchNorm.forward, module)
    return undo


def bypass_wrappers(stack: ExitStack) -> None:
    """Run compiled code eagerly, and checkpointed code once: a rerun would see the live weights."""

    def call(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args)

    checkpoint = torch.utils.checkpoint
    stack.enter_context(mock.patch.object(checkpoint, "_checkpoint_hook", lambda *_: nullcontext()))
    stack.enter_context(mock.patch.object(checkpoint.CheckpointFunction, "apply", call))
    if "torch._dynamo" in sys.modules:
        stack.enter_context(torch.compiler.set_stance("force_eager"))


def frozen_loss(loss_fn: Callable[..., Tensor], model: nn.Module) -> Callable[..., Tensor]:
    """A loss that is a module computes with copies of its own parameters and buffers."""
    if not isinstance(loss_fn, nn.Module) or isinstance(loss_fn, torch.jit.ScriptModule):
        return loss_fn
    shared = set(map(id, (*model.parameters(), *model.buffers())))
    weights, buffers = (
        {name: tensor.detach().clone() for name, tensor in named if id(tensor) not in shared}
        for named in (loss_fn.named_parameters(), loss_fn.named_buffers())
    )
    if not weights and not buffers:
        return loss_fn

    def call(*args: Any) -> Tensor:
        state = {**weights, **{name: buffer.clone() for name, buffer in buffers.items()}}
        return torch.func.functional_call(loss_fn, state, args)

    return call
