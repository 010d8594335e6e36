"""The force of SGD's noise against dense matrices, all orders, and the mean of real runs."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import sgd_dynamics as sgd
from sgd_dynamics.theory import noise_force
from sgd_dynamics.theory.flows.curvature_gradient import curvature_gradients
from sgd_dynamics.theory.flows.response import Response
from sgd_dynamics.theory.sgd_epoch import Epoch
from tests.theory.networks import Dense

SHUFFLES = [
    sgd.RandomReshuffle,
    sgd.SingleShuffle,
    sgd.FlipFlopRandomReshuffle,
    sgd.FlipFlopSingleShuffle,
]


def problem(n=12, activation=nn.Tanh, loss_fn=F.mse_loss):
    model = nn.Sequential(nn.Linear(2, 3), activation(), nn.Linear(3, 2)).double()
    x, y = torch.randn(2, n, 2, dtype=torch.float64)
    return sgd.Objective(model, loss_fn, (x, y)), Dense(model, loss_fn, x, y)


def test_third_derivatives_match_the_dense_ones_through_convolutions_and_norms():
    layers = nn.Conv2d(1, 2, 2), nn.GELU(), nn.Flatten(), nn.LayerNorm(8, elementwise_affine=False)
    model = nn.Sequential(*layers, nn.Linear(8, 2), nn.Tanh()).double()
    x, y = torch.randn(8, 1, 3, 3, dtype=torch.float64), torch.arange(8) % 2
    objective = sgd.Objective(model, F.cross_entropy, (x, y), memory=20_000)
    dense, (u, v) = Dense(model, F.cross_entropy, x, y), torch.randn(2, objective.dim).double()
    expected = [
        (dense.hessian(dense.theta + 1e-5 * a) - dense.hessian(dense.theta - 1e-5 * a)) @ b / 2e-5
        for a, b in ((u, u), (v, u), (v, v))
    ]
    found = curvature_gradients(objective, torch.stack([u, v]), cross=True)
    torch.testing.assert_close(found, torch.stack(expected), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_with_replacement_it_is_the_dense_formula_despite_negative_curvature(reduction):
    objective, dense = problem(loss_fn=nn.MSELoss(reduction=reduction))
    dense.loss_fn = lambda output, y: F.mse_loss(output, y) * (8 if reduction == "sum" else 1)
    lowest, highest = torch.linalg.eigvalsh(dense.hessian(dense.theta))[[0, -1]].tolist()
    lr = 1.5 / highest
    assert (1 - lr * lowest) ** 100 > 1000, "the plain recursion would blow up"
    found = noise_force(objective, lr=lr, batch_size=4, tol=0.15)
    expected = dense.replacement_force(dense.theta, lr, 4, horizon=100)
    assert (found.value - expected).norm() < 2.5 * found.stderr
    assert found.stderr <= 0.15 * found.value.norm()
    assert found.smooth and not found.caveats and not found.drift.value.any()


@pytest.mark.parametrize("scheme", SHUFFLES)
@pytest.mark.parametrize(("n", "b"), [(4, 2), (5, 2), (3, 1)])
def test_a_shuffles_response_is_the_mean_over_all_its_orders(scheme, n, b):
    epoch, curvatures = Epoch(n, b, 0.1), torch.tensor([0.0, 2.0, 17.0], dtype=torch.float64)
    noise = torch.randn(n, dtype=torch.float64)
    noise = (noise - noise.mean()) / noise.std(correction=0)
    orders = torch.tensor(list(itertools.permutations(range(n))))
    draws = torch.cartesian_prod(*[torch.arange(len(orders))] * 2).T
    epochs, kicks = 4 if scheme.flip_flop else 2, []
    for draw, backwards in map(scheme.source, range(epochs + 1)):
        # The order after the last is independent of all before, and so adds nothing.
        order = noise[orders[draws[draw % 2]]] * (draw < 2)
        kicks += [batch.mean(1) for batch in (order.flip(1) if backwards else order).split(b, 1)]
    z, squares, leads = torch.zeros(draws.shape[1], 3).double(), [], []
    for kick, following in itertools.pairwise(kicks[: epochs * epoch.steps + 1]):
        z = (1 - 0.1 * curvatures) * z - 0.1 * kick[:, None]
        squares.append(z.T @ z / len(z))
        leads.append(following @ z / len(z))
    last = epochs * epoch.steps // 2
    found = Response(scheme, epoch, horizon=last + 1)(curvatures, offset=0.3)
    torch.testing.assert_close(found[0], torch.stack(squares[last:]).mean(0))
    torch.testing.assert_close(found[1], torch.stack(leads[last:]).mean(0))


def test_a_long_epochs_sampled_steps_are_right_on_average():
    n, lr = 24, 0.1
    response, flat = Response(sgd.RandomReshuffle, Epoch(n, 1, lr), 1), torch.zeros(1).double()
    mean = sum(response(flat, (i + 0.5) / 3)[0] for i in range(3)) / 3
    assert float(mean) == pytest.approx(lr**2 * sum(h * (n - h) / (n - 1) for h in range(n)) / n)


@pytest.mark.parametrize(
    "scheme", [sgd.WithReplacement, sgd.RandomReshuffle, sgd.FlipFlopSingleShuffle]
)
def test_it_is_the_mean_push_on_many_replicas_around_a_minimum(scheme):
    """f is the replicas' mean gradient, less the gradient at their mean."""
    n, b, lr, steps = 8, 2, 0.1, 16
    model = nn.Sequential(nn.Linear(2, 1), nn.Softplus()).double()
    x, y = torch.randn(n, 2, dtype=torch.float64), 1 + 0.3 * torch.randn(n, 1, dtype=torch.float64)
    dense = Dense(model, F.mse_loss, x, y)
    theta = dense.theta
    for _ in range(100):
        theta = theta - dense.gradient(theta)
    thetas, pushes = theta.repeat(20_000, 1), []
    each = torch.vmap(dense.gradient)
    for orders in scheme.ensemble(n, 5, len(thetas), torch.Generator().manual_seed(0)):
        for rows in orders.split(b, 1):
            gradients, mean = each(thetas, rows), thetas.mean(0)
            # Taken on the same batches at the mean, so that their own noise cancels.
            pushes.append((gradients - each(mean.expand_as(thetas), rows)).mean(0))
            thetas = thetas - lr * gradients
    period = 1 if scheme.replacement else n // b * (1 + scheme.flip_flop)
    measured = torch.stack(pushes[steps + 1 - period : steps + 1]).mean(0)
    objective = sgd.Objective(model, F.mse_loss, (x, y)).at(theta)
    found = noise_force(objective, lr=lr, batch_size=b, horizon=steps, sampler=scheme, tol=0.1)
    assert (found.value - measured).norm() < 0.3 * measured.norm()


def test_it_says_when_the_network_is_not_smooth_or_the_estimate_rough():
    objective, _ = problem(activation=nn.ReLU)
    with pytest.warns(UserWarning, match="not smooth"):
        found = noise_force(objective, lr=10, batch_size=4, tol=1e-3, max_probes=2)
    assert not found.smooth
    assert all(words in str(found) for words in ("not smooth", "above tol", "above 2"))


def test_examples_that_agree_exert_no_force():
    objective = sgd.Objective(nn.Linear(1, 1), F.mse_loss, (torch.zeros(4, 1), torch.ones(4, 1)))
    assert noise_force(objective, lr=0.1, batch_size=2).value.norm() < 1e-12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "incremental"}, "four shuffling schemes"),
        ({"sampler": "shuffle-buffer-4"}, "assumes a uniformly random order"),
        ({"horizon": 0}, "horizon"),
        ({"tol": 0}, "tol"),
        ({"batch_size": 13}, "exceeds"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        noise_force(problem()[0], **{"lr": 0.1, "batch_size": 4, **options})


def test_a_diverged_model_is_refused():
    objective, _ = problem()
    with pytest.raises(ValueError, match="not finite"):
        noise_force(objective.at(objective.theta * torch.nan), lr=0.1, batch_size=4)
