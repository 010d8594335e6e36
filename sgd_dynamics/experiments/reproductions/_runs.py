"""Tracked runs for reproductions. A finished run in the output folder is not trained again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sgd_dynamics.callbacks import Callback, Context
from sgd_dynamics.callbacks.criteria import Criteria
from sgd_dynamics.experiments.assembly import build_loop
from sgd_dynamics.experiments.comparison.problem import Problem
from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.data import Data
from sgd_dynamics.experiments.models import LOSSES
from sgd_dynamics.experiments.reproductions import Settings
from sgd_dynamics.experiments.train import train
from sgd_dynamics.run import Run, load_run


def base_config(settings: Settings, data: str, **options: Any) -> TrainConfig:
    """A run on "mnist", "cifar10" or "digits", with no test set, measured on all its examples."""
    return TrainConfig(
        data=settings.cifar10 if data == "cifar10" else data,
        data_dir=settings.data_dir,
        device=settings.device,
        seed=settings.seed,
        test_size=0,
        examples="all",
        **options,
    )


def tracked(
    settings: Settings, name: str, config: TrainConfig, data: Data, callbacks: Sequence[Callback]
) -> Run:
    """Train `config` in the folder runs/`name`, or go on from what is there."""
    out = settings.out / "runs" / name
    outcome = train(replace(config, out=out, resume=True), data=data, callbacks=callbacks)
    if outcome.status == "interrupted":
        raise KeyboardInterrupt
    return load_run(out)


def twin_problem(config: TrainConfig, data: Data, batch_size: int) -> Problem:
    """Plain SGD on the model, loss and rate of `config`, to be trained as twins."""
    model = build_loop(config, data).model
    return Problem(model, LOSSES[config.loss], data.train, lr=config.rate, batch_size=batch_size)


def sharpness(context: Context) -> dict[str, Any]:
    """A callback for the edge of stability alone: the other criteria cost several times more."""
    assert context.update is not None
    return Criteria(context, context.update).sharpness()
