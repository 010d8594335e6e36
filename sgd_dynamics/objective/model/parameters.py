"""Which of a model's weights are measured, and the models that cannot be."""

import fnmatch
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

Selection = str | Tensor | Iterable[str | Tensor] | None
Named = Sequence[tuple[str, Tensor]]


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """What is inside a wrapper of torch.compile or of data parallelism."""
    parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    compiled = type(module).__name__ == "OptimizedModule"
    return next(module.children()) if parallel or compiled else None


def plain_module(model: nn.Module) -> nn.Module:
    """The model without those wrappers."""
    inner = wrapped_module(model)
    return model if inner is None else plain_module(inner)


def module_modes(model: nn.Module) -> tuple[bool, ...]:
    """Whether each module is in training mode."""
    return tuple(module.training for module in plain_module(model).modules())


def trainable_weights(
    model: nn.Module, loss_fn: object = None, outside: Iterable[Tensor] = ()
) -> Named:
    """Under each of their names: the model's, then those of `outside` that it lacks."""
    named: list[tuple[str, Tensor]] = list(model.named_parameters(remove_duplicate=False))
    known = {weight for _, weight in named}
    in_loss = loss_fn.named_parameters("loss_fn") if isinstance(loss_fn, nn.Module) else ()
    names: dict[Tensor, str] = {weight: name for name, weight in in_loss}
    others = dict.fromkeys(weight for weight in outside if weight not in known)
    named += [(names.get(weight, f"outside.{i}"), weight) for i, weight in enumerate(others)]
    return [(name, weight) for name, weight in named if weight.requires_grad]


def select_parameters(model: nn.Module | Named, selection: Selection) -> dict[str, Tensor]:
    """The trainable weights that match any of the tensors, names, prefixes or patterns."""
    named = trainable_weights(model) if isinstance(model, nn.Module) else model
    first_names: dict[Tensor, str] = {}
    for name, weight in named:
        first_names.setdefault(weight, name)
    trainable = {name: weight for weight, name in first_names.items()}
    if not trainable:
        raise ValueError(
            "The model has no trainable parameters. Set requires_grad on some. If what you train "
            "lies outside it, as a soft prompt does, put both into one module."
        )
    if selection is None:
        return trainable
    chosen: set[Tensor] = set()
    for item in [selection] if isinstance(selection, str | Tensor) else selection:
        matches = [weight for name, weight in named if _matches(item, name, weight)]
        if not matches:
            what = repr(item) if isinstance(item, str) else "a tensor given"
            raise ValueError(
                f"parameters=: {what} matches no trainable parameter. "
                f"Choose from {', '.join(list(trainable)[:12])}{', …' * (len(trainable) > 12)}."
            )
        chosen.update(matches)
    if not chosen:
        raise ValueError("parameters= is empty. Name some parameters, or pass None for all.")
    return {name: weight for name, weight in trainable.items() if weight in chosen}


def _matches(item: str | Tensor, name: str, parameter: Tensor) -> bool:
    if isinstance(item, str):
        return fnmatch.fnmatchcase(name, item) or fnmatch.fnmatchcase(name, f"{item}.*")
    return item is parameter


def refuse_sharded(model: nn.Module, but_fully_shard: bool = False) -> None:
    classes = set(map(type, (*model.modules(), *model.parameters())))
    kinds = {base.__name__ for kind in classes for base in kind.__mro__}
    if "FullyShardedDataParallel" in kinds:
        raise ValueError("FSDP1 is not supported. Shard the model with fully_shard, or use DDP.")
    if "FSDPModule" in kinds:
        if not but_fully_shard:
            raise ValueError("A model sharded with FSDP can be measured only by track.")
    elif "DTensor" in kinds:
        raise ValueError("Tensor parallelism is not supported. Use fully_shard or DDP to measure.")
    if "DeepSpeedEngine" in kinds:
        raise ValueError("DeepSpeed models are not supported. Use DDP to measure.")


def refuse_unmeasurable(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    refuse_sharded(model)
    parameters = list(model.parameters())
    if any(map(nn.parameter.is_lazy, parameters)):
        raise ValueError(
            "The model has lazy layers without weights. Run one batch through it first."
        )
    if any(p.is_complex() for p in parameters):
        raise ValueError("Complex parameters are not supported. Store them with view_as_real.")
    if len(devices := {str(p.device) for p in parameters}) > 1:
        raise ValueError(f"The model is spread over {sorted(devices)}. Move it to one device.")
