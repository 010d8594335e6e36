"""From lists of values, typed as flags or read from a TOML file, to the runs of a sweep."""

import difflib
import hashlib
import itertools
import json
import math
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_args, get_type_hints

from sgd_dynamics.experiments.config import (
    LARGEST_FACTOR,
    PLACES,
    PRESETS,
    TrainConfig,
    check_choice,
)

MOST_RUNS = 10_000
_MOST_FILE_BYTES = 2**20
_LONGEST_NAME = 120
# The options that a sweep can vary, with their types.
AXES = {
    name: kind
    for name, kind in get_type_hints(TrainConfig).items()
    if name not in ("out", "resume")
} | {"preset": str}

Grid = Mapping[str, Sequence[Any]]


def read_grid(path: Path) -> dict[str, list[Any]]:
    """Each key of a TOML file is an option of `train`, with one value or a list of them."""
    if path.stat().st_size > _MOST_FILE_BYTES:
        raise ValueError(f"{path} is over 1 MiB, so it is not a grid. Name a TOML file.")
    # JSON's rule for telling UTF-8, -16 and -32 apart holds for any text that starts in ASCII.
    text = path.read_text(json.detect_encoding(path.read_bytes()), errors="replace")
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"{path} is not valid TOML: {error}. Write lines such as "
            'lr = [0.1, 0.2] or loss = "mse".'
        ) from error
    if not table:
        raise ValueError(f"{path} has no keys. Write lines such as lr = [0.1, 0.2].")
    grid: dict[str, list[Any]] = {}
    for key, entry in table.items():
        name = _axis(key, entry, path)
        if name in grid:
            raise ValueError(f"{path} gives {name} twice, the second time as {key!r}. Remove one.")
        values = entry if isinstance(entry, list) else [entry]
        grid[name] = [_typed(name, value, path) for value in values]
    return grid


def expand(grid: Grid, out: Path) -> list[TrainConfig]:
    """A config for every combination of values, each with a folder of its own under `out`."""
    for name, values in grid.items():
        if not values:
            raise ValueError(f"{name} has no values. Give it at least one, or leave it out.")
        if name in (*PLACES, "keep_checkpoints") and len(values) > 1:
            raise ValueError(f"{name} does not change what a run computes. Give it one value.")
    if (count := math.prod(map(len, grid.values()))) > MOST_RUNS:
        raise ValueError(f"The grid has {count:,} runs, and the limit is {MOST_RUNS:,}. Split it.")
    combinations = itertools.product(*grid.values())
    configs = [_config(dict(zip(grid, values, strict=True))) for values in combinations]
    named = {_name(config): config for config in configs}
    return [replace(config, out=out / name, resume=True) for name, config in named.items()]


def _config(options: dict[str, Any]) -> TrainConfig:
    if (preset := options.pop("preset", None)) is not None:
        check_choice("preset", preset, PRESETS)
    return TrainConfig(**PRESETS.get(preset, {}) | options)


def _axis(key: str, entry: Any, path: Path) -> str:
    name = key.replace("-", "_")
    if isinstance(entry, dict):
        raise ValueError(f"{path} has a section [{key}]. Remove that line: a grid has none.")
    if name not in AXES:
        close = difflib.get_close_matches(name.lower(), [*AXES, "learning_rate"], n=1)
        hint = f"Did you mean {close[0].replace('learning_rate', 'lr')!r}? " if close else ""
        raise ValueError(f"Unknown key {key!r} in {path}. {hint}Choose from: {', '.join(AXES)}.")
    return name


def _typed(name: str, value: Any, path: Path) -> Any:
    """The value as the command line would give it. `TrainConfig` checks its range."""
    kinds = get_args(AXES[name]) or (AXES[name],)
    if float in kinds:
        wanted, fits = "a number without quotes", type(value) in (int, float)
    elif bool in kinds:
        wanted, fits = "true or false without quotes", type(value) is bool
    elif int in kinds:
        word = isinstance(value, str) and value.isalpha()
        wanted, fits = "a whole number without quotes", type(value) is int or word
    else:
        wanted, fits = "text in quotes", isinstance(value, str)
    if not fits:
        raise ValueError(f"{name} in {path} must be {wanted}, not {value!r}.")
    if isinstance(value, str) and "\N{REPLACEMENT CHARACTER}" in value:
        raise ValueError(f"{name} in {path} has a character that cannot be read. Save it as UTF-8.")
    if float in kinds and abs(value) > LARGEST_FACTOR:
        raise ValueError(f"{name} in {path} must be below {LARGEST_FACTOR:g}.")
    return float(value) if float in kinds else Path(value) if Path in kinds else value


def _name(config: TrainConfig) -> str:
    """The options that are not at their defaults, so a run keeps its name as the grid grows."""
    parts = [
        f"{field.name}={value}"
        for field in fields(config)
        if (value := getattr(config, field.name)) != field.default
        and field.name not in (*PLACES, "seed", "keep_checkpoints")
    ]
    exact = ",".join([*parts, f"seed={config.seed}"])
    name = re.sub(r"[^\w=,.+-]+", "_", exact, flags=re.ASCII)[-_LONGEST_NAME:]
    return name if name == exact else f"{name}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"
