"""Turns off the shortcuts in arithmetic that training may have turned on."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

Switch = tuple[Any, str, Any]  # a backend, one of its options, and a value for that
_OFF = {"allow_tf32": False, "fp32_precision": "ieee"}


def shortcuts(device: torch.device) -> list[Switch]:
    """The options that now let float32 tensors be multiplied in TF32 or bfloat16."""
    found: list[Switch] = []
    backends: list[Any] = [torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv]  # type: ignore[attr-defined]
    if device.type != "cpu":
        backends += [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
        # This older switch first: were it left on, a model's own cudnn.flags() would raise.
        with suppress(RuntimeError):  # as reading it does if the user has set the newer ones
            found += [(torch.backends.cudnn, "allow_tf32", True)] * torch.backends.cudnn.allow_tf32
    newer = ((backend, "fp32_precision", backend.fp32_precision) for backend in backends)
    return found + [switch for switch in newer if switch[2] in ("tf32", "bf16")]


@contextmanager
def switched(switches: Iterable[Switch]) -> Iterator[None]:
    """One switch may set another too, which is then left to it."""
    with ExitStack() as stack:
        for backend, option, value in switches:
            before = not value if option == "allow_tf32" else getattr(backend, option)
            if before != value:
                stack.callback(setattr, backend, option, before)
                setattr(backend, option, value)
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Without TF32, bfloat16 kernels for float32 tensors, or autocast."""
    with ExitStack() as stack:
        off = ((backend, option, _OFF[option]) for backend, option, _ in shortcuts(device))
        stack.enter_context(switched(off))
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield
