"""What a callback is given: the model at one step, and the work that all callbacks share."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sgd_dynamics.curvature import EmpiricalFisher, Fisher, GradientCovariance, Hessian
from sgd_dynamics.estimation.drawn import DrawnSamples
from sgd_dynamics.estimation.estimator import MATRICES, Estimator, Spectrum, Subject
from sgd_dynamics.estimation.fixed import FixedSubset
from sgd_dynamics.estimation.pairs import worth_drawing
from sgd_dynamics.estimation.round_traces import RoundTraces
from sgd_dynamics.estimation.sample import uniform_design
from sgd_dynamics.linalg import Eigenpairs, Estimate
from sgd_dynamics.linalg.shards import local
from sgd_dynamics.objective import Objective
from sgd_dynamics.objective.data.examples import ENDLESS
from sgd_dynamics.objective.sharded.objective import ShardedObjective
from sgd_dynamics.seeds import derive_seed
from sgd_dynamics.stability import Setting, Update

T = TypeVar("T")
VectorTol = float | Sequence[float] | None
START = "start/"  # With a matrix's name, the key of the sum of its last eigenvectors in the state.


class _Demand(NamedTuple):
    """How many eigenpairs are wanted, and to what angle each leading vector."""

    k: int = 0
    angles: tuple[float, ...] = ()

    def joined(self, k: int, vector_tol: VectorTol) -> "_Demand":
        angles = [vector_tol] * k if isinstance(vector_tol, float | int) else vector_tol or ()
        pairs = zip_longest(self.angles, angles, fillvalue=math.inf)
        return _Demand(max(self.k, k), tuple(min(pair) for pair in pairs))


@dataclass(eq=False)
class Context:
    """One measurement. Whatever it computes is kept for the other callbacks of the same step.

    `objective` is the loss that training descends, on a fixed uniform sample. With an `accuracy`,
    `top` and `trace` come from weighted samples instead, which are drawn anew at each step.
    `update` is the optimizer's rule at the latest step, or None if none is known. `records` are the
    earlier measurements. `state` lives on between measurements and goes into the tracker's
    `state_dict`, so a callback keeps its memory there, as tensors and plain values. `draws` tells
    whether figures are shown anywhere. `lone_loss` is the part of the last epoch's mean loss that
    lay in a few batches.
    """

    step: int
    epoch: float
    lr: float
    setting: Setting
    model: nn.Module
    optimizer: Optimizer
    objective: Objective
    update: Update | None
    records: Sequence[Mapping[str, Any]]
    state: dict[str, Any]
    draws: bool
    weights_before: Mapping[Tensor, Tensor] | None
    objective_on: Callable[[int], Objective]
    accuracy: float | None = None
    seed: int = 0
    advance: Callable[[float, str], None] = lambda work, note: None
    lone_loss: float = 0.0
    _shared: dict[Hashable, Any] = field(default_factory=dict, init=False)
    _demands: dict[str, _Demand] = field(default_factory=dict, init=False)
    _solved: dict[str, tuple[_Demand, Spectrum]] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"Context(step={self.step}, examples={self.objective.n})"

    def shared(self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, once for each key at this step."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def enlarged(self, limit: int) -> "Context":
        """This step on up to `limit` examples. Its solves start from the ones done here."""
        return replace(self, objective=self.objective_on(limit), state=dict(self.state))

    # Which examples stand for the training set

    @property
    def population(self) -> int:
        """How many examples the values are estimates for: no end of them under augmentation."""
        return ENDLESS if self.objective.examples.augmented else self.setting.n

    @cached_property
    def sampled(self) -> bool:
        """Whether `top` and `trace` come from weighted samples, and not from `objective`."""
        if self.accuracy is None or not self.setting.fresh:
            return False
        return worth_drawing(self.objective, self.setting.n, self.accuracy)

    @property
    def uniform(self) -> "Context":
        """This step with `top` and `trace` taken on `objective`."""
        return (
            self.shared("uniform", lambda: replace(self, accuracy=None)) if self.sampled else self
        )

    @cached_property
    def estimator(self) -> Estimator:
        seed, advance = derive_seed(self.seed, self.step), self.advance
        if not self.sampled or self.accuracy is None:
            return FixedSubset(self.objective, self.population, seed)
        return DrawnSamples(
            self.objective,
            self.objective_on,
            self.population,
            accuracy=self.accuracy,
            seed=seed,
            state=self.state,
            report=lambda note: advance(0, note),
            lone_loss=self.lone_loss,
        )

    # The loss and its gradients

    def basics(self) -> dict[str, Any]:
        """The values that every record holds."""
        return self.estimator.basics()

    @property
    def loss(self) -> float:
        return self.estimator.loss

    @cached_property
    def gradient(self) -> Tensor:
        return self.objective.gradient()

    @cached_property
    def gradient_norms(self) -> Tensor | None:
        """‖g_z‖² for each example and parameter, or None where they are not affordable."""
        return self.objective.gradient_norms()

    @cached_property
    def last_update(self) -> Tensor | None:
        """What the latest step added to the weights, (d,). None at a step off the grid."""
        if self.weights_before is None:
            return None
        theta = self.objective.theta
        before = [local(self.weights_before[p]) for p in self.objective.parameters.values()]
        return theta - torch.cat([weight.reshape(-1) for weight in before]).to(theta)

    # The error of measuring on a subset

    @property
    def subset_factor(self) -> float:
        """f = (n − m)/(m(n − 1)) for `objective`: 0 on all examples, and 1/m under drawn noise."""
        return uniform_design(self.objective, self.population).factor

    def stderr(self, per_example: Tensor) -> float:
        """The standard error of the mean of `objective`'s (m,) values, as that over all n."""
        return uniform_design(self.objective, self.population).stderr(per_example)

    # The matrices

    @cached_property
    def hessian(self) -> Hessian:
        return Hessian(self.objective)

    @cached_property
    def fisher(self) -> Fisher:
        return Fisher(self.objective)

    @cached_property
    def empirical_fisher(self) -> EmpiricalFisher:
        return EmpiricalFisher(self.objective)

    @cached_property
    def covariance(self) -> GradientCovariance:
        return GradientCovariance(self.objective)

    @cached_property
    def preconditioned_hessian(self) -> Any:
        """S(H + W)S, with the optimizer's scale and coupled weight decay."""
        return self._subject("preconditioned_hessian").matrix(self.objective)

    def request(self, name: str, k: int, vector_tol: VectorTol = None) -> None:
        """Say what `top` will be asked, so that one solve serves every callback.

        The tracker first calls `callback.announce(context)` wherever it exists, for this purpose.
        """
        context = self._solving(vector_tol)
        context._demands[name] = context._demands.get(name, _Demand()).joined(k, vector_tol)

    def top(self, name: str, k: int, vector_tol: VectorTol = None) -> Eigenpairs:
        """The top eigenpairs of the matrix with this name, started from the last measurement's.

        With `vector_tol`, they are those of `objective`'s matrix, to that angle.
        """
        pairs = self.spectrum(name, k, vector_tol).pairs
        return replace(
            pairs,
            values=pairs.values[:k],
            vectors=pairs.vectors[:, :k],
            residuals=pairs.residuals[:k],
        )

    def spectrum(self, name: str, k: int, vector_tol: VectorTol = None) -> Spectrum:
        """At least `top`'s eigenpairs, with their standard errors."""
        if (context := self._solving(vector_tol)) is not self:
            return context.spectrum(name, k, vector_tol)
        self.request(name, k, vector_tol)
        demand = self._demands[name]
        if name not in self._solved or self._solved[name][0] != demand:
            subject, start = self._subject(name), self.state.get(START + name)
            if start is not None and len(start) != self.objective.dim:
                start = None  # Layers were frozen or thawed.
            spectrum = self.estimator.spectrum(subject, demand.k, start, demand.angles)
            self.state[START + name] = spectrum.pairs.vectors.sum(1, keepdim=True)
            self._solved[name] = demand, spectrum
        return self._solved[name][1]

    def bottom(self, start: Tensor | None = None, **tolerances: Any) -> Spectrum:
        """The smallest eigenpair of `objective`'s Hessian, with its standard error."""
        return FixedSubset(self.objective, self.population, self.seed).bottom(start, **tolerances)

    def trace(self, name: str) -> Estimate:
        """A trace, whose standard error includes the sample's."""
        return self.shared(("trace", name), lambda: self._tracer.trace(self._subject(name)))

    @cached_property
    def _tracer(self) -> Estimator | RoundTraces:
        if not isinstance(self.objective, ShardedObjective):
            return self.estimator
        accuracy = self.accuracy if self.setting.fresh else None
        seed = derive_seed(self.seed, self.step)
        return RoundTraces(self.objective, self.objective_on, self.population, accuracy, seed)

    def _solving(self, vector_tol: VectorTol) -> "Context":
        return self.uniform if vector_tol else self

    def _subject(self, name: str) -> Subject:
        if name not in MATRICES:
            raise ValueError(f"There is no matrix {name!r}. Choose from {', '.join(MATRICES)}.")
        if name != "preconditioned_hessian":
            return Subject(name)
        if self.update is None:
            raise ValueError(f"No update rule is known for {self.setting.optimizer}.")
        ones = torch.ones_like(self.objective.theta)
        scale = ones if self.update.scale is None else self.update.scale
        return Subject(name, scale, ones * self.update.weight_decay)


Callback = Callable[[Context], Mapping[str, Any] | None]
