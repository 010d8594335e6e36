"""`sgd-dynamics compare`: twins from one start, ending with the verdict and a report."""

import shlex
import sys
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from sgd_dynamics.cli import DIVERGED, PROGRAM
from sgd_dynamics.cli.report import print_report
from sgd_dynamics.experiments.config import TrainConfig, flag

# What a fork does not take over from its checkpoint.
_OWN = ("sampler", "every", "device", "accuracy", "keep_checkpoints")
# The twins must all descend one fixed function, as GD does.
_UNSUPPORTED = ("augment", "padding", "clip", "precision")


@dataclass(frozen=True, kw_only=True)
class Options(TrainConfig):
    """Train twins from one start by each scheme and by GD, and find where they part."""

    sampler: Annotated[str, tyro.conf.Suppress] = TrainConfig.sampler
    augment: Annotated[Any, tyro.conf.Suppress] = TrainConfig.augment
    padding: Annotated[int, tyro.conf.Suppress] = TrainConfig.padding
    clip: Annotated[float | None, tyro.conf.Suppress] = None
    precision: Annotated[Any, tyro.conf.Suppress] = TrainConfig.precision
    accuracy: Annotated[float, tyro.conf.Suppress] = TrainConfig.accuracy
    keep_checkpoints: Annotated[bool, tyro.conf.Suppress] = False
    examples: int | Literal["all"] = 2048
    """Training examples to measure on, the same for every twin."""
    every: int | Literal["epoch"] | None = None
    """Steps between measurements, rounded up to whole epochs, or epoch. Unset: up to 50 a run."""
    seed: int = 0
    """Seed of the initial weights, and the first seed of the order of examples."""
    out: Path | None = None
    """Folder for the runs and the report. Unset: a new one under runs/."""
    resume: bool = False
    """Keep the finished twins in --out and train the rest. Give the same options as before."""

    seeds: int = 3
    """Runs of each twin. They differ in the order of examples, not in the initial weights."""
    schemes: tuple[str, ...] | None = None
    """The samplers to compare with GD, named as for train.
    Unset: the four shuffling schemes and with-replacement."""
    controls: tuple[str, ...] = ()
    """More twins. All but the last take every example at every step:
    gradient-flow, central-flow, noise-flow, gaussian-noise, epoched-noise, label-noise,
    regularizer, fisher-penalty."""
    label_noise: float = 0.1
    """Share of the labels that label-noise redraws at each step."""
    fisher_penalty: float | None = None
    """Weight of the Fisher trace in fisher-penalty. Unset: about lr / (4 × batch size)."""
    checkpoint: Path | None = None
    """A run of train, or its checkpoint.pt, to start from. Its options become the defaults."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_count("seeds")
        self._check_number("label_noise", zero=True)
        self._check_number("fisher_penalty", zero=True)


def defaults(options: Options) -> Options | None:
    """The options to assume where a fork gives none: those of its checkpoint."""
    if options.checkpoint is None:
        return None
    from sgd_dynamics.experiments.checkpoint import load_checkpoint

    saved = load_checkpoint(options.checkpoint)["options"]
    inherited = {key: value for key, value in saved.items() if key not in _OWN}
    if dropped := [flag(name) for name in _UNSUPPORTED if inherited.pop(name, None)]:
        print(f"The twins train without the checkpoint's {', '.join(dropped)}.", file=sys.stderr)
    if inherited["examples"] == "auto":
        del inherited["examples"]
    # A value that only follows from the saved optimizer must not carry over to another one.
    usual = TrainConfig(optimizer=saved["optimizer"])
    for key, value in ("lr", usual.rate), ("momentum", usual.beta):
        if inherited[key] == value:
            del inherited[key]
    return Options.of(inherited)


def run(options: Options) -> int:
    from sgd_dynamics.experiments.analysis.report import report
    from sgd_dynamics.experiments.comparison.from_config import compare_config

    config = TrainConfig.of(vars(options))
    out = config.out or Path("runs", f"compare-{datetime.now():%Y%m%d-%H%M%S}")
    try:
        comparison = compare_config(
            replace(config, out=out),
            seeds=options.seeds,
            checkpoint=options.checkpoint,
            schemes=options.schemes,
            controls=options.controls,
            label_noise=options.label_noise,
            fisher_penalty=options.fisher_penalty,
        )
    except KeyboardInterrupt:
        print(
            f"\nThe finished twins are kept. To go on, repeat the `{PROGRAM} compare` command with"
            f"\n  --resume --out {shlex.quote(str(out))}"
        )
        raise
    print()
    print_report(report(out))
    diverged = any(one.outcome == "diverged" for runs in comparison.runs.values() for one in runs)
    return DIVERGED if diverged else 0
