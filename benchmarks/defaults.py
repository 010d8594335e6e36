"""A default measurement along whole runs: its cost, its errors, and how honest they are."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import torch

import sgd_dynamics as sgd
from benchmarks.runs import Trained
from benchmarks.timing import once, race
from benchmarks.truth import whole_set_values
from benchmarks.workloads import BATCH_SIZE
from sgd_dynamics.tracker import steps
from sgd_dynamics.tracker.follower import Follower

UNIT_BATCH, SEEDS = 128, 3
REFERENCE_ERROR = {"fisher/trace": 0.01}  # relative; 0.002 for the others


class Outcome(NamedTuple):
    """One measurement. `errors` are relative, and `covered` is within two standard errors."""

    model: str
    stage: int
    cost: float
    errors: dict[str, float]
    covered: dict[str, bool]


def example_gradient(run: Trained) -> float:
    """Seconds for a plain training gradient, over its batch size."""

    def gradient() -> None:
        run.model.zero_grad()
        run.course.loss(run.model(run.x[:UNIT_BATCH]), run.y[:UNIT_BATCH]).backward()

    (timed,) = race({"gradients": lambda: [gradient() for _ in range(4)]}).values()
    return timed.seconds / (4 * UNIT_BATCH)


def measurements(run: Trained, seed: int, **options: object) -> list[tuple[float, dict]]:
    """The seconds and the record at each stage, by one tracker whose steps jump between them."""
    seconds, measure, stages = [], Follower.measure, range(len(run.stages))

    def timed(*args: object, **kwargs: object) -> object:
        seconds.append(once(lambda: measure(*args, **kwargs)))
        return seconds[-1].result

    run.load(0)
    landing = run.optimizer.register_step_post_hook(lambda *_: run.load(stage))
    options = {"batch_size": BATCH_SIZE, "every": [s + 1 for s in stages[1:]], **options}
    data, sampler = (run.x, run.y), sgd.RandomReshuffle(len(run.x))
    with (
        mock.patch.object(Follower, "measure", timed),
        # It would take each jump for a projection after the step before, and measure that again.
        mock.patch.object(Follower, "_measure_if_adjusted"),
        mock.patch.object(steps, "_move"),  # The jump comes before the tracker's own hook.
        sgd.track(
            run.model,
            run.optimizer,
            run.course.loss,
            data,
            seed=seed,
            sampler=sampler,
            check_loop=False,
            **options,
        ),
    ):
        for stage in stages:
            if stage:
                _step_back(run, stage)
            run.optimizer.step()
    landing.remove()
    return [(each.seconds, each.result) for each in seconds]


def _step_back(run: Trained, stage: int) -> None:
    """To where a step might have come from, so that the step probe has one to follow."""
    run.load(stage)
    run.model.zero_grad()
    run.course.loss(run.model(run.x[:BATCH_SIZE]), run.y[:BATCH_SIZE]).backward()
    with torch.no_grad():
        for weight in run.model.parameters():
            weight.add_(weight.grad, alpha=run.optimizer.param_groups[0]["lr"])


def outcomes(run: Trained, seeds: int = SEEDS) -> Iterator[Outcome]:
    truths = [whole_set_values(run, stage) for stage in range(len(run.stages))]
    for seed in range(seeds):
        unit = example_gradient(run)
        for stage, (seconds, record) in enumerate(measurements(run, seed)):
            errors, covered = {}, {}
            for key in truths[stage].keys() & record.keys():
                truth, stderr = truths[stage][key], record.get(f"{key}_stderr", 0.0)
                errors[key] = record[key] / truth - 1
                allowed = 2 * math.hypot(stderr / truth, REFERENCE_ERROR.get(key, 0.002))
                covered[key] = abs(errors[key]) <= allowed
            yield Outcome(run.name, stage, seconds / unit, errors, covered)


def summary(name: str, found: list[Outcome]) -> str:
    """A row of the table."""
    errors = [
        statistics.fmean(each.errors[key] ** 2 for each in found) ** 0.5
        for key in ("hessian/lambda_1", "stability/sharpness", "fisher/trace", "covariance/trace")
    ]
    covered = statistics.fmean(flag for each in found for flag in each.covered.values())
    cost = statistics.fmean(each.cost for each in found)
    cells = [f"{round(cost, -2):,.0f}", *(f"{error:.1%}" for error in errors), f"{covered:.0%}"]
    return f"| {name} | {' | '.join(cells)} |"


def coverage(found: list[Outcome]) -> Iterator[str]:
    """For each key, in all and by stage, with its root mean square error."""
    flags, errors = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for each in found:
        for key, flag in each.covered.items():
            flags[key][each.stage].append(flag)
            errors[key].append(each.errors[key] ** 2)
    for key, stages in sorted(flags.items()):
        everything = [flag for stage in stages.values() for flag in stage]
        shares = ", ".join(f"{statistics.fmean(stage):.0%}" for stage in stages.values())
        share, error = statistics.fmean(everything), statistics.fmean(errors[key]) ** 0.5
        yield f"{key}: {share:.0%} of {len(everything)} ({shares}); off by {error:.1%}"


def lines(runs: Iterator[Trained]) -> Iterator[str]:
    yield "| Model | Example-gradients | λ₁ | Sharpness | Fisher trace | tr C | Covered |"
    yield "|---|---|---|---|---|---|---|"
    found = []
    for run in runs:
        found += (own := list(outcomes(run)))
        yield summary(run.name, own)
    yield summary("All", found)
    yield from coverage(found)
