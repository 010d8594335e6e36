"""A model's state at one moment, and the only code that calls the model."""

import copy
import fnmatch
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sgd_dynamics.objective.autograd import Gradients, or_zeros
from sgd_dynamics.objective.data.trees import map_leaves
from sgd_dynamics.objective.isolation import private_streams, restored
from sgd_dynamics.objective.layers.rewrites import Rewrites
from sgd_dynamics.objective.model.swap import bypass_wrappers, frozen_loss, install

Forward = Callable[[Any, Any], tuple[Any, Any]]
Selection = str | Tensor | Iterable[str | Tensor] | None


def plain_module(model: nn.Module) -> nn.Module:
    """The model without the wrappers of torch.compile and data parallelism."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif (
            inner := model._modules.get("_orig_mod") if _is_compiled(model) else None
        ) is not None:
            model = inner
        else:
            return model


def _is_compiled(model: nn.Module) -> bool:
    return type(model).__name__ == "OptimizedModule"


def module_modes(model: nn.Module) -> tuple[bool, ...]:
    """Whether each module is in training mode."""
    return tuple(module.training for module in plain_module(model).modules())


def select_parameters(model: nn.Module, selection: Selection) -> dict[str, nn.Parameter]:
    """The trainable parameters that match any of the tensors, names, prefixes or patterns."""
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not trainable:
        raise ValueError("The model has no trainable parameters. Set requires_grad on some.")
    if selection is None:
        return trainable
    every_name = list(model.named_parameters(remove_duplicate=False))
    chosen: set[int] = set()
    for item in [selection] if isinstance(selection, str | Tensor) else selection:
        matches = [p for name, p in every_name if p.requires_grad and _matches(item, name, p)]
        if not matches:
            what = repr(item) if isinstance(item, str) else "a tensor given"
            raise ValueError(
                f"parameters=: {what} matches no trainable parameter. "
                f"Choose from {', '.join(list(trainable)[:12])}{', …' * (len(trainable) > 12)}."
            )
        chosen.update(map(id, matches))
    if not chosen:
        raise ValueError("parameters= is empty. Name some parameters, or pass None for all.")
    return {name: p for name, p in trainable.items() if id(p) in chosen}


def _matches(item: str | Tensor, name: str, parameter: Tensor) -> bool:
    if isinstance(item, str):
        return fnmatch.fnmatchcase(name, item) or fnmatch.fnmatchcase(name, f"{item}.*")
    return item is parameter


def _pair(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise ValueError(
            f"A batch is a {type(batch).__name__}, not a pair (x, y). "
            "Pass forward=, a function (model, batch) -> (output, target)."
        )
    return model(batch[0]), batch[1]


class Snapshot:
    """Copies of a model's weights, buffers and modes, which stand in for its own during a call."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Tensor],
        forward: Forward | None,
        selection: Selection,
        modes: tuple[bool, ...] | None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        self.model, self.forward = plain_module(model), forward or _pair
        self.loss_fn = frozen_loss(loss_fn, self.model)
        self.modules = list(self.model.modules())
        self.modes = module_modes(model) if modes is None else modes
        self.live = list(self.model.parameters())
        self.streams = private_streams(*self.modules, depth=2)
        refuse_sharded(self.model)
        _refuse_unmeasurable(self.live)
        self.parameters = select_parameters(self.model, selection)
        measured = list(self.parameters.values())
        dtypes = {p.dtype for p in self.live if p.is_floating_point()}
        self.dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        self.promote = self.dtype if dtypes != {self.dtype} else None
        self.device = measured[0].device
        self.theta = torch.cat([self.cast(p.detach()).reshape(-1) for p in measured])
        skipped = set(map(id, measured))
        self.fixed = {id(p): p.detach().clone() for p in self.live if id(p) not in skipped}
        self.updates_frozen = False
        # By place, not identity: training may assign a new tensor to a buffer.
        self.buffers = [
            {name: b.detach().clone() for name, b in module._buffers.items() if b is not None}
            for module in self.modules
        ]

    def replaced(self, **changes: Any) -> "Snapshot":
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def cast(self, item: Any) -> Any:
        """A leaf of a batch, on the model's device and at the precision of the measurement."""
        if isinstance(item, Tensor):
            return item.to(self.device, self.dtype if item.is_floating_point() else None)
        return copy.copy(item).to(self.device) if hasattr(item, "to") else item

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        """Views of a flat vector in the shapes of the measured parameters."""
        shapes = [p.shape for p in self.parameters.values()]
        parts = vector.split([shape.numel() for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def flatten(self, parts: Gradients) -> Tensor:
        filled = or_zeros(parts, self.unflatten(self.theta))
        return torch.cat([part.detach().reshape(-1) for part in filled])

    def double(self) -> "Snapshot":
        if self.dtype == torch.float64:
            return self
        return self.replaced(theta=self.theta.double(), dtype=torch.float64, promote=torch.float64)

    def weights(self) -> list[Tensor]:
        """The measured parameters' values, as tensors to differentiate by."""
        return self.unflatten(self.theta.detach().requires_grad_())

    def evaluating(self, chosen: set[nn.Module]) -> "Snapshot":
        """With these modules in evaluation mode."""
        pairs = zip(self.modules, self.modes, strict=True)
        return self.replaced(modes=tuple(mode and module not in chosen for module, mode in pairs))

    def guarding_frozen_weights(self) -> "Snapshot":
        """Call it after a first pass, which shows if the model updates them, as a teacher's."""
        live = {id(p): p for p in self.live if id(p) in self.fixed}
        if all(torch.equal(self.fixed[key], p) for key, p in live.items()):
            return self
        fixed = {key: p.detach().clone() for key, p in live.items()}
        return self.replaced(fixed=fixed, updates_frozen=True)

    def predict(self, data: Any) -> tuple[Any, Any]:
        """(output, target) of a batch. Call it under `installed`."""
        try:
            result = self.forward(self.model, data)
        except RuntimeError as error:
            if "returns multiple views" not in str(error):
                raise
            raise ValueError(
                "The model's forward changes a trainable weight in place, so it has no fixed loss "
                "to measure. Move that constraint to after optimizer.step()."
            ) from error
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError("forward(model, batch) must return a pair (output, target).")
        return result[0], result[1]

    def loss(self, output: Any, target: Any) -> Tensor:
        """The user's loss. Call it under `installed`."""
        loss = self.loss_fn(output, target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            what = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(
                f"loss_fn must return one number as a tensor, but gave {what}. "
                'Use reduction="mean" or "sum".'
            )
        return loss.reshape(())

    def place(self, data: Any) -> Any:
        return map_leaves(self.cast, data)

    @contextmanager
    def installed(self, weights: list[Tensor], rules: type[Rewrites] = Rewrites) -> Iterator[Any]:
        """Make the model compute with `weights` and this state, then put everything back."""
        stand_ins = {key: self.cast(tensor) for key, tensor in self.fixed.items()}
        if self.updates_frozen:
            stand_ins = {key: tensor.clone() for key, tensor in stand_ins.items()}
        stand_ins.update(zip(map(id, self.parameters.values()), weights, strict=True))
        with ExitStack() as stack:
            stack.enter_context(restored(self.streams))
            for module, buffers, mode in zip(self.modules, self.buffers, self.modes, strict=True):
                buffers = {name: self.cast(buffer).clone() for name, buffer in buffers.items()}
                stack.callback(install(module, stand_ins, buffers, mode))
            bypass_wrappers(stack)
            yield stack.enter_context(rules(stand_ins, self.promote))


def refuse_sharded(model: nn.Module) -> None:
    classes = set(map(type, (*model.modules(), *model.parameters())))
    kinds = {base.__name__ for kind in classes for base in kind.__mro__}
    if kinds & {"FullyShardedDataParallel", "FSDPModule", "DTensor"}:
        raise ValueError("FSDP and other sharded models are not supported. Use DDP to measure.")
    if "DeepSpeedEngine" in kinds:
        raise ValueError("DeepSpeed models are not supported. Use DDP to measure.")


def _refuse_unmeasurable(parameters: list[nn.Parameter]) -> None:
    if any(map(nn.parameter.is_lazy, parameters)):
        raise ValueError(
            "The model has lazy layers without weights. Run one batch through it first."
        )
    if any(p.is_complex() for p in parameters):
        raise ValueError("Complex parameters are not supported. Store them with view_as_real.")
    if len(devices := {str(p.device) for p in parameters}) > 1:
        raise ValueError(f"The model is spread over {sorted(devices)}. Move it to one device.")
