"""`sgd-dynamics measure DIR`: an ordinary run, from a folder of checkpoints."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from sgd_dynamics.cli import DIVERGED, PROGRAM

_SETUP = "--setup FILE.py:FUNCTION, which returns a dict with model, loss_fn and data"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Measure saved checkpoints, also while training goes on."""

    folder: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A folder of checkpoints, or a run of `train --keep-checkpoints`."""
    setup: str | None = None
    """For checkpoints that `train` did not write: a function, as file.py:function or
    module:function, that returns a dict with model, loss_fn, data and any options of `track`."""
    model: str | None = None
    """The run's own --model module:function, again. Code that a checkpoint names is not run."""
    out: Path | None = None
    """Folder for the run. Checkpoints that it already holds are skipped. Unset: DIR/measured."""
    follow: bool = False
    """Wait for new checkpoints, until Ctrl-C."""
    patience: float | None = None
    """With --follow, stop once no checkpoint has come for this many seconds."""
    examples: int | Literal["auto", "all"] | None = None
    """Training examples to measure on. Unset: the run's own choice, or that of `track`."""
    device: str = "cpu"
    """A torch device, such as cpu or cuda."""

    def __post_init__(self) -> None:
        if self.patience is not None and not (self.follow and self.patience > 0):
            raise ValueError("--patience takes a positive number of seconds, and needs --follow.")


def run(options: Options) -> int:
    from sgd_dynamics.checkpoints import measure_checkpoints

    if not (options.follow or options.folder.exists()):
        raise FileNotFoundError(f"There is no folder {options.folder}.")
    follow = options.patience or options.follow
    arguments = _users(options) if options.setup else _ours(options, follow)
    if options.examples is not None:
        arguments["examples"] = None if options.examples == "all" else options.examples
    home = options.folder.parent if options.folder.is_file() else options.folder
    out = options.out or home / "measured"
    arguments |= {"folder_or_paths": options.folder, "log_dir": out, "follow": follow}
    measured = measure_checkpoints(**arguments)
    print(f"{measured.summary()}\n\nTo see the curves:\n  {PROGRAM} report {shlex.quote(str(out))}")
    return DIVERGED if measured.outcome == "diverged" else 0


def _users(options: Options) -> dict[str, Any]:
    from sgd_dynamics.experiments.distributed import usable_device
    from sgd_dynamics.experiments.models import call_users_function

    device = usable_device(options.device)
    arguments = call_users_function("--setup", str(options.setup), device=device)
    if not (isinstance(arguments, dict) and {"model", "loss_fn", "data"} <= arguments.keys()):
        raise ValueError(f"{options.setup} returned something else. Pass {_SETUP}.")
    arguments["model"].to(device)
    return arguments


def _ours(options: Options, follow: bool | float) -> dict[str, Any]:
    """The model, data and optimizer that the options in a checkpoint of `train` describe."""
    from sgd_dynamics.checkpoints.finding import arrivals
    from sgd_dynamics.experiments.assembly import build_loop
    from sgd_dynamics.experiments.checkpoint import load_checkpoint
    from sgd_dynamics.experiments.config import TrainConfig
    from sgd_dynamics.experiments.data import load_data
    from sgd_dynamics.experiments.distributed import usable_device
    from sgd_dynamics.experiments.folder import check_same_marks
    from sgd_dynamics.experiments.recipe import loss_function, measured_examples
    from sgd_dynamics.experiments.tracking import caveats, tracker_options

    sources = next(arrivals(options.folder, follow), None)
    if not sources:
        raise FileNotFoundError(f"There are no checkpoints in {options.folder}.")
    try:
        saved = load_checkpoint(sources[0].path)
    except (ValueError, FileNotFoundError) as error:
        raise ValueError(
            f"{sources[0].path} is not a whole checkpoint of `train`. For others, pass {_SETUP}."
        ) from error
    config = TrainConfig.of(saved["options"] | {"out": options.folder, "device": options.device})
    if options.model != config.model and (options.model or ":" in config.model):
        raise ValueError(
            f"The run has --model {shlex.quote(config.model)}. Give that option, if you trust it."
        )
    data = load_data(config, usable_device(options.device))
    check_same_marks(config, saved, data)
    loop = build_loop(config, data)
    clipping = ["Checkpoints do not tell where clipping acted, so the limits leave it out."]
    return {
        "model": loop.model,
        "optimizer": loop.optimizer,
        "loss_fn": loss_function(config),
        "data": measured_examples(config, data),
        "notes": [*caveats(config), *clipping * bool(config.clip)],
        **tracker_options(config, data, loop),
    }
