"""Rebuilds optimizers from their saved states, which name neither their class nor their weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn, optim
from torch.optim import Optimizer

State = Mapping[str, Any]
# The options that tell each of PyTorch's optimizers with a rule from the others.
_SIGNS: dict[type[Optimizer], set[str]] = {
    optim.SGD: {"momentum", "dampening", "nesterov"},
    optim.Adam: {"betas", "amsgrad"},
    optim.RMSprop: {"alpha", "centered"},
    optim.Muon: {"ns_steps", "ns_coefficients"},
}


class Unmatched(ValueError):
    """The states do not say enough to rebuild their optimizers."""


def rebuild(model: nn.Module, states: Sequence[State]) -> list[Optimizer]:
    """Optimizers on the model's weights, into which these states load."""
    members = iter(_members(model, states))
    return [
        _kind(state)([{"params": next(members)} for _ in state["param_groups"]]) for state in states
    ]


def restore(optimizers: Sequence[Optimizer], states: Sequence[State], where: str) -> None:
    """Load the states, once their shapes are seen to fit."""
    saved = [(state, group) for state in states for group in state["param_groups"]]
    live = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
    fits = len(states) == len(optimizers) and len(saved) == len(live)
    if not (fits and all(_fits(ps, *pair) for ps, pair in zip(live, saved, strict=True))):
        raise ValueError(
            f"The optimizer's state in {where} does not fit. Pass optimizer=, built as in training."
        )
    for optimizer, state in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(dict(state))


def _kind(state: State) -> Any:
    group = state["param_groups"][0]
    kind = next((kind for kind, signs in _SIGNS.items() if signs <= group.keys()), None)
    if kind is None:
        raise Unmatched("it is not that of SGD, Adam, AdamW, RMSprop or Muon")
    if not all(isinstance(one["lr"], float | int | Tensor) for one in state["param_groups"]):
        raise Unmatched("its rate is not a plain number")
    if kind is not optim.Adam:
        return kind
    if "decoupled_weight_decay" not in group:
        if any(one["weight_decay"] for one in state["param_groups"]):
            raise Unmatched("it could be Adam's or AdamW's")
        return kind
    return optim.AdamW if group["decoupled_weight_decay"] else kind


def _members(model: nn.Module, states: Sequence[State]) -> list[list[nn.Parameter]]:
    """Each group's weights: by saved names, or in the model's order where shapes leave no doubt."""
    groups = [(state, group) for state in states for group in state["param_groups"]]
    named = dict(model.named_parameters())
    if all(set(group.get("param_names", [None])) <= named.keys() for _, group in groups):
        return [[named[name] for name in group["param_names"]] for _, group in groups]
    trained = [parameter for parameter in named.values() if parameter.requires_grad]
    for weights in (trained, list(named.values())):
        members = [weights]
        if len(groups) > 1:
            shapes = [set(_shapes(*pair)) for pair in groups]
            members = [[weight for weight in weights if weight.shape in own] for own in shapes]
        apart = sum(map(len, members)) == len({id(p) for own in members for p in own})
        if apart and all(_fits(own, *pair) for own, pair in zip(members, groups, strict=True)):
            return members
    raise Unmatched("its groups cannot be matched to the weights")


def _fits(weights: Sequence[Tensor], state: State, group: State) -> bool:
    shapes = _shapes(state, group)
    pairs = zip(weights, shapes, strict=False)
    return len(weights) == len(shapes) and all(shape in (None, p.shape) for p, shape in pairs)


def _shapes(state: State, group: State) -> list[Any]:
    """The shape of each of the group's weights, or None where its state does not tell."""
    names = ("exp_avg_sq", "square_avg", "momentum_buffer")
    own = [state["state"].get(index, {}) for index in group["params"]]
    return [next((one[n].shape for n in names if one.get(n) is not None), None) for one in own]
