"""How the loop computed a loss, as far as the graph of that loss and PyTorch's options tell."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from sgd_dynamics import torch_private
from sgd_dynamics.linalg.precision import Switch, shortcuts
from sgd_dynamics.objective.autograd import node_uses

HALVES = {torch.float16, torch.bfloat16}
_COMPILED, _RECURRENT = ("CompiledFunction",), ("CudnnRnn", "MiopenRnn")


@dataclass(frozen=True)
class Arithmetic:
    """`half` is a precision under 32 bits that it used, and `rounding` its relative error.

    With `own_kernels` it ran some that round, and draw random numbers, otherwise than ours.
    """

    shortcuts: list[Switch] = field(default_factory=list)
    half: torch.dtype | None = None
    rounding: float = torch.finfo(torch.float32).eps
    own_kernels: bool = False

    @classmethod
    def of(cls, loss: Tensor) -> "Arithmetic":
        nodes, switches = node_uses([loss]), shortcuts(loss.device)
        names = set(map(torch_private.node_name, nodes))
        own = any(name.startswith(_COMPILED + _RECURRENT) for name in names)
        dtypes = HALVES & set(map(torch_private.output_dtype, nodes))
        half = next(iter(dtypes), None)
        # cuDNN's shortcut is on by default, and leaves other layers alone.
        idle = not (own or any(name.startswith("Convolution") for name in names))
        cudnn = torch.backends.cudnn, torch.backends.cudnn.conv  # type: ignore[attr-defined]
        used = {value for backend, _, value in switches if not (idle and backend in cudnn)}
        dtypes |= {torch.bfloat16 if value == "bf16" else torch.float16 for value in used}
        return cls(switches, half, max(torch.finfo(d).eps for d in (*dtypes, torch.float32)), own)

    @property
    def is_coarse(self) -> bool:
        return self.rounding > Arithmetic.rounding
