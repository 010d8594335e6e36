"""What is taken down of one step: the model's calls, and each batch's backward passes."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.objective.data.trees import map_tensors, tensors
from sgd_dynamics.tracker.loop_check.arithmetic import Arithmetic
from sgd_dynamics.tracker.loop_check.outline import Outline

Rewind = Callable[[], None]


def stay() -> None:
    """Leaves the random streams where they are."""


@dataclass(eq=False)
class Call:
    """One call of the model. `cotangents` are the loss's gradients in `outputs`, by position.

    Calls with the same `batch` seem to work on the same examples. `digest` tells inputs apart.
    It is `probing` if an input asks for a gradient, and `carries` one if an input passes one on.
    `site` stands for the place in the loop's code, and for the model's mode. In a run's first step,
    `buffers` are the model's as it found them.
    """

    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    digest: int
    rows: int | None
    probing: bool = False
    carries: bool = False
    batch: int = 0
    number: int = 0
    site: int = 0
    reached: bool = False
    rewind: Rewind = stay
    autocast: torch.dtype | None = None
    variables: list[Any] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    cotangents: dict[int, Tensor] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        inputs = map_tensors(host_copy, (args, kwargs))
        given = [tensor for tensor in tensors(inputs) if tensor.dim()]
        digest = hash(tuple(zlib.crc32(as_bytes(tensor)) for tensor in given))
        carried = [t for t in tensors((args, kwargs)) if t.requires_grad]
        probing = any(t.is_leaf for t in carried)
        return cls(inputs, digest, len(given[0]) if given else None, probing, bool(carried))

    @property
    def options(self) -> str:
        """The arguments that are plain values."""
        named = [*(("", value) for value in self.inputs[0]), *self.inputs[1].items()]
        plain = ((name, value) for name, value in named if isinstance(value, int | float | str))
        return ", ".join(f"{name}={value!r}".removeprefix("=") for name, value in plain)

    def forget(self) -> None:
        self.inputs, self.variables, self.outputs, self.cotangents = ((), {}), [], [], {}
        self.buffers = {}


@dataclass
class Told:
    """A batch that the loop handed over, with the random streams then and at its backward pass."""

    batch: Any
    rewind: Rewind
    after: tuple[Any, ...] = ()


@dataclass(eq=False)
class Portion:
    """The backward passes of one batch: their summed loss and gradient, and the calls reached."""

    batch: int
    site: int
    variables: list[Any]
    told: Told | None = None
    loss: float = 0.0
    passes: int = 0
    calls: list[Call] = field(default_factory=list)
    gradient: dict[Tensor, Tensor] = field(default_factory=dict)
    by_hand: bool = False
    outline: Outline | None = None
    arithmetic: Arithmetic = field(default_factory=Arithmetic)


def host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def as_bytes(tensor: Tensor) -> bytes:
    if tensor.layout != torch.strided:
        entries = tensor.detach().to_sparse().coalesce()
        return as_bytes(entries.indices()) + as_bytes(entries.values())
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
