"""Puts a checkpoint's weights into a model, whatever wrappers they were saved through."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

# What `torch.compile`, DDP and activation checkpointing add to names.
_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.")


def load_weights(model: nn.Module, saved: Mapping[str, Any], where: str) -> None:
    """Every weight must be there, or be tied to one that is, under one common prefix."""
    live = model.state_dict(keep_vars=True)
    names = {_bare(name): name for name in live}
    saved = {_bare(name): value for name, value in saved.items() if isinstance(name, str)}
    prefix = _prefix(names.keys(), saved.keys(), where)
    found = {name.removeprefix(prefix): v for name, v in saved.items() if name.startswith(prefix)}
    values = {names[name]: value for name, value in found.items() if name in names}
    covered = {id(live[name]) for name in values}
    problems = [f"it lacks {name}" for name, value in live.items() if id(value) not in covered]
    problems += [f"the model lacks {name}" for name in found if name not in names]
    problems += [
        f"{name} has shape {tuple(value.shape)}, not {tuple(live[name].shape)}"
        for name, value in values.items()
        if isinstance(value, Tensor) and value.shape != live[name].shape
    ]
    if problems:
        more = f", and {len(problems) - 1} more such" if len(problems) > 1 else ""
        raise ValueError(
            f"{where} does not fit the model: {problems[0]}{more}. Build the model as in training."
        )
    model.load_state_dict(values, strict=False)


def fingerprint(tensors: Iterable[Tensor]) -> int:
    """A checksum of their bytes, in this order."""
    checksum = 0
    for tensor in tensors:
        raw = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
        checksum = zlib.crc32(raw.numpy().data, checksum)
    return checksum


def _bare(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name.removeprefix("module.")


def _prefix(wanted: Any, saved: Any, where: str) -> str:
    """The start, such as Lightning's "model.", under which most of the wanted names are saved."""
    counts = {"": 0}
    for name in saved:
        for cut in (0, *(at + 1 for at, letter in enumerate(name) if letter == ".")):
            if name[cut:] in wanted:
                counts[name[:cut]] = counts.get(name[:cut], 0) + 1
    most = max(counts.values())
    best = [prefix for prefix, count in counts.items() if count == most]
    if len(best) > 1 and "" not in best:
        raise ValueError(
            f"{where} holds the model's weights twice, under {best[0]!r} and {best[1]!r}. Pass the "
            "module that was saved, with forward= to call the part that you mean."
        )
    return best[0]
