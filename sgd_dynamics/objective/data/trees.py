"""Batches, outputs and targets are tensors nested in any containers."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Rebuild `tree` with `function` applied to each leaf and its peers in `others`.

    A list of strings is one leaf, since that is how a loader collates a column of text.
    """
    if isinstance(tree, Tensor) or is_text_column(tree):
        return function(tree, *others)
    if isinstance(tree, Mapping):
        result = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key in tree:
            result[key] = map_leaves(function, tree[key], *(other[key] for other in others))
        return result
    if isinstance(tree, list | tuple):
        items = [map_leaves(function, *peers) for peers in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            peers = [getattr(item, field.name) for item in (tree, *others)]
            object.__setattr__(record, field.name, map_leaves(function, *peers))
        return record
    return function(tree, *others)


def is_text_column(tree: Any) -> bool:
    return isinstance(tree, list | tuple) and len(tree) > 0 and isinstance(tree[0], str)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def cloned(tree: Any) -> Any:
    """With containers and arrays of its own."""

    def clone(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone()
        return copy.copy(leaf) if isinstance(leaf, np.ndarray | list) else leaf

    return map_leaves(clone, tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []

    def visit(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(visit, tree)
    return found


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def with_tensors(tree: Any, replacements: list[Tensor]) -> Any:
    """`tree` with its tensors replaced, in the order of `tensors(tree)`."""
    remaining = iter(replacements)
    return map_tensors(lambda _: next(remaining), tree)
