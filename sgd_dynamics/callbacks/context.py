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
from sgd_dynamics.estimation.parts import PARTS, with_subset_error
from sgd_dynamics.linalg import Eigenpairs, Estimate
from sgd_dynamics.objective import Objective
from sgd_dynamics.stability import Setting, Update, batch_variance_factor

T = TypeVar("T")
VectorTol = float | Sequence[float] | None
MATRICES = ("hessian", "fisher", "empirical_fisher", "covariance", "preconditioned_hessian")
START = "start/"  # With a matrix's name, the key of its last eigenvectors in the state.
# A subset's own error in a trace is about this large, so more probes would buy nothing.
SUBSET_TRACE_TOL = 0.03
# The traces of these two come from the same backward passes.
_MOMENTS = ("empirical_fisher", "covariance")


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

    `objective` is the loss that training descends, on the measured examples. `update` is the
    optimizer's rule at the latest step, or None if none is known. `records` are the earlier
    measurements. `state` lives on between measurements and goes into the tracker's `state_dict`,
    so a callback keeps its memory there, as tensors and plain values. `draws` tells whether
    figures are shown anywhere.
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
    _shared: dict[Hashable, Any] = field(default_factory=dict, init=False)
    _demands: dict[str, _Demand] = field(default_factory=dict, init=False)
    _solved: dict[str, tuple[_Demand, Eigenpairs]] = field(default_factory=dict, init=False)
    _curvatures: dict[str, dict[tuple[int, int], Tensor]] = field(default_factory=dict, init=False)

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

    # The loss and its gradients

    def basics(self) -> dict[str, Any]:
        """The values that every record holds."""
        norm = self.gradient.norm()  # First, since it keeps the graphs that the loss reads.
        return {"probe/loss": self.loss, "probe/gradient_norm": norm}

    @cached_property
    def loss(self) -> float:
        return float(self.objective.loss())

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
        before = [self.weights_before[p].reshape(-1) for p in self.objective.parameters.values()]
        return theta - torch.cat(before).to(theta)

    # The error of measuring on a subset

    @property
    def subset_factor(self) -> float:
        """f = (n − m)/(m(n − 1)), which is 0 when all examples are measured."""
        return batch_variance_factor(self.setting.n, self.objective.n)

    def stderr(self, per_example: Tensor) -> float:
        """The standard error of the mean of (m,) values, as an estimate of their mean over n."""
        if not self.subset_factor:
            return 0.0
        if len(per_example) < 2:
            return math.nan
        return math.sqrt(self.variance(per_example) * self.subset_factor)

    def variance(self, per_example: Tensor) -> float:
        """An unbiased estimate of the variance over all n examples, from (m,) values."""
        return float(per_example.double().var(correction=0)) / max(1 - self.subset_factor, 1e-12)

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
        if self.update is None:
            raise ValueError(f"No update rule is known for {self.setting.optimizer}.")
        ones = torch.ones_like(self.objective.theta)
        scale = ones if self.update.scale is None else self.update.scale
        return self.hessian.scaled(scale, ones * self.update.weight_decay)

    def request(self, name: str, k: int, vector_tol: VectorTol = None) -> None:
        """Say what `top` will be asked, so that one solve serves every callback.

        The tracker first calls `callback.announce(context)` wherever it exists, for this purpose.
        """
        self._demands[name] = self._demands.get(name, _Demand()).joined(k, vector_tol)

    def top(self, name: str, k: int, vector_tol: VectorTol = None) -> Eigenpairs:
        """The top eigenpairs of the matrix with this name, started from the last measurement's."""
        self.request(name, k, vector_tol)
        demand = self._demands[name]
        if name not in self._solved or self._solved[name][0] != demand:
            matrix, start = self._matrix(name), self.state.get(START + name)
            if start is not None and len(start) != self.objective.dim:
                start = None  # Layers were frozen or thawed.
            pairs = matrix.top(demand.k, start=start, vector_tol=demand.angles or None)
            self.state[START + name] = pairs.vectors
            self._solved[name], self._curvatures[name] = (demand, pairs), {}
        pairs = self._solved[name][1]
        return replace(
            pairs,
            values=pairs.values[:k],
            vectors=pairs.vectors[:, :k],
            residuals=pairs.residuals[:k],
        )

    def directions(self, name: str, k: int) -> Tensor:
        """`top`'s vectors as moves of the weights, (d, k): Sv for the preconditioned Hessian."""
        vectors = self.top(name, k).vectors
        if name != "preconditioned_hessian" or self.update is None or self.update.scale is None:
            return vectors
        return self.update.scale[:, None] * vectors

    def curvatures(self, name: str, pairs: Sequence[tuple[int, int]]) -> list[Tensor]:
        """v_iᵀH_z v_j over the examples, (m,), for each pair (i, j) of `directions`, from 0."""
        vectors = self.directions(name, 1 + max(map(max, pairs)))
        known = self._curvatures[name]
        if missing := [pair for pair in pairs if pair not in known]:
            rows, columns = map(list, zip(*missing, strict=True))
            values = self.objective.curvatures(vectors[:, rows], vectors[:, columns])
            known.update(zip(missing, values.T, strict=True))
        return [known[pair] for pair in pairs]

    def eigenvalue_stderrs(self, name: str, k: int) -> list[float]:
        """For the top k of either Hessian: the spread of vᵀH_z v over examples, times √f.

        They are NaN, for unknown, on a subset under a loss that has no term for each example.
        """
        k = min(k, self.objective.dim)
        if not self.subset_factor:
            return [0.0] * k
        if not self.objective.separable:
            return [math.nan] * k
        return [self.stderr(terms) for terms in self.curvatures(name, [(i, i) for i in range(k)])]

    def trace(self, name: str) -> Estimate:
        """A trace, whose standard error includes the subset's."""
        return self.shared(("trace", name), lambda: self._trace(name))

    def _trace(self, name: str) -> Estimate:
        matrix = self._matrix(name)
        if not self.subset_factor:
            return matrix.trace()
        trace = matrix.trace(SUBSET_TRACE_TOL)
        if not self.objective.separable:
            return Estimate(trace.value, math.nan)
        terms = matrix.trace_terms(SUBSET_TRACE_TOL) if hasattr(matrix, "trace_terms") else None
        if terms is not None:
            return Estimate(trace.value, math.hypot(trace.stderr, self.stderr(terms)))
        names = _MOMENTS if name in _MOMENTS else (name,)
        return self.shared(("traces by parts", names), lambda: self._traces_by_parts(names))[name]

    def _traces_by_parts(self, names: Sequence[str]) -> dict[str, Estimate]:
        """For traces whose terms are known neither by example nor for enough chunks."""

        def on_part(objective: Objective) -> dict[str, Estimate]:
            part, tol = replace(self, objective=objective), SUBSET_TRACE_TOL * math.sqrt(PARTS)
            return {name: part._matrix(name).trace(tol) for name in names}

        whole = {name: self._matrix(name).trace(SUBSET_TRACE_TOL) for name in names}
        return with_subset_error(self.objective, self.subset_factor, whole, on_part)

    def _matrix(self, name: str) -> Any:
        if name not in MATRICES:
            raise ValueError(f"There is no matrix {name!r}. Choose from {', '.join(MATRICES)}.")
        return getattr(self, name)


Callback = Callable[[Context], Mapping[str, Any] | None]
