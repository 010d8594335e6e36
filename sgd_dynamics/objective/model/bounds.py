"""Raises on the host where a GPU's kernel would fail on an index or a probability."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics import torch_private

_MASKS = (torch.bool, torch.uint8)
# The operations that take an `index` along `dim`, and whether it may count from the end.
_ALONG = {
    "gather": False, "index_add": False, "index_copy": False, "index_fill": True,
    "index_reduce": False, "index_select": False, "scatter": False, "scatter_add": False,
    "scatter_reduce": False,
}  # fmt: skip
_BY_CLASS = {"multi_margin_loss", "nll_loss2d_forward", "nll_loss_forward"}
# The largest value of each argument that holds chances or rates.
CHANCES = {
    "bernoulli": {"p": 1.0},
    "binary_cross_entropy": {"self": 1.0, "target": 1.0},
    "multinomial": {"self": torch.finfo(torch.float64).max},
    "poisson": {"self": torch.inf},
}


class BoundsChecked(torch_private.DispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", None) == "aten":
            named = dict(zip(torch_private.argument_names(func), args, strict=False))
            with torch_private.unrecorded():
                _check(func.overloadpacket.__name__, named | (kwargs or {}))
        return func(*args, **(kwargs or {}))


def _check(operation: str, given: dict[str, Any]) -> None:
    """Raise if one of the arguments that are `given` holds a value that the operation refuses."""
    for values, low, high in _ranges(operation, given):
        if isinstance(values, Tensor) and values.numel() and not values.is_meta:
            least, most = torch.stack(values.aminmax()).tolist()
            if not low <= least <= most <= high:
                raise (RuntimeError if values.is_floating_point() else IndexError)(
                    f"{most if least >= low else least:g} is out of bounds for {operation}, which "
                    f"takes values from {low:g} to {high:g} here."
                )


def _ranges(operation: str, given: dict[str, Any]) -> Iterator[tuple[Any, float, float]]:
    name, source = operation.strip("_"), given.get("self", given.get("weight"))
    if not isinstance(source, Tensor) or source.is_nested:
        return
    if name in _ALONG:
        size = source.size(given["dim"]) if source.dim() else 1
        yield given["index"], -size * _ALONG[name], size - 1
    elif name in _BY_CLASS:
        target, ignored = given["target"], given.get("ignore_index", 0)
        yield target.masked_fill(target == ignored, 0), 0, source.size(int(source.dim() > 1)) - 1
    elif name in ("embedding", "embedding_bag", "embedding_bag_forward_only", "embedding_renorm"):
        yield given["indices"], 0, len(source) - 1
    elif name in ("take", "put"):
        yield given["index"], -source.numel(), source.numel() - 1
    elif name in ("index", "index_put", "index_put_impl"):
        axis = 0
        for index in given["indices"]:
            is_mask = index is not None and index.dtype in _MASKS
            if not is_mask and axis < source.dim():
                yield index, -source.shape[axis], source.shape[axis] - 1
            axis += index.dim() if is_mask else 1
    elif operation == "bernoulli" and "p" not in given:
        yield source, 0, 1
    elif name in CHANCES:
        yield from ((given.get(key), 0, most) for key, most in CHANCES[name].items())
