"""The kinds of twin."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sgd_dynamics.callbacks import Callback
from sgd_dynamics.experiments.analysis.groups import GD_TWIN
from sgd_dynamics.experiments.comparison import gradients
from sgd_dynamics.experiments.comparison.learner import Learner
from sgd_dynamics.experiments.comparison.problem import Problem
from sgd_dynamics.experiments.loop import Loop, backpropagate
from sgd_dynamics.samplers import EpochSampler, Incremental, RandomReshuffle, WithReplacement
from sgd_dynamics.theory.fluctuations import is_plain_mean
from sgd_dynamics.theory.schemes import has_known_noise


@dataclass(frozen=True)
class Twin:
    """One way to train. `backward` makes the loop's function of that name from problem and seed.

    A `full_batch` twin uses every example at every step. One that is not `seeded` runs once.
    `passes` is about how many gradients of its examples one step costs. `options` are stored with
    its runs. `plain_sgd` says that it is defined for no other optimizer, `notes` gives its caveats
    for a problem, and `callbacks` what it measures of its own `backward`.
    """

    name: str
    backward: Callable[[Problem, int], gradients.Backward] = lambda problem, seed: backpropagate
    scheme: type[EpochSampler] = RandomReshuffle
    full_batch: bool = False
    seeded: bool = True
    passes: int = 1
    options: Mapping[str, Any] = field(default_factory=dict)
    plain_sgd: bool = False
    notes: Callable[[Problem], Sequence[str]] = lambda problem: ()
    callbacks: Callable[[Any], Sequence[Callback]] = lambda backward: ()


GD = Twin(
    GD_TWIN, lambda problem, _: gradients.full_gradient(problem), full_batch=True, seeded=False
)


def scheme_twin(scheme: type[EpochSampler]) -> Twin:
    return Twin(scheme.name, scheme=scheme, seeded=scheme is not Incremental)


def control_twins(
    schemes: Sequence[type[EpochSampler]], label_noise: float, fisher_penalty: float | None
) -> dict[str, list[Twin]]:
    """The twins of each control, or none where it has no scheme to follow.

    Epoched noise has one for each uniform shuffle compared. The noise flow follows random
    reshuffling, unless that is not compared and another scheme with known noise is.
    """
    on_all = partial(Twin, full_batch=True)

    def noisy(name: str, scheme: type[EpochSampler]) -> Twin:
        return on_all(name, lambda problem, seed: gradients.noisy_gradient(problem, scheme, seed))

    plain = partial(on_all, plain_sgd=True)
    known = [scheme for scheme in schemes if has_known_noise(scheme)]
    followed = known[0] if known and RandomReshuffle not in known else RandomReshuffle
    singles = [
        plain("gradient-flow", lambda p, _: gradients.gradient_flow(p), seeded=False, passes=8),
        plain(
            "central-flow",
            lambda problem, seed: gradients.FlowGradient(problem, None, seed),
            seeded=False,
            passes=30,
            notes=_flow_notes,
            callbacks=lambda backward: [backward.predictions],
        ),
        plain(
            "noise-flow",
            lambda problem, seed: gradients.FlowGradient(problem, followed, seed),
            passes=6,
            options={"follows": followed.name},
            notes=partial(_flow_notes, scheme=followed),
        ),
        noisy("gaussian-noise", WithReplacement),
        on_all(
            "label-noise",
            lambda problem, _: gradients.label_noise_gradient(problem, label_noise),
            options={"label_noise": label_noise},
        ),
        plain("regularizer", lambda p, _: gradients.regularized_gradient(p), passes=4),
        Twin(
            "fisher-penalty",
            lambda problem, _: gradients.fisher_penalty_gradient(problem, fisher_penalty),
            passes=4,
            options={"fisher_penalty": fisher_penalty},
        ),
    ]
    shuffles = [s for s in schemes if s.uniform and s not in (WithReplacement, Incremental)]
    epoched = [noisy(f"epoched-{scheme.name}", scheme) for scheme in shuffles]
    return {twin.name: [twin] for twin in singles} | {"epoched-noise": epoched}


def _flow_notes(problem: Problem, scheme: type[EpochSampler] | None = None) -> list[str]:
    objective = problem.objective
    notes = [objective.flaw] if objective.flaw else []
    if kinks := ", ".join(objective.kinks):
        notes.append(f"The flows assume a smooth network, and cannot feel its kinks ({kinks}).")
    if scheme is not None:
        notes.append(f"noise-flow predicts the mean path of {scheme.name}.")
        if objective.noisy or not is_plain_mean(objective):
            notes.append(
                "noise-flow assumes that each example has a fixed loss of its own. Here that loss "
                "depends on its batch or on noise, so the prediction is outside the theory."
            )
    return notes


def twin_loop(problem: Problem, twin: Twin, seed: int) -> tuple[Loop, Learner]:
    """A loop on a fresh copy of the model and loss. A full-batch twin takes all examples."""
    problem = problem.for_twin()
    optimizer = problem.optimizer()
    loop = Loop(
        model=problem.learner.model,
        optimizer=optimizer,
        sampler=twin.scheme(problem.n, seed=seed, rank=0, world_size=1),
        batch_size=problem.batch_size,
        batch_loss=lambda indices: problem.learner.loss(problem.batch(indices)),
        scheduler=problem.scheduler(optimizer) if problem.scheduler else None,
        backward=twin.backward(problem, seed),
    )
    return loop, problem.learner
