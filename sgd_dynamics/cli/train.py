"""`sgd-dynamics train`: one tracked run, ending with its verdict."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from sgd_dynamics.cli import DIVERGED, INTERRUPTED, PROGRAM
from sgd_dynamics.experiments.config import PRESETS, TrainConfig

if TYPE_CHECKING:
    from sgd_dynamics.experiments.train import Outcome

_EXIT_CODES = {"finished": 0, "diverged": DIVERGED, "interrupted": INTERRUPTED}


@dataclass(frozen=True, kw_only=True)
class Options(TrainConfig):
    """Train a classifier while measuring its curvature and stability."""

    preset: Literal["cifar10-resnet"] | None = None
    """Defaults for the other options. cifar10-resnet: He et al.'s recipe for ResNet-20."""


def run(options: Options) -> int:
    from sgd_dynamics.experiments import distributed
    from sgd_dynamics.experiments.train import train

    with distributed.process_group(options.device):
        outcome = train(TrainConfig.of(vars(options)), progress=True)
        if distributed.rank() == 0:
            print(_report(outcome))
    return _EXIT_CODES[outcome.status]


def defaults(options: Options) -> Options | None:
    """The options of the run that is being resumed, or else those of a preset."""
    if options.resume and options.out is not None:
        from sgd_dynamics.experiments.checkpoint import CHECKPOINT_FILE, load_checkpoint

        if (options.out / CHECKPOINT_FILE).exists():
            return Options.of(load_checkpoint(options.out)["options"])
    return None if options.preset is None else Options.of(PRESETS[options.preset])


def _report(outcome: Outcome) -> str:
    out = shlex.quote(str(outcome.out))
    paragraphs = [] if outcome.summary is None else [str(outcome.summary)]
    if outcome.status == "diverged":
        cure = "" if outcome.summary else " Lower --lr."
        paragraphs.append(f"Training diverged, and stopped at step {outcome.step:,}.{cure}")
    elif outcome.status == "interrupted":
        paragraphs.append(
            f"Interrupted at step {outcome.step:,}. The records so far are kept. To continue:\n"
            f"  {PROGRAM} train --resume --out {out}"
        )
    else:
        scores = [
            f"{key.removesuffix('/accuracy')} {value:.2%}"
            for key, value in outcome.metrics.items()
            if key.endswith("/accuracy")
        ]
        paragraphs.append(f"Accuracy: {', '.join(scores)}")
    if outcome.summary is not None:
        paragraphs.append(
            f"To see the curves, in a web page or in TensorBoard:\n  {PROGRAM} report {out}\n"
            f"  tensorboard --logdir {out}"
        )
    return "\n" + "\n\n".join(paragraphs)
