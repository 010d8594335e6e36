"""Repeats a product on a GPU as one CUDA graph, since launching its kernels takes most of its time.

The graph is captured from a `Recording`, not from autograd. So the model never leaves the caller's
stream, and an operation that would break the capture is known before it starts.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from sgd_dynamics.linalg.operator import Operator
from sgd_dynamics.linalg.precision import full_precision
from sgd_dynamics.linalg.recording import Recording
from sgd_dynamics.torch_private import has_dispatch_mode

MIN_STEPS = 16  # fewer are launched as fast as a graph is


@contextmanager
def replayed(operator: Operator) -> Iterator[Operator]:
    """The same operator, for a solver that takes many products. It holds memory until the end."""
    if operator.device.type != "cuda" or torch.version.hip or not has_dispatch_mode():
        yield operator
        return
    replay = _Replay(operator)
    try:
        with torch.cuda.device(operator.device), full_precision(operator.device):
            yield replay
    finally:
        replay.close()


class _Replay:
    """The first product builds what the operator keeps, and the second is recorded."""

    argument: Tensor  # what the graph reads
    result: Tensor  # and what it writes

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self.dim, self.dtype, self.device = operator.dim, operator.dtype, operator.device
        self.products = 0
        self.graph: torch.cuda.CUDAGraph | None = None
        self.pool: torch.cuda.MemPool | None = None

    def __matmul__(self, block: Tensor) -> Tensor:
        if self.products >= 2 and self.graph is None:
            return self.operator @ block
        if block.shape[1] > 1:
            return torch.cat([self @ column for column in block.split(1, dim=1)], dim=1)
        self.products += 1
        if self.graph is not None:
            self.argument.copy_(block)
            self.graph.replay()
            return self.result.clone()
        if self.products == 1:
            return self.operator @ block
        self.argument = block.clone(memory_format=torch.contiguous_format)
        # It owns the constants that the graph reads.
        self.recording = recording = Recording(self.operator.__matmul__, self.argument)
        if recording.obstacle is None and len(recording.steps) >= MIN_STEPS:
            with suppress(torch.OutOfMemoryError):
                self._capture(recording)
            if self.graph is None or not self._agrees(block, recording.result):
                self.close()
        return recording.result

    def _capture(self, recording: Recording) -> None:
        self.result, self.pool = torch.empty_like(recording.result), torch.cuda.MemPool()
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would empty the cache that training uses, and takes longer than a solve.
        with torch.cuda.stream(_stream(self.device)), _without_collection():
            graph.capture_begin(cast(Any, self.pool.id), capture_error_mode="thread_local")
            try:
                self.result.copy_(recording.run(self.argument))
            finally:
                graph.capture_end()
        self.graph = graph

    def _agrees(self, block: Tensor, product: Tensor) -> bool:
        """On a multiple of the vector, which shows any work that the recording did not see."""
        error = (self @ (-2 * block)).add_(product, alpha=2).norm()
        return bool(error <= torch.finfo(self.dtype).eps ** 0.6 * product.norm())

    def close(self) -> None:
        if self.graph is not None:
            self.graph.reset()
        self.graph = self.pool = None  # a pool that no graph uses returns its memory


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing somebody else's graph would break the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
