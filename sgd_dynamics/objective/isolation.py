"""Keeps a measurement and the training around it from affecting each other."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

import numpy as np
import torch

from sgd_dynamics.linalg.precision import full_precision
from sgd_dynamics.objective.random_streams import borrowed_streams, seed_streams

__all__ = ["private_streams", "restored", "seed_streams", "untouched"]


@contextmanager
def untouched(device: torch.device | None = None) -> Iterator[None]:
    """Run with gradients and at full precision, and leave no trace on the random streams."""
    device = torch.device("cpu") if device is None else device
    with ExitStack() as stack:
        stack.enter_context(borrowed_streams(device))
        if device.type != "cpu":
            # cuDNN keeps its plans by thread, and a replay must find them on this one.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(full_precision(device))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        yield


Stream = torch.Generator | np.random.RandomState | np.random.Generator | random.Random


def private_streams(*owners: object, depth: int = 8) -> list[Stream]:
    """The random generators that data sets, transforms or modules hold for themselves."""
    level, seen, found = list(owners), set(), []
    for _ in range(depth):
        below: list[object] = []
        for item in level:
            if id(item) not in seen:
                seen.add(id(item))
                if isinstance(item, Stream):
                    found.append(item)
                elif isinstance(item, list | tuple | dict):
                    if len(item) <= 64:  # a longer one holds data
                        below += item.values() if isinstance(item, dict) else item
                elif not isinstance(item, torch.Tensor | type | ModuleType):
                    below += getattr(item, "__dict__", {}).values()
        level = below
    return found


@contextmanager
def restored(streams: list[Stream]) -> Iterator[None]:
    with ExitStack() as stack:
        for stream in streams:
            if isinstance(stream, np.random.Generator):
                stack.callback(setattr, stream.bit_generator, "state", stream.bit_generator.state)
            elif isinstance(stream, torch.Generator | np.random.RandomState):
                stack.callback(stream.set_state, stream.get_state())  # type: ignore[arg-type]
            elif not isinstance(stream, random.SystemRandom):
                stack.callback(stream.setstate, stream.getstate())
        yield
