"""How a model is sharded, and the kinds of sharding that cannot be measured."""

import sys
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from sgd_dynamics import torch_private
from sgd_dynamics.linalg.shards import Shards
from sgd_dynamics.objective.collectives import all_reduce
from sgd_dynamics.objective.model.parameters import Named, plain_module


def is_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to it. Importing FSDP only to ask would take seconds."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def is_fully_sharded(model: nn.Module) -> bool:
    return any(map(is_unit, model.modules()))


def outer_units(module: nn.Module) -> list[nn.Module]:
    return [module] if is_unit(module) else [u for m in module.children() for u in outer_units(m)]


def stored_weights(model: nn.Module) -> Named:
    """The weights that the optimizer holds, also while a forward pass has left others in place."""
    stored = torch_private.shards_behind(filter(is_unit, model.modules()))
    named = plain_module(model).named_parameters(remove_duplicate=False)
    return [(name, stored.get(weight, weight)) for name, weight in named]


def common_mesh(model: nn.Module) -> Any:
    """The device mesh of all the sharded weights, or an error that names one that does not fit."""
    inside = {name for name, module in plain_module(model).named_modules() if is_unit(module)}
    meshes = set()
    for name, weight in stored_weights(model):
        if not hasattr(weight, "placements"):
            if weight.requires_grad:
                raise ValueError(
                    f"{name} is trained but not sharded. Call fully_shard on the whole model too, "
                    "and leave no trained weight in ignored_params."
                )
            continue
        given: Any = weight
        mesh, (*outer, inner) = given.device_mesh, given.placements
        managed = any(not unit or name.startswith(f"{unit}.") for unit in inside)
        plain = type(inner).__name__ == "Shard" and all(each.is_replicate() for each in outer)
        meshes.add(mesh)
        if not (managed and plain and len(meshes) == 1 and mesh.size() == dist.get_world_size()):
            raise ValueError(
                f"{name} is not sharded by fully_shard alone, on one mesh of all the ranks. "
                "Tensor, expert and pipeline parallelism are not supported."
            )
        if weight.device.type != mesh.device_type:
            raise ValueError(
                f"{name} lies on {weight.device.type}, not on {mesh.device_type}. "
                "Load the weights before tracking, and leave CPU offloading off."
            )
    if not meshes:
        raise ValueError("fully_shard was applied to no module that has weights.")
    return meshes.pop()


def shards_on(mesh: Any, entries: int) -> Shards:
    """The last axis of the mesh shards, and any other holds copies."""
    count = mesh.size(mesh.ndim - 1)
    copies = mesh.size() // count

    def total(tensor: Tensor) -> Tensor:
        all_reduce(tensor := tensor.clone())
        return tensor / copies if tensor.is_floating_point() else tensor // copies

    return Shards(mesh.get_local_rank(mesh.ndim - 1), count, entries, total)
