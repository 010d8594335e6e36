"""`sgd-dynamics sweep`: a grid of runs, from flags or a TOML file."""

from __future__ import annotations

import logging
import shlex
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from sgd_dynamics.cli import FAILED, PROGRAM
from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.sweep.grid import AXES, expand, read_grid
from sgd_dynamics.experiments.sweep.results import ERROR_FILE, Result
from sgd_dynamics.experiments.sweep.slurm import read_parameters, with_submitit

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Run train for every combination of values, and skip the runs that have finished.

    Each option of `sgd-dynamics train` takes one or more values here, as in
    --lr 0.1 0.2 --batch-size 32 128 --seed 0 1 2. A flag replaces the file's key.
    """

    file: Annotated[tyro.conf.Positional[Path | None], tyro.conf.arg(metavar="GRID.toml")] = None
    """A TOML file with lines such as lr = [0.1, 0.2]. It comes before any flag."""
    out: Path = Path("runs/sweep")
    """Folder for the runs. Repeat a command to go on with what has not finished."""
    executor: Literal["joblib", "slurm", "local"] = "joblib"
    """joblib uses this machine. slurm submits a job array with submitit.
    local is submitit's stand-in for Slurm, and starts all runs at once."""
    jobs: int | None = None
    """Runs at a time. Unset: one for each core, one on an accelerator, and 256 on Slurm."""
    submitit: tuple[str, ...] = ()
    """submitit's parameters, such as slurm_partition=gpu gpus_per_node=1 timeout_min=240.
    Repeat slurm_setup=, slurm_srun_args= or slurm_additional_parameters= to give several."""


def _axis(name: str, kind: Any) -> tuple[str, Any, Any]:
    text = tyro.conf.arg(help="As for train.", help_behavior_hint="", metavar="V...")
    return name, Annotated[tuple[kind, ...] | None, text], field(default=None)


Options = make_dataclass(
    "Options",
    [_axis(name, kind) for name, kind in AXES.items()],
    bases=(Launch,),
    namespace={"__doc__": Launch.__doc__, "__module__": __name__},
    frozen=True,
    kw_only=True,
)


def run(options: Launch) -> int:
    flags = {name: values for name in AXES if (values := getattr(options, name)) is not None}
    flags |= {name: (True,) for name, values in flags.items() if AXES[name] is bool and not values}
    grid = {**(read_grid(options.file) if options.file else {}), **flags}
    if not grid:
        raise ValueError("There is nothing to sweep. Give a TOML file, or values: --lr 0.1 0.2")
    if options.jobs is not None and options.jobs < 1:
        raise ValueError(f"--jobs must be at least 1, not {options.jobs}.")
    if options.submitit and options.executor == "joblib":
        raise ValueError("--submitit needs --executor slurm or --executor local.")
    configs = expand(grid, options.out)

    parameters = read_parameters(options.submitit)

    from sgd_dynamics.experiments.sweep.reuse import still_to_run

    pending = still_to_run(configs)
    options.out.mkdir(parents=True, exist_ok=True)
    skipped = len(configs) - len(pending)
    log.info("%d runs in %s, of which %d are done already.", len(configs), options.out, skipped)
    statuses: Counter[str] = Counter()
    results = _launch(pending, options, parameters) if pending else ()
    for number, result in enumerate(results, start=1):
        statuses[result.status] += 1
        cause = f" ({result.cause})" if result.cause else ""
        print(f"[{number}/{len(pending)}] {result.out.name}: {result.status}{cause}", flush=True)
        if result.status == "interrupted":
            raise KeyboardInterrupt

    counts = [f"{count} {status}" for status, count in statuses.items()]
    print(f"\n{', '.join([*counts, f'{skipped} skipped'])}.")
    if statuses["failed"]:
        print(f"The same command tries the failed runs again. See their {ERROR_FILE}.")
        print(f"{PROGRAM}: error: {statuses['failed']} of the runs failed.", file=sys.stderr)
    print(f"For figures and a table:\n  {PROGRAM} report {shlex.quote(str(options.out))}")
    return FAILED if statuses["failed"] else 0


def _launch(
    configs: Sequence[TrainConfig], options: Launch, parameters: dict[str, Any]
) -> Iterator[Result]:
    from joblib import cpu_count

    from sgd_dynamics.experiments.distributed import usable_device
    from sgd_dynamics.experiments.sweep.launch import run_one, with_joblib

    if options.executor == "joblib":
        on_cpu = usable_device(configs[0].device).type == "cpu"
        return with_joblib(configs, options.jobs or (cpu_count() if on_cpu else 1))
    if options.jobs:
        parameters = {"slurm_array_parallelism": options.jobs} | parameters
    return with_submitit(run_one, configs, options.executor, options.out / "submitit", parameters)
