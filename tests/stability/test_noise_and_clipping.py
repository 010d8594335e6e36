"""The break-even point with momentum and the threshold under clipping, by running real SGD."""

import pytest
import torch
from torch import nn

from sgd_dynamics.stability import break_even_ratio, read_update


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.9},
        {"momentum": 0.5, "dampening": 0.3},
        {"momentum": 0.8, "nesterov": True},
    ],
)
@pytest.mark.parametrize("ratio", [0.98, 1.02])
def test_the_mean_square_grows_just_past_the_break_even_point(options, ratio):
    """A batch's curvature is λ ± σ. Real steps give both maps of (weight, momentum)."""
    sharpness, weight = 4.0, nn.Parameter(torch.zeros(2, dtype=torch.float64))
    optimizer = torch.optim.SGD([weight], lr=0.1, **options)
    update = read_update(optimizer, [weight], weight)
    gain, lr = update.noise_gain(sharpness), 2 / update.threshold
    variance = (ratio * update.threshold - sharpness) * sharpness / gain
    assert break_even_ratio(lr, sharpness, gain * variance) == pytest.approx(ratio)

    def second_moments_map(curvature):
        weight.data, momentum = torch.eye(2, dtype=torch.float64)
        optimizer.state[weight]["momentum_buffer"] = momentum
        weight.grad = curvature * weight.detach()
        optimizer.step()
        step = torch.stack([weight.detach(), momentum * bool(options)])
        return torch.kron(step, step)

    mean = sum(second_moments_map(sharpness + sign * variance**0.5) for sign in (-1, 1)) / 2
    assert (torch.linalg.eigvals(mean).abs().max() > 1) == (ratio > 1)


@pytest.mark.parametrize("ratio", [0.5, 1.5])
def test_a_simulation_with_momentum_agrees(ratio):
    weights = nn.Parameter(torch.ones(20_000))
    optimizer = torch.optim.SGD([weights], lr=0.01, momentum=0.9)
    update = read_update(optimizer, [weights], weights)
    spread = ((ratio * update.threshold - 20) * 20 / update.noise_gain(20)) ** 0.5
    for _ in range(60):
        weights.grad = (20 + spread * torch.randn(20_000)) * weights.detach()
        optimizer.step()
    assert (weights.square().mean() > 1) == (ratio > 1)


@pytest.mark.parametrize("ratio", [0.98, 1.02])
def test_clipping_raises_the_threshold_by_its_factor(ratio):
    """A steep slope in one weight keeps the factor at a tenth, while the other is curved."""
    weight = nn.Parameter(torch.tensor([0.0, 1e-6], dtype=torch.float64))
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.5, weight_decay=3.0)
    update = read_update(optimizer, [weight], weight).clipped(0.1)
    curvature = ratio * update.threshold - update.weight_decay
    for _ in range(100):
        weight.grad = torch.tensor([10.0, curvature * weight[1].item()], dtype=torch.float64)
        nn.utils.clip_grad_norm_([weight], 1.0)
        optimizer.step()
    assert (weight[1].abs() > 1e-6) == (ratio > 1)
