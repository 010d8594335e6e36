"""Finds the sampler inside a loader, its batch samplers and the frameworks' wrappers of either."""

from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from sgd_dynamics.samplers.base import EpochSampler


def nesting(source: Any) -> list[Any]:
    """`source` and all that it wraps, from the outside in. The last one decides the order."""
    layers = [source]
    while (inner := _inside(layers[-1])) is not None and not any(inner is x for x in layers):
        layers.append(inner)
    return layers


def _inside(layer: Any) -> Any:
    if isinstance(layer, DataLoader):
        return layer.sampler if layer.batch_sampler is None else layer.batch_sampler
    if isinstance(layer, EpochSampler):
        return None
    if isinstance(layer, DistributedSampler):  # Lightning shards a sampler as if it were data.
        return getattr(layer.dataset, "_sampler", None)
    held = getattr(layer, "__dict__", {})
    ours = (item for item in held.values() if isinstance(item, EpochSampler))
    return held.get("batch_sampler", held.get("sampler", next(ours, None)))
