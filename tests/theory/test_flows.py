"""The flows against closed forms and dense derivatives."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from torch import nn
from torch.func import jacrev

import sgd_dynamics as sgd
from sgd_dynamics.theory.flows.edge import Edge
from sgd_dynamics.theory.flows.flow import Flow
from sgd_dynamics.theory.flows.response import Response
from sgd_dynamics.theory.sgd_epoch import Epoch
from tests.theory.networks import Dense, Valley, mean_loss, signs


def valley(curvatures, slopes, n=2):
    return sgd.Objective(Valley(curvatures, slopes), mean_loss, signs(n))


def followed(flow, objective, lr, steps):
    for _ in range(steps):
        objective = objective.at(objective.theta - lr * flow.gradient(objective, lr))
    return objective.theta


def test_the_central_flow_holds_two_eigenvalues_at_the_edge_and_lets_a_third_rise():
    flow, lr = Flow(), 0.5
    theta = followed(flow, valley([3.9, 3.8, 3.6], [0.03, 0.05, 0.02]), lr, steps=20)
    assert theta[:3].tolist() == pytest.approx([4, 4, 3.8], abs=1e-4)
    # The pull ½x_i² on s_i cancels its slope.
    assert flow.oscillation == (pytest.approx(2 * (0.03 + 0.05), rel=1e-3), 2)


def test_an_eigenvalue_that_falls_leaves_the_edge_and_a_wild_start_is_refused():
    flow = Flow()
    theta = followed(flow, valley([4.2], [-0.05]), 0.5, steps=8)
    assert theta[0] < 3.9 and flow.oscillation == (0, 0)
    with pytest.raises(ValueError, match="about stable"):
        Flow().gradient(valley([6.0], [0.1]), 0.5)


def test_the_noise_flow_takes_half_the_stationary_variance_off_the_sharpening():
    lr, curvature, slope, n = 0.1, 5.0, 0.01, 8
    flow = Flow(Response(sgd.WithReplacement, Epoch(n, 2, lr), horizon=100))
    objective = valley([curvature], [slope], n)
    pull = sum(float(flow.gradient(objective, lr)[0]) + slope for _ in range(2000)) / 2000
    # 200 probes give a variance to 10%.
    assert pull == pytest.approx(lr / (2 * curvature * (2 - lr * curvature)) / 2, rel=0.25)


@hypothesis.given(st.integers(0, 1000), st.integers(1, 4))
def test_the_oscillation_is_just_large_enough(seed, k):
    torch.manual_seed(seed)
    model, lr, time = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double(), 1.0, 0.01
    x, y = torch.randn(2, 6, 3, dtype=torch.float64)
    dense = Dense(model, nn.MSELoss(), x, y)
    vectors = torch.linalg.qr(torch.randn(12, k, dtype=torch.float64))[0]
    slopes = jacrev(lambda theta: vectors.T @ dense.hessian(theta) @ vectors)(dense.theta)
    values, gradient = 2 - 1e-3 * torch.rand(k).double(), torch.randn(12).double()
    edge = Edge(sgd.Objective(model, nn.MSELoss(), (x, y)), values, vectors)
    held = edge.hold(gradient, lr, time)
    spread, room = edge.covariance, (2 - lr * values).diag() + lr * time * slopes @ held
    torch.testing.assert_close(held, gradient + torch.einsum("ij,ijd->d", spread, slopes) / 2)
    assert torch.linalg.eigvalsh(spread)[0] > -1e-9 and torch.linalg.eigvalsh(room)[0] > -1e-6
    assert abs((spread * room).sum()) <= 1e-6 * spread.trace()


def test_near_the_edge_the_noises_force_keeps_up_with_sharpness_between_probes():
    """Within ten steps the probe is the same, so the force grows as half the variance does."""
    lr, b = 0.5, 64
    flow = Flow(Response(sgd.WithReplacement, Epoch(b, b, lr), horizon=1000))
    objective, pulls, halves = valley([1.88 / lr], [0.04], n=b), [], []
    for _ in range(8):
        level, gradient = lr * float(objective.theta[0]), flow.gradient(objective, lr)
        pulls.append(float(gradient[0]))
        halves.append(lr**2 / (b * level * (2 - level)) / 2)
        objective = objective.at(objective.theta - lr * gradient)
    assert halves[-1] > 1.1 * halves[0]
    assert pulls[-1] - pulls[0] == pytest.approx(halves[-1] - halves[0], rel=1e-3)
