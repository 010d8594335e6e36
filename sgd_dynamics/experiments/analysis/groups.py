"""Finds the runs under a folder, and which of them are seeds of one experiment."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sgd_dynamics.experiments.config import PLACES
from sgd_dynamics.run import Run, Summary, holds_run, load_run
from sgd_dynamics.run.folder import HEADER

log = logging.getLogger(__name__)

GD_TWIN = "full-batch"
_IGNORED = ("seed", *PLACES)
# A twin's bookkeeping, which tells runs apart but would make a poor label.
_UNLABELLED = ("steps", "measurements", "checksum")


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed. `options` set it apart from the other groups."""

    label: str
    options: dict[str, Any]
    runs: list[Run]

    @property
    def twin(self) -> str | None:
        """The name of the twin, if a comparison made these runs."""
        return self.runs[0].config.get("twin")

    @property
    def is_control(self) -> bool:
        """Whether this twin is neither GD nor SGD by a scheme."""
        run = self.runs[0]
        full_batch = run.setting.batch_size >= run.setting.n
        return self.twin not in (None, GD_TWIN) and (full_batch or self.twin != run.setting.scheme)

    @property
    def finished(self) -> bool:
        return all(run.outcome == "finished" for run in self.runs)

    @cached_property
    def summaries(self) -> list[Summary]:
        return [run.summary() for run in self.runs]

    def seen_steps(self, event: str) -> list[int]:
        """The step of `event` in each run that saw it."""
        steps = (summary.events[event] for summary in self.summaries)
        return [step for step in steps if step is not None]

    @property
    def lr(self) -> float:
        """The largest rate of the first run: a schedule may start from 0."""
        return max(record["lr"] for record in self.runs[0].records)

    @property
    def lr_over_batch(self) -> float:
        return self.lr / self.runs[0].setting.batch_size


def find_runs(folder: Path) -> list[Run]:
    """Every run in or under `folder` that has a record. A damaged one is named and left out.

    Hidden folders are not read, nor is what `measure` found again inside a run.
    """
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. Name a run, comparison or sweep.")
    runs = []
    for header in sorted(folder.rglob(HEADER)):
        if any(part.startswith(".") for part in header.relative_to(folder).parts):
            continue
        path = header.parent
        if path != folder and path.name == "measured" and holds_run(path.parent):
            continue
        try:
            runs.append(load_run(path))
        except (ValueError, OSError) as error:
            log.warning("Left out: %s", error)
    runs = [run for run in runs if run.records]
    if not runs:
        raise FileNotFoundError(
            f"{folder} holds no run with a measurement. Name the --out of train, compare or sweep, "
            "or a tracker's log_dir."
        )
    return runs


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Pool the runs whose configs are equal but for "seed". One with no seed stands alone."""
    pools: list[list[Run]] = []
    by_identity: dict[str, list[list[Run]]] = {}
    for run in runs:
        alike = by_identity.setdefault(_identity(run), [])
        pool = next((pool for pool in alike if _is_new_seed(run, pool)), None)
        if pool is None:
            pool = []
            alike.append(pool)
            pools.append(pool)
        pool.append(run)

    configs = [pool[0].config for pool in pools]
    keys = dict.fromkeys(key for config in configs for key in config)
    varying = [
        key
        for key in keys
        if key not in (*_IGNORED, *_UNLABELLED)
        and any(config.get(key) != configs[0].get(key) for config in configs)
    ]
    options = [{key: config[key] for key in varying if key in config} for config in configs]
    labels = _labels(pools, options)
    groups = [Group(*fields) for fields in zip(labels, options, pools, strict=True)]
    return sorted(groups, key=lambda group: [_sort_key(group.options.get(key)) for key in varying])


def descent_twin(group: Group, groups: Sequence[Group]) -> Group | None:
    """The run of gradient descent that starts where the twins of `group` do, at the same rate."""
    if group.twin in (None, GD_TWIN):
        return None
    ours = group.runs[0]
    for other in groups:
        theirs = other.runs[0]
        # Its batch size is nominal, and it may have been measured more often.
        shared = theirs.config.keys() - {*_IGNORED, "twin", "batch_size", "steps", "measurements"}
        if other.twin == GD_TWIN and all(ours.config.get(k) == theirs.config[k] for k in shared):
            return other
    return None


def _identity(run: Run) -> str:
    config = {key: value for key, value in run.config.items() if key not in _IGNORED}
    own = run.setting
    # A fresh sample's size differs from seed to seed.
    sizes = own.n, own.batch_size, own.steps_per_epoch, None if own.fresh else own.examples
    training = own.scheme, own.optimizer, own.update, run.records[0]["lr"]
    return json.dumps([config, sizes, training], sort_keys=True)


def _is_new_seed(run: Run, pool: Sequence[Run]) -> bool:
    seed, seeds = run.config.get("seed"), [other.config.get("seed") for other in pool]
    return seed is not None and None not in seeds and seed not in seeds


def _labels(pools: list[list[Run]], options: list[dict[str, Any]]) -> list[str]:
    """The options that vary, or the folders where those do not tell the groups apart."""
    labels = [
        ", ".join(str(value) if key == "twin" else f"{key}={value}" for key, value in own.items())
        for own in options
    ]
    if all(labels) and len(set(labels)) == len(labels):
        return labels
    paths = [(pool[0].path or Path(f"run-{i}")).absolute() for i, pool in enumerate(pools)]
    root = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(root)) for path in paths]


def _sort_key(value: Any) -> tuple[float, str]:
    """Numbers by size, then anything else by its text."""
    return (value, "") if isinstance(value, int | float) else (float("inf"), str(value))
