"""`compare`: which twins to train, what they will cost, and training them."""

import logging
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Literal

import torch
from torch import nn

from sgd_dynamics.arguments import local_folder, whole_number
from sgd_dynamics.callbacks import BreakEvenDetector, Callback, FisherTrace, HessianEigenvalues
from sgd_dynamics.experiments.analysis.comparison import Comparison
from sgd_dynamics.experiments.comparison.problem import (
    MakeOptimizer,
    MakeScheduler,
    Problem,
)
from sgd_dynamics.experiments.comparison.trainer import Trainer
from sgd_dynamics.experiments.comparison.twins import (
    GD,
    Twin,
    control_twins,
    scheme_twin,
    twin_loop,
)
from sgd_dynamics.experiments.config import check_choice
from sgd_dynamics.objective import untouched
from sgd_dynamics.objective.model.calling import Forward, LossFn
from sgd_dynamics.run import Run
from sgd_dynamics.run.folder import HEADER
from sgd_dynamics.samplers import SAMPLERS, EpochSampler, Incremental, Stratified, scheme_of
from sgd_dynamics.stability import read_update

log = logging.getLogger(__name__)

Scheme = str | EpochSampler | type[EpochSampler]
MEASUREMENTS = 50
MOST_SEEDS = 1000


def compare(
    model: nn.Module,
    loss_fn: LossFn,
    data: Any,
    *,
    lr: float,
    batch_size: int,
    epochs: int,
    seeds: int | Iterable[int] = 3,
    schemes: Scheme | Iterable[Scheme] | None = None,
    controls: str | Iterable[str] = (),
    label_noise: float = 0.1,
    fisher_penalty: float | None = None,
    forward: Forward | None = None,
    optimizer: MakeOptimizer = torch.optim.SGD,
    scheduler: MakeScheduler | None = None,
    every: int | Literal["epoch"] | None = None,
    examples: int | None = 2048,
    callbacks: Iterable[Callback] = (),
    log_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    config: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Comparison:
    """Train copies of `model` from its present weights, by each scheme and by full-batch GD.

    All twins take the same steps and are measured at ends of epochs on the same examples. The model
    and the random streams are left as they were. Print the result for the verdict.

    Args:
        loss_fn: as for `Objective`. If it is a module, it is copied and its weights are trained.
        data: as for `Objective`. The examples are read once and kept on the device.
        forward: as for `Objective`.
        seeds: how many, or which. They change the order of examples, not the start.
        schemes: samplers, their classes or their names. Default: the four shuffles and sampling
            with replacement.
        controls: any of "gradient-flow", "central-flow", "noise-flow", "gaussian-noise",
            "epoched-noise", "label-noise", "regularizer" and "fisher-penalty".
        label_noise: the share of labels redrawn at each step, or the deviation added to real ones.
        fisher_penalty: the weight of tr F. Default: that of tr C in "regularizer", about η/(4b).
        optimizer: called as `optimizer(parameters, lr=lr)`.
        scheduler: called with the optimizer; what it returns is advanced after every step.
        every: steps between measurements, rounded up to whole epochs. Default: up to 50 a run.
        examples: the size of the measured subset, None for all.
        callbacks: more things to measure.
        log_dir: a folder for the runs. With `resume`, its finished twins are not trained again.
        config: your hyperparameters, stored with every run.
    """
    whole_number("epochs", epochs, minimum=1)
    if examples is not None:
        whole_number("examples (all twins share one subset; None for all)", examples, minimum=1)
    chosen_seeds = _seeds(seeds)
    folder = None if log_dir is None else local_folder("log_dir", log_dir)
    if folder is not None and not resume and any(folder.rglob(HEADER)):
        raise FileExistsError(f"{folder} already holds runs. Choose another folder, or resume.")

    rule: dict[str, Any] = {"optimizer": optimizer, "scheduler": scheduler}
    problem = Problem(model, loss_fn, data, lr=lr, batch_size=batch_size, forward=forward, **rule)
    twins = _twins(_schemes(schemes, problem), controls, label_noise, fisher_penalty)
    jobs = [(twin, seed) for twin in twins for seed in chosen_seeds[: None if twin.seeded else 1]]
    steps = _epoch_ends(epochs, problem.steps_per_epoch, every)
    _try_twins(problem, twins)
    if not problem.objective.has_fisher:
        problem.notes.append("This loss has no Fisher matrix, so sharpness alone shows a parting.")
    stored = {**_description(problem), **(config or {})}
    trainer = Trainer(problem, steps, examples, folder, stored, progress)
    for twin, seed in jobs:
        trainer.stored(twin, seed)
    log.warning(_cost(problem, jobs, steps))

    extra = list(callbacks)
    runs: dict[str, list[Run]] = {}
    for number, (twin, seed) in enumerate(jobs, start=1):
        if progress:
            which = f"{twin.name}, seed {seed}" if twin.seeded else twin.name
            print(f"Run {number} of {len(jobs)}: {which}", file=sys.stderr)
        run = trainer.run(twin, seed, [*_callbacks(twin, problem), *extra])
        runs.setdefault(twin.name, []).append(run)
    return Comparison(runs)


def _twins(
    classes: Sequence[type[EpochSampler]],
    controls: str | Iterable[str],
    label_noise: float,
    fisher_penalty: float | None,
) -> list[Twin]:
    if not 0 <= label_noise < math.inf:
        raise ValueError(f"The label noise must be 0 or more, not {label_noise}.")
    if fisher_penalty is not None and not 0 <= fisher_penalty < math.inf:
        raise ValueError(f"The Fisher penalty must be 0 or more, not {fisher_penalty}.")
    twins = [GD, *map(scheme_twin, dict.fromkeys(classes))]
    known = control_twins(classes, label_noise, fisher_penalty)
    for name in dict.fromkeys([controls] if isinstance(controls, str) else controls):
        check_choice("control", name, known)
        if not known[name]:
            raise ValueError(
                f"The control {name} assumes a uniformly random order, and needs a shuffling "
                "scheme such as random-reshuffle among the schemes."
            )
        twins += known[name]
    if len(twins) == 1:
        raise ValueError("There is nothing to compare with GD. Name a scheme or a control.")
    if len({twin.name for twin in twins}) < len(twins):
        raise ValueError("Two schemes have the same name. Give your own scheme a `name`.")
    return twins


def _schemes(
    schemes: Scheme | Iterable[Scheme] | None, problem: Problem
) -> list[type[EpochSampler]]:
    if schemes is None:
        return [scheme for scheme in SAMPLERS.values() if scheme is not Incremental]
    listed = [schemes] if isinstance(schemes, str | EpochSampler | type) else schemes
    return [
        scheme_of(scheme, problem.targets() if scheme in (Stratified, Stratified.name) else None)
        for scheme in dict.fromkeys(listed)
    ]


def _seeds(seeds: int | Iterable[int]) -> list[int]:
    given = seeds if isinstance(seeds, Iterable) else range(whole_number("seeds", seeds, 1))
    chosen = list(islice(given, MOST_SEEDS + 1))
    if not 0 < len(chosen) <= MOST_SEEDS or len(set(chosen)) < len(chosen):
        raise ValueError(f"There must be from 1 to {MOST_SEEDS:,} seeds, all different.")
    return [whole_number("A seed", seed, minimum=0) for seed in chosen]


def _epoch_ends(epochs: int, steps_per_epoch: int, every: int | str | None) -> list[int]:
    """Inside an epoch the schemes' noise has not cancelled, and would hide their drift."""
    if steps_per_epoch < 2:
        raise ValueError(
            "One batch holds all the examples, so shuffling changes nothing. Lower the batch size."
        )
    if every is None:
        gap = math.ceil(epochs / MEASUREMENTS)
    elif every == "epoch":
        gap = 1
    else:
        gap = math.ceil(whole_number("every", every, minimum=1) / steps_per_epoch)
    return [epoch * steps_per_epoch for epoch in (*range(gap, epochs, gap), epochs)]


def _try_twins(problem: Problem, twins: Sequence[Twin]) -> None:
    """Take one step of each twin, so that none fails after the others have been paid for."""
    needy = [twin.name for twin in twins if twin.plain_sgd]
    update = read_update(problem.optimizer(), problem.learner.weights, problem.objective.theta)
    if needy and (update is None or update.kind != "plain" or update.weight_decay):
        raise ValueError(
            f"The control {needy[0]} is defined for SGD with no momentum and no weight decay. "
            "Leave it out, or use that optimizer."
        )
    with untouched(problem.objective.device):
        for twin in twins:
            twin_loop(problem, twin, seed=0)[0].advance(1)


def _description(problem: Problem) -> dict[str, Any]:
    """Enough to notice that a resumed comparison has another loss or update rule."""
    loss_fn, optimizer = problem.learner.program.loss_fn, problem.optimizer()
    scheduler = problem.scheduler(optimizer) if problem.scheduler else None
    return {
        "loss": getattr(loss_fn, "__name__", type(loss_fn).__name__),
        "optimizer": type(optimizer).__name__,
        "optimizer_options": optimizer.defaults,
        "schedule": type(scheduler).__name__ if scheduler else "constant",
    }


def _callbacks(twin: Twin, problem: Problem) -> list[Callback]:
    """The criteria are about SGD and GD, and would mislead on a control."""
    criteria = [BreakEvenDetector()] if twin is GD or twin.name == twin.scheme.name else []
    fisher = [FisherTrace()] if problem.objective.has_fisher else []
    return [HessianEigenvalues(k=2), *fisher, *criteria]


def _cost(problem: Problem, jobs: Sequence[tuple[Twin, int]], steps: Sequence[int]) -> str:
    k = problem.steps_per_epoch
    on_all = sum(twin.full_batch for twin, _ in jobs)
    total = sum(twin.passes * (k if twin.full_batch else 1) for twin, _ in jobs)
    controls = f", as does each of {on_all - 1} runs of controls" if on_all > 1 else ""
    return (
        f"{len(jobs)} runs of {steps[-1]:,} steps, each measured {len(steps) + 1} times. The GD "
        f"twin takes all {problem.n:,} examples at every step, so it costs k = {k} times as much "
        f"as an SGD twin{controls}. In all, training costs about {total:,} SGD runs."
    )
