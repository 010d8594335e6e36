"""Keeps a measurement and the training around it from affecting each other."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from sgd_dynamics.linalg.precision import full_precision
from sgd_dynamics.objective.random_streams import borrowed_streams, seed_streams

__all__ = ["seed_streams", "untouched"]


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
