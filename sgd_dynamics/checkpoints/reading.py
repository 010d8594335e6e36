"""The weights, step and optimizer states in a checkpoint of any known layout. No code is run."""

import json
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sgd_dynamics.checkpoints.finding import weight_file

_WEIGHTS = ("model", "state_dict", "model_state_dict", "model_state", "net", "module", "weights")
_STEPS = ("global_step", "iter_num", "step", "steps", "iteration", "iter")
_DAMAGE = (RuntimeError, EOFError, OSError, LookupError, ValueError, SafetensorError)


class Unreadable(ValueError):
    """The checkpoint is damaged, is still being written, or holds no weights."""


@dataclass(frozen=True)
class Checkpoint:
    """`optimizers` has each optimizer's `state_dict`. `step` is None where it is not stored."""

    weights: Mapping[str, Any]
    step: int | None
    optimizers: list[dict[str, Any]]


def read(path: Path, device: str = "cpu") -> Checkpoint:
    """The checkpoint in a file or folder. On the "meta" device its tensors have shapes only."""
    try:
        contents = _folder(path, device) if path.is_dir() else _file(path, device)
    except pickle.UnpicklingError as error:
        raise Unreadable(f"{path} is damaged, or cannot be loaded without running code.") from error
    except _DAMAGE as error:
        raise Unreadable(f"{path} is damaged, or is not a checkpoint.") from error
    if not isinstance(contents, Mapping):
        contents = {}
    steps = (contents[key] for key in _STEPS if type(contents.get(key)) is int)
    weights = next(filter(_holds_tensors, [*map(contents.get, _WEIGHTS), contents]), None)
    if weights is None:
        raise Unreadable(f'{path} holds no weights. Save {{"model": model.state_dict()}} in it.')
    optimizers = [
        state
        for value in contents.values()
        for state in (value if isinstance(value, list | tuple) else [value])
        if isinstance(state, dict) and {"state", "param_groups"} <= state.keys()
    ]
    return Checkpoint(weights, next(steps, None), optimizers)


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(one, Tensor) for one in value.values())


def _folder(folder: Path, device: str) -> dict[str, Any]:
    file = weight_file(folder)
    if file is None:
        return {}
    files = [file]
    if file.suffix == ".json":
        names = set(json.loads(file.read_bytes())["weight_map"].values())
        files = [folder / Path(name).name for name in sorted(names)]
    contents: dict[str, Any] = {"model": {}}
    for shard in files:
        loaded = _file(shard, device)
        contents["model"] |= loaded["model"] if shard.suffix == ".safetensors" else loaded
    if (state := folder / "trainer_state.json").is_file():
        contents["global_step"] = json.loads(state.read_bytes())["global_step"]
    for name in ("optimizer.pt", "optimizer.bin"):
        if (folder / name).is_file():
            contents[name] = _file(folder / name, device)
    return contents


def _file(file: Path, device: str) -> Any:
    if file.suffix == ".safetensors":
        return _safetensors(file, device)
    # Objects beside the weights, such as a script's arguments, become placeholders.
    names = []
    if zipfile.is_zipfile(file):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    with torch.serialization.safe_globals([(_Placeholder, name) for name in names]):
        return torch.load(file, map_location=device, weights_only=True)


def _safetensors(file: Path, device: str) -> dict[str, Any]:
    with safe_open(file, "pt") as opened:
        names, metadata = opened.keys(), opened.metadata() or {}
        if device == "meta":
            shapes = {name: opened.get_slice(name).get_shape() for name in names}
            weights = {name: torch.empty(shape, device=device) for name, shape in shapes.items()}
        else:
            weights = {name: opened.get_tensor(name) for name in names}
    steps = {key: int(metadata[key]) for key in _STEPS if metadata.get(key, "").isdecimal()}
    return {"model": weights, **steps}


class _Placeholder:
    """Stands for any class or function in a pickle, and does nothing."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass
