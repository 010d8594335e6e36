"""Users' hyperparameters, as values that JSON can hold."""

import math
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np


def plain_config(config: Any) -> dict[str, Any]:
    """A mapping, a dataclass or argparse's namespace. What JSON lacks, such as inf, is text."""
    plain = _plain({} if config is None else config, ())
    if not isinstance(plain, dict):
        raise TypeError(f"config must be a dict of hyperparameters, not {type(config).__name__}.")
    return plain


def _plain(value: Any, parents: tuple[int, ...]) -> Any:
    if id(value) in parents:
        return "..."
    parents = (*parents, id(value))
    if isinstance(value, Namespace):
        value = vars(value)
    elif is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        plain: dict[str, Any] = {}
        for key, item in value.items():
            name = str(_plain(key, parents))
            while name in plain:  # 1 and "1" are two keys.
                name += "'"
            plain[name] = _plain(item, parents)
        return plain
    if isinstance(value, list | tuple):
        return [_plain(item, parents) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    return value if type(value) in (str, int, bool, type(None)) else str(value)
