"""Which runs of a sweep an earlier call has already done."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from sgd_dynamics.experiments.checkpoint import CHECKPOINT_FILE, load_checkpoint
from sgd_dynamics.experiments.config import DataConfig, TrainConfig
from sgd_dynamics.experiments.data import Data, load_data
from sgd_dynamics.experiments.data.named import NAMES
from sgd_dynamics.experiments.folder import check_same_marks, continued
from sgd_dynamics.experiments.sweep.results import folder_of
from sgd_dynamics.run import hold_folder, holds_run, load_run
from sgd_dynamics.run.numbered import new_folder
from sgd_dynamics.samplers import check_scheme_name

log = logging.getLogger(__name__)

DAMAGED = ".damaged"


def still_to_run(configs: Sequence[TrainConfig]) -> list[TrainConfig]:
    """The configs without a whole, ended run. One on other data or options is an error.

    Every source of data is read here, so a mistake shows at once and only one process downloads.
    """
    by_source = defaultdict(list)
    for config in configs:
        check_scheme_name(config.sampler)
        options = {field.name: getattr(config, field.name) for field in fields(DataConfig)}
        by_source[DataConfig(**options)].append(config)
    done = set()
    for source, users in by_source.items():
        data = load_data(source)
        if source.data not in NAMES:
            log.info("%s: %s", source.data, data.describe())
        done |= {config for config in users if _is_done(config, data)}
    return [config for config in configs if config not in done]


def _is_done(config: TrainConfig, data: Data) -> bool:
    out = folder_of(config)
    if not (holds_run(out) or (out / CHECKPOINT_FILE).exists()):
        return False
    with hold_folder(out):
        try:
            checkpoint = _whole_checkpoint(config)
        except (ValueError, FileNotFoundError) as error:
            log.warning("Training %s again: %s Its files are in %s.", out, error, _set_aside(out))
            return False
    continued(config, checkpoint)
    check_same_marks(config, checkpoint, data)
    return checkpoint["status"] != "running"


def _whole_checkpoint(config: TrainConfig) -> dict[str, Any]:
    """The checkpoint is written last, and that of an ended run vouches for the records."""
    checkpoint = load_checkpoint(folder_of(config))
    if checkpoint["status"] != "running" and checkpoint["tracker"] is not None:
        run = load_run(folder_of(config))
        if run.outcome not in ("finished", "diverged"):
            return checkpoint | {"status": "running"}
        last = run.records[-1]["step"] if run.records else None
        if last is None or (run.outcome == "finished" and last != checkpoint["step"]):
            raise ValueError("Its records end early.")
    return checkpoint


def _set_aside(out: Path) -> Path:
    """Move the run's files to a hidden folder, which `report` does not read."""
    names = (f"{out.name}-{number}" for number in itertools.count(1))
    place = new_folder(out.parent / DAMAGED, names)
    for file in list(out.iterdir()):
        if not file.name.startswith("."):  # The lock stays.
            file.rename(place / file.name)
    return place
