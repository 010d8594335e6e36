"""Muon's threshold, against the real optimizer and against a dense Jacobian."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import AdamW, Muon

import sgd_dynamics as sgd
from sgd_dynamics.stability import read_update
from tests.tracker.training import dataset, train

COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def orthogonalized(matrix, steps=5):
    """Muon's map in exact arithmetic, as a polynomial of the singular values."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(steps):
        values = sum(c * values ** (2 * i + 1) for i, c in enumerate(COEFFICIENTS))
    return left * values @ right


def dense_jacobian(matrix, steps=5):
    jacobian = torch.autograd.functional.jacobian(lambda x: orthogonalized(x, steps), matrix)
    return jacobian.reshape(matrix.numel(), -1)


def top_real(matrix):
    return float(torch.linalg.eigvals(matrix).real.max())


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 5), {}),
        ((6, 2), {"nesterov": False}),
        ((4, 3), {"momentum": 0.5, "adjust_lr_fn": "match_rms_adamw"}),
    ],
)
@pytest.mark.parametrize("ratio", [0.95, 1.05])
def test_real_muon_is_stable_just_under_its_threshold_and_not_just_over(shape, options, ratio):
    """Weight decay balances a constant gradient, and one direction of the weights is curved."""
    slope = torch.zeros(shape).fill_diagonal_(1)
    weight = nn.Parameter(torch.zeros(shape))
    optimizer = Muon([weight], lr=0.1, weight_decay=1.0, **options)

    def step(gradient):
        weight.grad = gradient
        optimizer.step()

    for _ in range(200):
        step(slope.clone())
    rest = weight.detach().clone()
    # This direction turns the momentum's singular vectors, to which the map responds smoothly.
    direction = torch.zeros(shape)
    direction[0, 1], direction[1, 0] = 0.5**0.5, -(0.5**0.5)
    flat = direction.flatten()
    update = read_update(optimizer, [weight], flat)
    curvature = ratio * update.threshold / top_real(update.operator(flat.outer(flat)))
    weight.data += 1e-6 * direction
    for _ in range(150):
        step(slope + curvature * direction * (direction * (weight.detach() - rest)).sum())
    distance = abs(float((direction * (weight.detach() - rest)).sum()))
    assert distance < 1e-7 if ratio < 1 else distance > 1e-4


def test_muon_and_adamw_share_one_matrix():
    wide, tall, bias = (nn.Parameter(torch.randn(s).double()) for s in [(2, 4), (6, 3), (3,)])
    muon, adamw = Muon([tall, wide], lr=0.02), AdamW([bias], lr=1e-3, weight_decay=0)
    for parameter in (wide, tall, bias):
        parameter.grad = torch.randn_like(parameter)
    muon.step()
    adamw.step()
    update = read_update([muon, adamw], [wide, bias, tall], torch.zeros(29).double())
    muon_threshold = (2 - 0.02 * 0.1) * 1.95 / (0.02 * 0.05 * 2.9)
    expected = torch.block_diag(
        dense_jacobian(0.05 * wide.grad) / muon_threshold,
        torch.diag(1 / (0.1 * (bias.grad.abs() + 1e-8))) / (38 / 1e-3),
        2**0.5 * dense_jacobian(0.05 * tall.grad) / muon_threshold,
    )
    torch.testing.assert_close(
        update.operator(update.scale.square().diag()) / update.threshold, expected
    )
    assert read_update([muon, torch.optim.Adadelta([bias])], [wide, bias], bias.repeat(4)) is None


def tracked_muon(**options):
    """The last record of a short run, and the sharpness from dense matrices on all the data."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5, bias=False), nn.Tanh(), nn.Linear(5, 3, bias=False))
    x, y = dataset(512, torch.float64).tensors
    optimizer = Muon(model.double().parameters(), lr=0.05)
    options |= {"batch_size": 32, "callbacks": [sgd.callbacks.BreakEvenDetector(confirm=1)]}
    with sgd.track(model, optimizer, F.cross_entropy, (x, y), every=[], **options) as tracker:
        train(model, optimizer, list(zip(x.split(32), y.split(32), strict=True)))

    def loss(flat):
        return F.cross_entropy((x @ flat[:20].view(5, 4).T).tanh() @ flat[20:].view(3, 5).T, y)

    theta = nn.utils.parameters_to_vector(model.parameters()).detach()
    first, last = (dense_jacobian(state["momentum_buffer"]) for state in optimizer.state.values())
    jacobian = torch.block_diag(1.25**0.5 * first, last)
    return tracker.records[-1], top_real(jacobian @ torch.autograd.functional.hessian(loss, theta))


def test_a_tracked_run_has_the_dense_value():
    record, exact = tracked_muon(examples=None)
    assert record["stability/sharpness"] == pytest.approx(exact, rel=2e-3)
    assert record["stability/converged"]


def test_a_subsets_error_covers_the_dense_value():
    errors = []
    for seed in range(12):
        record, exact = tracked_muon(examples=128, seed=seed)
        errors.append(
            (record["stability/sharpness"] - exact) / record["stability/sharpness_stderr"]
        )
    assert 0.5 < float(torch.tensor(errors).square().mean().sqrt()) < 1.6
