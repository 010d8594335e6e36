"""Recurrent layers as linear layers, so that the per-example rule for those applies."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import Function

from sgd_dynamics.objective.layers import gradient_rules, kernels


class Layers(Protocol):
    """The rules that a recurrent layer is built from."""

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any: ...

    def expand(self, tensor: Tensor, *shape: Any) -> Tensor: ...

    def tap(self, parameter: Tensor, output: Tensor, rule: gradient_rules.Rule) -> None: ...


class _Stack(Function):
    """The second derivative of PyTorch's own adds up a whole sequence of zeros for each step."""

    @staticmethod
    def forward(ctx: Any, *steps: Tensor) -> Tensor:
        return torch.stack(steps)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return _Unbind.apply(cotangent)


class _Unbind(Function):
    @staticmethod
    def forward(ctx: Any, sequence: Tensor) -> tuple[Tensor, ...]:
        return sequence.unbind()

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        return _Stack.apply(*cotangents)


State = tuple[Tensor, ...]  # the hidden state, and then an LSTM's cell


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    keep_new, keep_old, new, show = (from_input + from_hidden).chunk(4, dim=1)
    cell = keep_old.sigmoid() * state[1] + keep_new.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (r, z, new), (hidden_r, hidden_z, hidden_new) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    candidate = (new + (r + hidden_r).sigmoid() * hidden_new).tanh()
    return (candidate + (z + hidden_z).sigmoid() * (state[0] - candidate),)


CELLS: dict[str, Callable[[Tensor, Tensor, State], State]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, _: ((from_input + from_hidden).tanh(),),
    "rnn_relu": lambda from_input, from_hidden, _: ((from_input + from_hidden).relu(),),
}


def unrolled(layers: Layers, name: str, args: list[Any]) -> Any:
    """The result of torch.lstm and its kin; NotImplemented if packed, projected or without bias."""
    x, start, weights, biased, depth, dropout, _, both_ways, batch_first = args
    ways = 1 + bool(both_ways)
    if not isinstance(biased, bool) or len(weights) != 4 * depth * ways:
        return NotImplemented
    starts = list(zip(*(start if name == "lstm" else [start]), strict=True))
    x, ends = x.transpose(0, 1) if batch_first else x, []
    for level in range(depth):
        x, outputs = torch.dropout(x, dropout, level > 0), []
        for index in range(level * ways, (level + 1) * ways):
            own = weights[4 * index : 4 * index + 4]
            output, end = _scan(layers, CELLS[name], x, starts[index], own, index % ways == 1)
            outputs.append(output)
            ends.append(end)
        x = torch.cat(outputs, dim=2) if both_ways else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends, strict=True))


def _scan(
    layers: Layers,
    cell: Callable[[Tensor, Tensor, State], State],
    x: Tensor,
    state: State,
    weights: list[Tensor],
    backwards: bool,
) -> tuple[Tensor, State]:
    """One direction of one layer, over x of shape (steps, n, features)."""
    input_weight, hidden_weight, input_bias, hidden_bias = weights
    steps, n, _ = x.shape
    from_input = _Unbind.apply(layers.linear(x, input_weight, input_bias))
    # Each step adds its product to a part of this tensor, whose gradient is thus that of them all.
    offsets = layers.expand(hidden_bias, steps * n, -1)
    parts, shared = _Unbind.apply(offsets.view(steps, n, -1)), hidden_weight.view_as(hidden_weight)
    before, after = {}, {}
    for t in reversed(range(steps)) if backwards else range(steps):
        before[t] = state[0].detach()
        state = cell(from_input[t], parts[t] + kernels.linear(state[0], shared), state)
        after[t] = state[0]
    inputs = torch.cat([before[t] for t in range(steps)])
    layers.tap(hidden_weight, offsets, partial(gradient_rules.linear, inputs, False))
    return _Stack.apply(*(after[t] for t in range(steps))), state
