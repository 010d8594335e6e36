"""Finds the modules that draw random numbers, such as stochastic depth or a model's own dropout."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as hooks


def stream_states(device: torch.device) -> tuple[Any, ...]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return random.getstate(), *(state.numpy().tobytes() for state in states)


def noisy_modules(run: Callable[[], object], device: torch.device) -> set[nn.Module]:
    """Those whose own code, and not only a submodule's, moves a random stream during `run`."""
    running: list[nn.Module] = []
    found: set[nn.Module] = set()
    latest = None

    def blame() -> None:
        nonlocal latest
        before, latest = latest, stream_states(device)
        if running and before != latest:
            # TorchScript calls no hooks inside.
            scripted = isinstance(running[-1], torch.jit.ScriptModule)
            inside = running[-1].modules() if scripted else running[-1:]
            found.update(module for module in inside if not hasattr(module, "running_mean"))

    def enter(module: nn.Module, *_: Any) -> None:
        blame()
        running.append(module)

    def leave(*_: Any) -> None:
        blame()
        running.pop()

    with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave):
        run()
    return found
