"""Batches, outputs and targets are tensors nested in any containers."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Rebuild `tree` with `function` applied to each leaf and its peers in `others`.

    A list of strings is one leaf, since that is how a loader collates a column of text.
    A peer that is built otherwise raises `TypeError` unopened, as it may be a user's iterator.
    """
    if isinstance(tree, Tensor) or is_text_column(tree):
        return function(tree, *others)
    if others and not all(_opens_as(other, tree) for other in others):
        raise TypeError("The batches are not built alike.")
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


def _opens_as(other: Any, tree: Any) -> bool:
    if isinstance(tree, Mapping):
        return isinstance(other, Mapping) and tree.keys() <= other.keys()
    if isinstance(tree, list | tuple):
        return isinstance(other, list | tuple) and len(other) == len(tree)
    return type(other) is type(tree) or not dataclasses.is_dataclass(tree)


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


def leaves(tree: Any, walk: Callable[..., Any] = map_leaves) -> list[Any]:
    found: list[Any] = []

    def visit(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    walk(visit, tree)
    return found


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def equal(first: Any, second: Any) -> bool:
    """Whether two trees hold the same tensors, numbers and text. Other objects are not compared."""

    def same(a: Any, b: Any) -> bool:
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
            return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return a == b if isinstance(a, int | str) or is_text_column(a) else type(a) is type(b)
        if a.is_nested or b.is_nested:
            return equal(a.unbind(), b.unbind())
        if a.is_sparse and b.is_sparse:
            return equal(*((t.indices(), t.values()) for t in (a.coalesce(), b.coalesce())))
        a, b = a.to_dense(), b.to_dense().to(a.device)
        alike = (a.shape, a.dtype) == (b.shape, b.dtype)
        return alike and (a.equal(b) or torch.allclose(a, b, 0, 0, equal_nan=True))

    ours, theirs = leaves(first), leaves(second)
    return len(ours) == len(theirs) and all(map(same, ours, theirs))


def with_tensors(tree: Any, replacements: list[Tensor]) -> Any:
    """`tree` with its tensors replaced, in the order of `tensors(tree)`."""
    remaining = iter(replacements)
    return map_tensors(lambda _: next(remaining), tree)
