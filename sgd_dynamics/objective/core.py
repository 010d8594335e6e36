"""The training loss as a function of the parameters."""

import functools
import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from sgd_dynamics.linalg import Eigenpairs
from sgd_dynamics.linalg.differences import DIFFERENCE_TOL, Differences
from sgd_dynamics.linalg.shards import WHOLE, Shards
from sgd_dynamics.objective.autograd import Gradients, NoDerivative, pull
from sgd_dynamics.objective.chunking.chunks import Chunks, default_memory
from sgd_dynamics.objective.chunking.derivative_check import Derivatives, check_derivatives
from sgd_dynamics.objective.chunking.graph import NOT_ATTRIBUTABLE, Graph
from sgd_dynamics.objective.chunking.ranks import require_same_on_all_ranks
from sgd_dynamics.objective.chunking.regrouping import DrawnChunks, may_regroup
from sgd_dynamics.objective.chunking.steps import pass_loss, step_curvatures
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.examples import Examples
from sgd_dynamics.objective.data.trees import map_tensors
from sgd_dynamics.objective.forward_only import ForwardLoss
from sgd_dynamics.objective.isolation import untouched
from sgd_dynamics.objective.layers.rewrites import Rewrites
from sgd_dynamics.objective.model.calling import Forward, LossFn
from sgd_dynamics.objective.model.copying import dumps
from sgd_dynamics.objective.model.parameters import Selection, select_parameters
from sgd_dynamics.objective.model.snapshot import Snapshot
from sgd_dynamics.objective.model.survey import Survey, survey
from sgd_dynamics.objective.per_example.norms import EXACT_PASSES, Norms
from sgd_dynamics.objective.per_example.splitting import PerExample
from sgd_dynamics.objective.per_example.stored_gradients import StoredGradients
from sgd_dynamics.torch_private import outside_transforms

P = ParamSpec("P")
R = TypeVar("R")


def _isolated(
    method: Callable[Concatenate["Objective", P], R],
) -> Callable[Concatenate["Objective", P], R]:
    @functools.wraps(method)
    def wrapper(self: "Objective", /, *args: P.args, **kwargs: P.kwargs) -> R:
        with untouched(self.device):
            return method(self, *args, **kwargs)

    return wrapper


class Objective:
    """`loss_fn` over all of `data`, on a private copy of the model as it is now.

    A mean or a sum over examples is taken over all of them, and any other loss is averaged over
    batches. It is the mean of the examples' losses ℓ_z, whose gradients are g_z and Hessians H_z.
    Vectors are flat over the measured parameters, (d,) or (d, m). Training on does not change an
    objective, and no method changes the model or a random stream.

    Args:
        loss_fn: (output, target) -> loss, or None if the model returns its loss or a dict of them.
        data: a Dataset, a DataLoader, a tuple of tensors (x, y) or a list of batches.
        forward: (model, batch) -> (output, target), if a batch is not a pair for model(x) and y.
        parameters: tensors, names, module names or patterns such as "*.weight". Default: all.
        batch_size: for batch norm and such losses. Default: the loader's, else all the data.
        dropout: keep it on, with one fixed draw of its masks. Other noise always is.
        memory: bytes for graphs and per-example gradients. Less is only slower. Default: 4 GiB,
            or a quarter of a GPU's memory.
        modes: each module's `training` flag, in place of the present ones.
        distributed: share the work among the ranks, which must all make the same calls.
        per_batch: average over the batches whatever the loss, as training does.
        outside: trained tensors that are not in the model, to be measured after its own.
        like: an earlier objective of this model, whose checks are kept if they still apply.
    """

    sharded = False
    _survey: Survey

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        data: Any,
        *,
        forward: Forward | None = None,
        parameters: Selection = None,
        batch_size: int | None = None,
        dropout: bool = False,
        memory: float | None = None,
        modes: tuple[bool, ...] | None = None,
        distributed: bool = False,
        per_batch: bool = False,
        outside: Iterable[Tensor] = (),
        like: "Objective | None" = None,
    ) -> None:
        if memory is not None and not (isinstance(memory, int | float) and memory > 0):
            raise ValueError(f"memory must be a positive number of bytes, not {memory!r}.")
        self._distributed, self._per_batch, self.factor = distributed, per_batch, 1.0
        self._cut: Callable[[], Chunks] | None = None  # for examples drawn from another objective
        with untouched():
            snapshot = Snapshot(model, loss_fn, forward, parameters, modes, dropout, outside)
        self._memory = int(memory or default_memory(snapshot.device, distributed))
        with untouched(snapshot.device):
            self.examples = Examples.read(data, batch_size=batch_size)
            self._survey = survey(snapshot, self.examples, like._survey if like else None)
            self._snapshot = snapshot.replaced(modes=self._survey.modes)
            if distributed:
                require_same_on_all_ranks(self.examples, self._snapshot)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (dumps(vars(self._with())),)

    # What it is

    @property
    def theta(self) -> Tensor:
        return self._snapshot.theta.clone()

    @property
    def n(self) -> int:
        return len(self.examples)

    @property
    def dim(self) -> int:
        return len(self._snapshot.theta)

    @property
    def shards(self) -> Shards:
        """Which part of each vector this rank holds: all of it, unless the model is sharded."""
        return WHOLE

    @property
    def dtype(self) -> torch.dtype:
        return self._snapshot.dtype

    @property
    def device(self) -> torch.device:
        return self._snapshot.device

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The model's own measured parameters."""
        return self._snapshot.parameters

    @property
    def slices(self) -> dict[str, slice]:
        """Where each parameter lies in a flat vector."""
        slices, start = {}, 0
        for name, parameter in self.parameters.items():
            slices[name] = slice(start, start + parameter.numel())
            start += parameter.numel()
        return slices

    def select(self, selection: Selection) -> list[str]:
        """The names of the measured parameters that `parameters=selection` would choose."""
        chosen = select_parameters(self._snapshot.trainable, selection)
        return [name for name in self.parameters if name in chosen]

    @property
    def kinks(self) -> tuple[str, ...]:
        """The names of the operations that are not smooth."""
        return tuple(sorted(self._survey.kinks))

    @cached_property
    @_isolated
    def interacting(self) -> bool:
        """Whether an example's output depends on its batch, as under training-mode batch norm."""
        return self.chunks.interacting

    @property
    def modes(self) -> tuple[bool, ...]:
        """Whether each module is measured in training mode."""
        return self._snapshot.modes

    @property
    def noisy(self) -> bool:
        """Whether it rests on one draw of the model's or the loss's noise."""
        return self._survey.noisy

    @property
    def first_draw(self) -> int:
        """The number of the draw of noise that its first pass takes."""
        return self._snapshot.first_draw

    @property
    def by_differences(self) -> bool:
        """Whether Hessian products are differences of gradients, as autograd has none."""
        return self._derivatives.missing is not None

    @cached_property
    @_isolated
    def flaw(self) -> str | None:
        """Why the Hessian's products are not the derivative of the gradient, or None."""
        if self._derivatives.flaw or not self.by_differences:
            return self._derivatives.flaw
        if (error := self._differences.error) > DIFFERENCE_TOL:
            return f"Hessian products are differences of gradients, uncertain by {error:.1%}."
        return None

    @cached_property
    @_isolated
    def has_fisher(self) -> bool:
        """Whether there are outputs before the loss, in which the Fisher matrix is defined."""
        return not (self.by_differences or self.chunks.probe.is_the_loss)

    @cached_property
    @_isolated
    def separable(self) -> bool:
        """Whether the loss is a mean or sum over examples, as per-example quantities need."""
        return self.chunks.separable and not self.by_differences

    @cached_property
    @_isolated
    def regroupable(self) -> bool:
        """Whether single examples may be drawn into new batches, as `weighted` does."""
        return self.separable and may_regroup(self.chunks, self.examples)

    @cached_property
    @_isolated
    def reduction(self) -> str:
        return "sum" if self.chunks.adds_up and not self._per_batch else "mean"

    # Relatives

    def _with(self, **changes: Any) -> "Objective":
        """A copy that holds none of the graphs."""
        other = object.__new__(type(self))
        kept = (k for k in vars(self) if not isinstance(getattr(Objective, k, 0), cached_property))
        vars(other).update({name: vars(self)[name] for name in kept})
        if changes.keys() - {"factor"}:
            other._cut = None
        vars(other).update(changes)
        return other

    def at(self, theta: Tensor) -> "Objective":
        """The same objective at other weights."""
        if theta.dim() != 1:
            raise ValueError(f"theta must have shape ({self.dim},), not {tuple(theta.shape)}.")
        with untouched(self.device):
            return self._with(_snapshot=self._snapshot.replaced(theta=self._rows(theta)[0].clone()))

    def double(self) -> "Objective":
        return self._with(_snapshot=self._snapshot.double())

    def precise(self) -> "Objective":
        """In float64, or as it is on a device that has none."""
        return self if self.device.type == "mps" else self.double()

    @_isolated
    def evaluating(self) -> "Objective":
        """With every module in evaluation mode."""
        snapshot = self._snapshot.replaced(modes=(False,) * len(self._snapshot.modes))
        return self._with(_snapshot=snapshot, _survey=survey(snapshot, self.examples))

    def subset(self, indices: Tensor) -> "Objective":
        """The objective of these examples alone."""
        return self._with(examples=self.examples.take(torch.as_tensor(indices).cpu()))

    def unfused(self) -> "Objective":
        """In plain operations, as ∇³L needs: the fused norms have only two derivatives in θ."""
        plain = replace(self._survey, rules=Rewrites)
        return self.shared("unfused", lambda: self._with(_survey=plain))

    def redrawn(self, draw: int) -> "Objective":
        """With other noise: its passes take the draws from this number on."""
        return self._with(_snapshot=self._snapshot.replaced(first_draw=draw))

    def rescaled(self, factor: float) -> "Objective":
        return self._with(factor=self.factor * factor)

    def part(self, examples: Examples, draw: int = 0) -> "Objective":
        """On other whole batches, which stand for all. `draw` numbers the first draw of noise."""
        arguments = self.chunks.arguments(examples, draw)
        cut = functools.partial(Chunks, *arguments, parent=self.chunks)
        factor = self.factor * (self.n / len(examples) if self.reduction == "sum" else 1)
        return self._with(examples=examples, _cut=cut, factor=factor)

    def weighted(
        self, examples: Examples, importance: Tensor, group: int | None = None, draw: int = 0
    ) -> "Objective":
        """On examples that were drawn singly, if it is `regroupable`; batch norm sees `group`.

        Its gradient, its matrices' products and their top eigenpairs weigh each example's term by
        `importance` (m,). Values by example are unweighted, and so is all else.
        """
        importance = importance.to(self.dtype).to(self.device)
        cut = functools.partial(DrawnChunks, self.chunks, examples, importance, group, draw)
        return self._with(examples=examples, _cut=cut)

    # Measurements

    def loss(self) -> Tensor:
        return self._loss.clone()

    def gradient(self, weights: Tensor | None = None) -> Tensor:
        """g, or mean_z w_z g_z for weights of shape (n,) or (n, m)."""
        return self._gradient.clone() if weights is None else self._weighted_gradient(weights)

    @_isolated
    def hessian_product(self, v: Tensor, weights: Tensor | None = None) -> Tensor:
        """H v, or mean_z w_z H_z v for weights of shape (n,)."""
        if self.by_differences and weights is None:
            rows = self._rows(v).to(self._differences.dtype)
            return self._columns(torch.stack(list(map(self._differences, rows))).to(self.dtype), v)
        vectors = self._directions(v)
        w = None if weights is None else self._example_weights(weights)[0]

        def products(graph: Graph, rows: slice) -> Iterator[Gradients]:
            pullback = None if w is None else graph.by_example().pull_back(w[rows])
            return (graph.hessian_product(vector, pullback) for vector in vectors)

        return self._columns(self.chunks.total(products, len(vectors)), v)

    @_isolated
    def fisher_product(self, v: Tensor) -> Tensor:
        vectors = self._directions(v)
        self._require_fisher()
        sums = self.chunks.total(lambda graph, _: map(graph.fisher_product, vectors), len(vectors))
        return self._columns(sums, v)

    @_isolated
    def slopes(self, v: Tensor) -> Tensor:
        """g_z·v for every example: (n,) or (n, m)."""
        if self._stored is not None:
            return self._columns(self._stored.slopes(self._rows(v)), v)
        vectors = self._directions(v)

        def slopes(graph: Graph, _: slice) -> Tensor:
            return torch.column_stack([graph.slopes(vector) for vector in vectors])

        return self._columns(self.chunks.per_example(slopes, len(vectors)).T, v)

    @_isolated
    def gram(self) -> Tensor | None:
        """g_z·g_y for every pair of examples, or None where that costs more than a solve."""
        gram = None if self._stored is None else self._stored.gram
        return None if gram is None else gram * self.factor**2

    @_isolated
    def curvatures(self, a: Tensor, b: Tensor) -> Tensor:
        """aᵀH_z b for every example: (n,) or (n, m). Two blocks are paired column by column."""
        chunks = self.per_example.chunks
        firsts, seconds = self._directions(a), self._directions(b)
        partners = [seconds] if a.dim() == 1 else [[second] for second in seconds]

        def curvatures(graph: Graph, _: slice) -> Tensor:
            pairs = zip(firsts, partners, strict=True)
            return torch.column_stack([row for pair in pairs for row in graph.curvatures(*pair)])

        return self._columns(chunks.per_example(curvatures, len(seconds)).T, b)

    @_isolated
    def gradient_norms(self) -> Tensor | None:
        """‖g_z‖² in each parameter, (n, parameters), or None where that takes too many passes."""
        norms = self.norms(fisher=False)
        return self.factor**2 * norms.exact() if norms.exact_passes <= EXACT_PASSES else None

    @_isolated
    def batch_curvatures(
        self, batch_size: int, shift: Tensor | None = None, limit: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """gᵀH_B g and ‖g‖², with g = g_B + shift, for the first `limit` consecutive batches B."""
        assert self.twice_differentiable
        groups = self.examples.groups(batch_size)
        groups = [group for group in groups if group.size == batch_size][:limit] or groups[:limit]
        curvature, norm = step_curvatures(self.chunks, groups, self.factor, shift)
        return curvature, norm

    def batch_loss(self, theta: Tensor, indices: Tensor) -> Tensor:
        """The loss that a step on these examples descends, scaled as the objective is.

        A pure function, so that torch.func can differentiate it and map over both arguments.
        """
        with outside_transforms(), untouched(self.device):  # the set-up is no part of the function
            snapshot, chunks, whole, _ = (
                self._snapshot,
                self.chunks,
                self._whole,
                self.chunks.adds_up,
            )
        with untouched(self.device):
            weights, parts = snapshot.weights(theta), enumerate(chunks.step(whole.take(indices)))
            terms = [
                self.factor * share * self._loss_of(weights, part.data, draw)
                for draw, (part, share) in parts
            ]
            return sum(terms[1:], terms[0])

    def forward_only(self) -> ForwardLoss:
        return ForwardLoss(self._snapshot, self.factor, self._survey.differentiates)

    @_isolated
    def batch_gradient(self, data: Any, draw: int = 0) -> Tensor:
        """The gradient (d,) of loss_fn on one collated batch, under that draw of the noise."""
        weights = self._snapshot.weights()
        loss = self._loss_of(weights, map_tensors(Tensor.clone, data), draw)
        return self._snapshot.flatten(pull([loss], [torch.ones_like(loss)], weights))

    def _loss_of(self, weights: list[Tensor], data: Any, draw: int) -> Tensor:
        return pass_loss(self._snapshot, weights, data, draw if self.noisy else None)

    @_isolated
    def outputs(self) -> list[tuple[Any, Any]]:
        """(output, target) for each chunk."""
        graphs = (self.chunks.graph(i, keep=False) for i in range(len(self.chunks.parts)))
        return [map_tensors(Tensor.detach, graph.result) for graph in graphs]

    # For the estimators in `curvature`, which work under `untouched` and multiply by `factor`

    @cached_property
    def chunks(self) -> Chunks:
        if self._cut:
            return self._cut()
        return Chunks(
            self._snapshot,
            self._survey,
            self.examples,
            self._memory,
            self._distributed,
            self._per_batch,
        )

    def batch_scale(self, batch: Batch) -> float:
        """What turns loss_fn on one of the examples' batches into a value of the objective."""
        return self.chunks.step(batch)[0][1]

    def confirmed(
        self, solve: Callable[[], Eigenpairs], product: Callable[[Tensor], Tensor]
    ) -> Eigenpairs:
        """`solve()`. Where products may need another step, `product` serves to check it."""
        return solve()

    @cached_property
    def per_example(self) -> PerExample:
        if not self.chunks.separable:
            raise ValueError(NOT_ATTRIBUTABLE)
        return PerExample(self.chunks)

    @cached_property
    def _stored(self) -> StoredGradients | None:
        return StoredGradients.collect(self.per_example)

    @_isolated
    def store_gradients(self) -> bool:
        """Keep the examples' gradients if they fit, so that one backward pass serves all uses."""
        return self._stored is not None

    def norms(self, fisher: bool) -> Norms:
        if fisher:
            self._require_fisher()
        norms = self.shared(("norms", fisher), lambda: Norms(self.per_example, fisher))
        if not fisher and norms.known is None and (stored := vars(self).get("_stored")):
            norms.known = stored.squared_norms()
        return norms

    def shared(self, key: Hashable, compute: Callable[[], R]) -> R:
        """`compute()`, once for each key on this objective."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    @cached_property
    def _shared(self) -> dict[Hashable, Any]:
        return {}

    @cached_property
    @_isolated
    def _loss(self) -> Tensor:
        def spread(graph: Graph, _: slice) -> Tensor:
            return (graph.loss / graph.size).expand(graph.size, 1)

        return self.factor * self.chunks.per_example(spread, 1, keep=False).mean()

    @cached_property
    @_isolated
    def _gradient(self) -> Tensor:
        if vars(self).get("_stored"):  # then it needs no backward pass
            importance, ones = self.chunks.importance, self._snapshot.theta.new_ones(self.n)
            return self._weighted_gradient(ones if importance is None else importance)
        return self.factor * self.chunks.total(lambda graph, _: [graph.pullback.gradient], 1)[0]

    @_isolated
    def _weighted_gradient(self, weights: Tensor) -> Tensor:
        w = self._example_weights(weights)
        if self._stored is not None:
            return self._columns(self._stored.gradients(w), weights)
        sums = self.chunks.total(
            lambda graph, rows: map(graph.weighted_gradient, w[:, rows]), len(w)
        )
        return self._columns(sums, weights)

    @cached_property
    @_isolated
    def _whole(self) -> Batch:
        whole, *others = self.examples.take(torch.arange(self.n)).batches
        if others:
            raise ValueError(
                "Batches cannot be redrawn from examples of different shapes. Pad them."
            )
        return Batch(self._snapshot.place(whole.data), whole.size, True)

    @cached_property
    @_isolated
    def _derivatives(self) -> Derivatives:
        if not self._snapshot.theta.isfinite().all():
            return Derivatives()
        check = functools.partial(check_derivatives, self._snapshot, self._survey)
        return self._survey.once("derivatives", check)

    @cached_property
    def _differences(self) -> Differences:
        precise = self.precise()

        def gradient(theta: Tensor) -> Tensor:
            chunks = precise.at(theta).chunks
            return chunks.total(lambda graph, _: [graph.gradient], 1)[0]

        return Differences(gradient, precise.theta)

    @property
    def twice_differentiable(self) -> bool:
        """True, or an error that names the operation."""
        if missing := self._derivatives.missing:
            raise NoDerivative(missing)
        return True

    def _require_fisher(self) -> None:
        if self.twice_differentiable and not self.has_fisher:
            raise ValueError(
                "The Fisher matrix needs the outputs from which the loss is computed, but it was "
                "given only a loss. Let forward= return outputs such as logits. The Hessian works "
                "without."
            )

    def _directions(self, v: Tensor) -> list[list[Tensor]]:
        assert self.twice_differentiable
        return [self._snapshot.unflatten(row) for row in self._rows(v)]

    def _example_weights(self, weights: Tensor) -> Tensor:
        return self._rows(weights, self.per_example.chunks.n)

    def _rows(self, columns: Tensor, length: int | None = None) -> Tensor:
        length = length or self.dim
        if columns.dim() not in (1, 2) or len(columns) != length:
            raise ValueError(
                f"Expected shape ({length},) or ({length}, m), but got {tuple(columns.shape)}. "
                f"The objective has {self.dim} parameters and {self.n} examples."
            )
        return columns.detach().to(self._snapshot.theta).reshape(length, -1).T.contiguous()

    def _columns(self, rows: Tensor, like: Tensor) -> Tensor:
        rows = rows if self.factor == 1 else rows * self.factor
        return rows[0] if like.dim() == 1 else rows.T


def _unpickled(state: bytes) -> Objective:
    objective = object.__new__(Objective)
    vars(objective).update(pickle.loads(state))
    return objective
