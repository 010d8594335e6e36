"""The tensors in what a model returns, which may be a distribution or an object of the user's."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution

from sgd_dynamics.objective.data.trees import leaves, map_leaves
from sgd_dynamics.objective.model.copying import is_library

DEEPEST = 4  # objects within objects, which may refer back to their owners


def map_outputs(function: Callable[[Tensor], Tensor], output: Any, depth: int = DEEPEST) -> Any:
    """A copy of `output` with `function` applied to each tensor that the call has computed.

    A weight that the model hands on is none, and a hook on it would outlive the step.
    """

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf if leaf.is_leaf else function(leaf)
        if not (depth and _holds_outputs(leaf)):
            return leaf
        other = copy.copy(leaf)
        vars(other).update(map_outputs(function, vars(leaf), depth - 1))
        return other

    return map_leaves(visit, output)


def outputs_in(output: Any) -> list[Tensor]:
    return leaves(output, map_outputs)


def _holds_outputs(item: Any) -> bool:
    if isinstance(item, Distribution | SimpleNamespace):
        return True
    # A copy's finalizer would close what the original still uses.
    plain = hasattr(item, "__dict__") and not hasattr(item, "__del__")
    return plain and not (isinstance(item, nn.Module | type) or is_library(type(item).__module__))
