"""One pass over a few examples, watched operation by operation."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from sgd_dynamics.objective.autograd import node_uses, pull
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.trees import map_tensors, tensors
from sgd_dynamics.objective.layers.rewrites import KINKS, Rewrites
from sgd_dynamics.objective.model.calling import Program
from sgd_dynamics.objective.model.snapshot import Snapshot
from sgd_dynamics.objective.random_streams import seed_noise, stream_states

NEAR_ZERO = 5e-4
# With these, what a model does to an example can depend on how many others are like it.
_ROUTING = {
    "__bool__", "__index__", "__int__", "argmax", "argmin", "argsort", "argwhere", "bincount",
    "cumsum", "item", "kthvalue", "masked_select", "nonzero", "one_hot", "sort", "tolist", "topk",
    "unique", "where",
}  # fmt: skip
_BENDS = {*KINKS, "ge", "gt", "le", "lt", "sign", "where"}
_SAMPLING = {"bernoulli", "multinomial", "poisson"}
# Their derivatives have poles, near which rounding grows without bound.
_DIVISIONS = {"div", "divide", "true_divide", "truediv", "itruediv"}
_POLES = {
    "acos", "acosh", "asin", "atanh", "cholesky", "det", "inverse", "logdet", "pinverse", "rdiv",
    "reciprocal", "rtruediv", "sinc", "slogdet", "svd",
}  # fmt: skip
_LEAVING = {"__float__", "item", "register_hook", "tolist"}


def _comparison(name: str) -> Any:
    def compare(item: "_Item", other: Any) -> Any:
        item.compared()
        return getattr(float, name)(item, other)

    return compare


class _Item(float):
    """What `item()` gave. A comparison with it is a branch on the tensor that it came from."""

    compared: Callable[[], None]

    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("__lt__", "__le__", "__gt__", "__ge__"))


class Watching(Rewrites):
    """`Rewrites` that notes what the code does. `calls` tells one program from another."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.calls: list[tuple[Any, ...]] = []
        self.cuts = self.routes = self.samples = self.poles = False
        self.produced: list[int] = []
        self.bent: list[Tensor] = []  # what went into a kink or a comparison

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, given = getattr(func, "__name__", ""), [*args, *(kwargs or {}).values()]
        inputs = [self.stand_ins.get(id(tensor), tensor) for tensor in tensors(given)]
        carried = any(tensor.requires_grad for tensor in inputs)
        result = super().__torch_function__(func, types, args, kwargs)
        outputs = [item for item in tensors(result) if item.is_floating_point()]
        if any(tensor.is_nested for tensor in (*inputs, *outputs)):
            raise ValueError(
                "Nested tensors are not supported. Pad the sequences, and mask the padding."
            )
        # A term whose weight is still 0 hides what it will do later.
        idle = (not x for x in given if isinstance(x, float | bool))
        self.calls.append((name, carried, len(inputs), *idle))
        self.routes |= name in _ROUTING or (name == "__getitem__" and len(inputs) > 1)
        self.samples |= carried and name in _SAMPLING
        self.poles |= carried and _has_poles(name.strip("_"), inputs)
        if name.strip("_") in _BENDS:
            self.bent += [tensor for tensor in inputs if tensor.requires_grad]
        if name == "item" and carried and isinstance(result, float):
            result = _Item(result)
            result.compared = partial(self.bent.append, inputs[0])
        if carried and not (name.endswith("_like") or name.startswith("new_")):
            followed = (tensor.requires_grad and torch.is_grad_enabled() for tensor in outputs)
            self.cuts |= name in _LEAVING or not all(followed)
            self.produced += [tensor.numel() * tensor.itemsize for tensor in outputs]
        return result


def _has_poles(name: str, inputs: list[Tensor]) -> bool:
    if name in _DIVISIONS:
        return any(divisor.requires_grad for divisor in inputs[1:])
    return name in _POLES or (name.startswith("linalg_") and not name.endswith("norm"))


class Trial:
    """What a pass showed. `saved` are the sizes of the activations that it keeps, in bytes.

    `bends` are the sizes of the values, made from the outputs, in which the loss has a kink.
    """

    def __init__(self, snapshot: Snapshot, batch: Batch, rules: type[Rewrites]) -> None:
        self.size = batch.size
        try:
            self._run(snapshot, batch, rules, counting=True)
        except RuntimeError as error:
            if "saved tensor hooks" not in str(error):  # which torch.func does not allow
                raise
            self._run(snapshot, batch, rules, counting=False)
            self.saved = getattr(self.mode, "produced", [])

    def _run(self, snapshot: Snapshot, batch: Batch, rules: type[Rewrites], counting: bool) -> None:
        data, weights = snapshot.place(batch.copy().data), revealing_weights(snapshot)
        ignored = {weight.untyped_storage().data_ptr() for weight in weights}
        saved: dict[int, int] = {}  # the hook must not hold self: the graph would never be freed

        def count(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided and tensor.requires_grad and not tensor.is_nested:
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in ignored:
                    saved[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()

        seed_noise(0, snapshot.device)
        hooks = torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor)
        quiet = warnings.catch_warnings(action="ignore")  # The loss may warn about a batch we cut.
        with quiet, snapshot.running(weights, rules, count) as (program, self.mode):
            streams = stream_states(snapshot.device)
            with hooks if counting else nullcontext():
                result = program.predict(data)
                with _unwatched(self.mode):
                    self.tensors = [tensor.detach().clone() for tensor in tensors(result)]
                self.routes, before = getattr(self.mode, "routes", False), self.mode.gradients
                (bent := getattr(self.mode, "bent", [])).clear()
                self.loss = program.loss(*result)
            outputs = {tensor.grad_fn for tensor in tensors(result)} - {None}
            self.bends = [t.numel() for t in bent if outputs & node_uses([t], outputs).keys()]
            self.loss_differentiates = self.mode.gradients > before
            left = stream_states(snapshot.device)
            self.noisy = streams != left
            # Where the host's streams that moved have ended.
            self.drawn = {i: end for i, end in enumerate(left[:-1]) if end != streams[i]}
            with _unwatched(self.mode):
                self.penalty_gradient = self._penalty_gradient(snapshot, program, result, weights)
        self.saved = list(saved.values())
        pairs = zip(tensors(data), tensors(snapshot.place(batch.data)), strict=False)
        self.changes_input = not all(_unchanged(*pair) for pair in pairs)
        nodes = node_uses([self.loss])
        self.custom_functions = {
            type(n).__name__ for n in nodes if isinstance(n, BackwardCFunction)
        }
        if not set(snapshot.frozen.stale).isdisjoint(
            getattr(node, "variable", None) for node in nodes
        ):
            raise ValueError(
                "The loss uses a tensor that your own loop computed from the weights, and that "
                "measuring cannot compute again. Compute it inside the model, forward= or loss_fn."
            )

    def _penalty_gradient(
        self, snapshot: Snapshot, program: Program, result: Any, weights: list[Tensor]
    ) -> Tensor | None:
        """The gradient that reaches the weights other than through the outputs, if any does."""
        nodes = node_uses([self.loss], stop={tensor.grad_fn for tensor in tensors(result)})
        if self.loss_differentiates or not any(weight.grad_fn in nodes for weight in weights):
            return None
        loss = program.loss(*map_tensors(Tensor.detach, result))
        return snapshot.flatten(pull([loss], [torch.ones_like(loss)], weights))


@contextmanager
def _unwatched(mode: Any) -> Iterator[None]:
    """Our own `detach` is not the model's, which would call for a dear check of its derivatives."""
    cuts = getattr(mode, "cuts", False)
    yield
    mode.cuts = cuts


def _unchanged(after: Tensor, before: Tensor) -> bool:
    return not after.requires_grad and (after.layout != torch.strided or after.equal(before))


def revealing_weights(snapshot: Snapshot) -> list[Tensor]:
    """A weight that starts at or near zero would hide what lies before it."""
    weights = snapshot.weights(snapshot.theta.clone().requires_grad_())
    heads = [weight.detach().view(-1)[:64] for weight in weights]
    sums = torch.stack([head.abs().sum() for head in heads]).tolist()
    tiny = (total <= NEAR_ZERO * len(head) for total, head in zip(sums, heads, strict=True))
    return [w + _ripple(w) if hides else w for w, hides in zip(weights, tiny, strict=True)]


def _ripple(weight: Tensor) -> Tensor:
    steps = torch.arange(1, weight.numel() + 1, dtype=weight.dtype, device=weight.device)
    return 0.1 * steps.sin().view_as(weight)
