"""The output folder of `train`: choosing one, and what may be resumed in it."""

import itertools
import json
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from sgd_dynamics.arguments import local_folder
from sgd_dynamics.experiments.assembly import trial_output
from sgd_dynamics.experiments.checkpoint import CHECKPOINT_FILE, load_checkpoint
from sgd_dynamics.experiments.config import PLACES, TrainConfig, flag
from sgd_dynamics.experiments.data import Data
from sgd_dynamics.experiments.models import build_model
from sgd_dynamics.run import holds_run
from sgd_dynamics.run.numbered import new_folder

# Stored only where they are set, so that runs without them compare equal to the first release's.
_STORED_IF_SET = {"test_data", "layout", "sort_by_class", "label_smoothing", "augment", "padding"}
_STORED_IF_SET |= {"clip", "precision", "warmup", "accuracy", "keep_checkpoints"}
_FIRST_RELEASE_EXAMPLES = 2048
MARKED_EXAMPLES = 4


def plain_options(config: TrainConfig) -> dict[str, Any]:
    """The options as JSON values, with the rate and momentum that are in effect."""
    options = asdict(config) | {"lr": config.rate, "momentum": config.beta}
    del options["out"], options["resume"]
    for name in _STORED_IF_SET:
        if options[name] == getattr(TrainConfig, name):
            del options[name]
    return json.loads(json.dumps(options, default=str))


def checkpoint_to_resume(config: TrainConfig, out: Path) -> dict[str, Any] | None:
    """The checkpoint that `config` continues, or None for a new run. Never lets one be replaced."""
    if not (out / CHECKPOINT_FILE).exists():
        if holds_run(out):
            raise FileExistsError(f"{out} holds a run with no checkpoint. Choose another --out.")
        return None
    if not config.resume:
        raise FileExistsError(
            f"{out} already holds a run. Choose another --out, or continue it with --resume."
        )
    return load_checkpoint(out)


def continued(config: TrainConfig, checkpoint: dict[str, Any]) -> TrainConfig:
    """`config` as it continues `checkpoint`, or an error if that would be another experiment."""
    saved = TrainConfig.of(checkpoint["options"])
    if (config.examples, saved.examples) == ("auto", _FIRST_RELEASE_EXAMPLES):
        config = replace(config, examples=saved.examples)
    may_differ = [*PLACES, "keep_checkpoints"]
    # The other schedules depend on the length of the run.
    if config.schedule in ("constant", "power") and config.epochs > saved.epochs:
        may_differ.append("epochs")
    before, now = (asdict(one) | plain_options(one) for one in (saved, config))
    changes = [
        f"{flag(name)} {before[name]} (now {value})"
        for name, value in now.items()
        if name not in (*may_differ, "out", "resume") and value != before[name]
    ]
    if changes:
        raise ValueError(
            f"The run in {config.out} has {', '.join(changes)}. Resume it with the same options, "
            "or choose another --out."
        )
    return config


def marks(config: TrainConfig, data: Data) -> dict[str, Any]:
    """What a checkpoint stores to recognize its data, and a model from the user's own code."""
    return _data_marks(data) | {"first_outputs": _first_outputs(config, data)}


def check_same_marks(config: TrainConfig, checkpoint: dict[str, Any], data: Data) -> None:
    if any(checkpoint.get(key, mark) != mark for key, mark in _data_marks(data).items()):
        raise ValueError(
            f"The examples in {config.data} have changed since the run in {config.out} began. "
            "Restore them, or choose another --out."
        )
    if (before := checkpoint.get("first_outputs")) is None:
        return
    now, again = _first_outputs(config, data), _first_outputs(config, data)
    # A model that ignores the seed differs every time, and cannot be recognized.
    if not _same(now, before) and _same(now, again):
        raise ValueError(
            f"--model {config.model} has changed since the run in {config.out} began: from the "
            "same seed it gives other outputs. Restore it, or choose another --out."
        )


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return False
    return bool((one - other).norm() <= 1e-3 * other.norm())


def _data_marks(data: Data) -> dict[str, Any]:
    return {"classes": data.classes, "checksum": data.checksum, "test_checksum": data.test_checksum}


def _first_outputs(config: TrainConfig, data: Data) -> Tensor | None:
    """Of the untrained model, where it is built. An edit that changes no number does not count."""
    if ":" not in config.model:
        return None
    batch = data.train[0][:MARKED_EXAMPLES]
    model = build_model(config.model, batch.shape[1:], len(data.classes), seed=config.seed)
    batch = batch.to(next(model.parameters()).device)
    return trial_output(model, batch, config.seed).detach().float().cpu()


def make_folder(config: TrainConfig) -> Path:
    """Create `config.out`, or else the first free one of runs/DATA-MODEL-1, -2 and so on."""
    if config.out is not None:
        out = Path(config.out).expanduser()
        local_folder("--out", config.out)
        if out.exists() and not out.is_dir():
            raise NotADirectoryError(f"--out {out} is a file. Name a folder.")
        out.mkdir(parents=True, exist_ok=True)
        return out
    stem = re.sub(r"[^\w-]+", "-", f"{Path(config.data).stem}-{Path(config.model).name}")
    return new_folder(Path("runs"), (f"{stem}-{number}" for number in itertools.count(1)))
