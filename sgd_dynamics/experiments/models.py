"""Models and losses by name: our own, torchvision's, or a user's `module:function`."""

import inspect
import pkgutil
import runpy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sgd_dynamics.experiments import networks
from sgd_dynamics.experiments.config import check_choice
from sgd_dynamics.experiments.data.split import check_memory
from sgd_dynamics.objective.isolation import seed_streams, untouched

ACTIVATIONS: dict[str, networks.Activation] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "softplus": nn.Softplus,
    "sigmoid": nn.Sigmoid,
    "identity": nn.Identity,
}
_DENSE = {"shallow": partial(networks.dense, depth=1), "mlp": partial(networks.dense, depth=2)}
_CONVOLUTIONAL = {"cnn": networks.cnn, "resnet20": networks.resnet20}


def half_squared_error(output: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """The mean over examples of ½‖output − onehot(label)‖², for (n, classes) and (n,)."""
    # A comparison, since one_hot cannot run under vmap.
    onehot = labels[:, None] == torch.arange(output.shape[1], device=labels.device)
    target = onehot.to(output.dtype)
    if label_smoothing:
        target = (1 - label_smoothing) * target + label_smoothing / output.shape[1]
    return (output - target).square().sum(1).mean() / 2


LOSSES: dict[str, Callable[..., Tensor]] = {
    "ce": F.cross_entropy,
    "mse": half_squared_error,
}


def build_model(
    name: str,
    input_shape: tuple[int, ...],
    classes: int,
    activation: str | None = None,
    width: int | None = None,
    seed: int = 0,
) -> nn.Module:
    """A model on the CPU, initialized from `seed` without moving the global random stream."""
    shape = tuple(input_shape)
    with untouched():
        seed_streams(seed)
        if name in _DENSE:
            return _if_it_fits(_DENSE[name], shape, classes, activation or "tanh", width)
        if name in _CONVOLUTIONAL:
            _require_images(name, shape)
            return _if_it_fits(_CONVOLUTIONAL[name], shape, classes, activation or "relu", width)
        model = (_users_model if ":" in name else _torchvision_model)(name, shape, classes)
    if activation or width:
        raise ValueError(f"--activation and --width cannot change {name}. Leave them out.")
    return model


def _if_it_fits(
    network: Callable[..., nn.Module],
    shape: tuple[int, ...],
    classes: int,
    activation: str,
    width: int | None,
) -> nn.Module:
    """Count the weights before making them: the system grants memory that it does not have."""
    build = partial(network, shape, classes, ACTIVATIONS[activation], width)
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in build().parameters())
    what = f"{count:,} weights, with their gradients and a checkpoint,"
    check_memory(3 * 4 * count, what, "Lower --width or --image-size.")
    return build()


def _require_images(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 3:
        raise ValueError(f"{name} needs images, not inputs of shape {shape}. Use --model mlp.")


class _GreyToColour(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.expand(-1, 3, -1, -1)


def _torchvision_model(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    from torchvision import models

    names = [*_DENSE, *_CONVOLUTIONAL, "module:function", *models.list_models(models)]
    check_choice("--model", name, names)
    _require_images(name, shape)
    # Auxiliary heads would need a loss of their own.
    has_more_heads = name in ("googlenet", "inception_v3")
    options = {"aux_logits": False, "init_weights": True} if has_more_heads else {}
    model = models.get_model(name, weights=None, num_classes=classes, **options)
    return nn.Sequential(_GreyToColour(), model) if shape[0] == 1 else model


def _users_model(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    model = call_users_function("--model", name, input_shape=shape, num_classes=classes)
    if not isinstance(model, nn.Module):
        raise ValueError(f"--model {name} must return a torch.nn.Module, not {type(model)}.")
    return model


def call_users_function(flag: str, name: str, **offered: Any) -> Any:
    """Call `module:function` or `file.py:function` with those of our arguments that it names."""
    source, _, function_name = name.rpartition(":")
    # An installed command, unlike `python -m`, does not look in the working folder.
    if "" not in sys.path:
        sys.path.insert(0, "")
    try:
        if source.endswith(".py"):
            function = runpy.run_path(source)[function_name]
        else:
            function = pkgutil.resolve_name(name)
        wanted = inspect.signature(function).parameters
        return function(**{key: value for key, value in offered.items() if key in wanted})
    except Exception as error:
        but = f" but {' and '.join(offered)}" if offered else ""
        raise ValueError(
            f"{flag} {name} failed with {type(error).__name__}: {error}. It must name a function "
            f"that can be imported and needs no arguments{but}."
        ) from error
