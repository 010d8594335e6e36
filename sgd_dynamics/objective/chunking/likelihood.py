"""Recognizes outputs that are probabilities, since the Fisher matrix is taken in their logits."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics import torch_private
from sgd_dynamics.torch_private import node_name

_REARRANGEMENTS = (
    "Alias", "Clone", "Permute", "Reshape", "Squeeze", "ToCopy", "Transpose", "Unsqueeze",
    "UnsafeView", "View",
)  # fmt: skip
# What may lie between a probability and its logarithm: 1 − p, p + ε, a clamp, a choice of class.
_GUARDS = (*_REARRANGEMENTS, "AddBackward", "Clamp", "Gather", "Index", "Neg", "Rsub", "Select")
_LOGARITHMS = ("LogBackward", "Log1P", "BinaryCrossEntropyBackward")


def logits_behind(
    output: Tensor, links: Mapping[Any, Tensor], loss_nodes: Iterable[Any]
) -> Tensor | None:
    """The input of a final softmax or sigmoid, if the model or the loss takes its logarithm.

    `links` holds such inputs by the graph node of the function. Under a squared error, a sigmoid is
    part of the model and not of the likelihood.
    """
    if links and not torch_private.node_names_hold():
        raise RuntimeError(
            f"PyTorch {torch.__version__} has renamed the nodes of its graphs, so it cannot be "
            "told whether the model's outputs are probabilities. Update sgd_dynamics."
        )
    last = _skip(output.grad_fn, _REARRANGEMENTS, links)
    if last in links and node_name(last).startswith("Log"):
        return links[last]
    if last is not None and node_name(last).startswith("LogBackward"):
        return links.get(_skip(last.next_functions[0][0], _GUARDS, links))
    logarithms = (node for node in loss_nodes if node_name(node).startswith(_LOGARITHMS))
    sources = (_skip(node.next_functions[0][0], _GUARDS, links) for node in logarithms)
    return links.get(last) if any(source is last for source in sources) else None


def _skip(node: Any, kinds: tuple[str, ...], links: Mapping[Any, Tensor]) -> Any:
    """The first node at or below this one that is of none of the kinds, or joins two branches."""
    while node is not None and node not in links and node_name(node).startswith(kinds):
        children = [child for child, _ in node.next_functions if child is not None]
        if len(children) != 1:
            break
        node = children[0]
    return node


def class_axis(output: Tensor) -> int | None:
    """The axis along which the output holds log-probabilities, if it does."""
    if output.dim() < 2 or not output.numel() or output.max() > 1e-3:
        return None
    for axis in (output.dim() - 1, 1):
        if output.shape[axis] > 1 and output.detach().logsumexp(axis).abs().max() < 1e-3:
            return axis
    return None


def normalization_curvature(output: Tensor, axis: int, residual: Tensor, v: Tensor) -> Tensor:
    """What a log-softmax in front of the loss adds to its curvature, times v.

    Log-probabilities are their own logits, so with this term the Fisher matrix is the same as if
    the model had stopped at the logits.
    """
    p, weight = output.detach().exp(), -residual.detach().sum(axis, keepdim=True)
    return weight * p * (v - (p * v).sum(axis, keepdim=True))
