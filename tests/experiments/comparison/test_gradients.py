"""Each twin's gradient against a dense float64 reference."""

import itertools

import pytest
import torch
from torch import nn
from torch.func import functional_call, jacrev
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

from sgd_dynamics.experiments.comparison import gradients
from sgd_dynamics.experiments.comparison.problem import Problem
from sgd_dynamics.experiments.comparison.twins import GD, control_twins, twin_loop
from sgd_dynamics.samplers import RandomReshuffle, SingleShuffle

N = 6


def network(outputs=2):
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, outputs)).double()


def inputs():
    return torch.randn(N, 2, dtype=torch.float64)


def weights_of(model):
    return parameters_to_vector(model.parameters()).detach()


def outputs_at(model, theta, x):
    parts = theta.split([p.numel() for p in model.parameters()])
    named = zip(model.named_parameters(), parts, strict=True)
    return functional_call(model, {name: part.view(p.shape) for (name, p), part in named}, x)


def example_gradients(model, theta, x, y):
    return jacrev(lambda t: F.cross_entropy(outputs_at(model, t, x), y, reduction="none"))(theta)


def control(name, label_noise=0.1, fisher_penalty=None, scheme=RandomReshuffle):
    return control_twins([scheme], label_noise, fisher_penalty)[name][0]


def draws(problem, twin, count):
    """The twin's gradient on all examples, `count` times at the starting weights."""
    (loop, _), rows = twin_loop(problem, twin, seed=0), []
    for _ in range(count):
        loop.model.zero_grad()
        loop.backward(loop, torch.arange(problem.n))
        rows.append(torch.cat([p.grad.flatten() for p in loop.model.parameters()]))
    return torch.stack(rows)


def with_every_sign(monkeypatch, count):
    """Make the random signs run through all 2^count patterns, so that a mean is exact."""
    patterns = itertools.cycle(itertools.product((-1.0, 1.0), repeat=count))
    monkeypatch.setattr(
        gradients, "_signs", lambda like: like.new_tensor(next(patterns)).view(like.shape)
    )
    return 2**count


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("twin", [GD, control("label-noise", label_noise=0.0)])
def test_full_batch_twins_follow_the_mean_of_the_batch_gradients(twin, reduction):
    model, x, y = network(), inputs(), torch.arange(N) % 2
    problem = Problem(model, nn.CrossEntropyLoss(reduction=reduction), (x, y), lr=0.1, batch_size=4)
    mean = example_gradients(model, weights_of(model), x, y).mean(0)
    torch.testing.assert_close(draws(problem, twin, 1)[0], mean * (4 if reduction == "sum" else 1))


def test_gradient_flow_follows_the_exponential_at_a_rate_where_gd_diverges():
    model, x, y = nn.Linear(2, 1, bias=False).double(), inputs(), inputs()[:, :1]
    hessian, minimum = 2 * x.T @ x / N, torch.linalg.lstsq(x, y).solution[:, 0]
    lr = 4.5 / float(torch.linalg.eigvalsh(hessian)[-1])
    loop, _ = twin_loop(
        Problem(model, F.mse_loss, (x, y), lr=lr, batch_size=2), control("gradient-flow"), seed=0
    )
    loop.advance(1)
    start = weights_of(model) - minimum
    expected = minimum + torch.linalg.matrix_exp(-lr * hessian) @ start
    assert (weights_of(loop.model) - expected).norm() < 1e-3 * start.norm()


def test_the_regularizer_moves_an_epoch_of_gd_to_the_mean_over_all_orders(monkeypatch):
    model, x, y, lr = network(), inputs(), torch.arange(N) % 2, 1e-4
    theta = weights_of(model)

    def epoch(batches):
        point = theta
        for rows in map(list, batches):
            point = point.detach().requires_grad_()
            loss = F.cross_entropy(outputs_at(model, point, x[rows]), y[rows])
            point = point - lr * torch.autograd.grad(loss, point)[0]
        return point.detach()

    pairs = list(itertools.combinations(range(N), 2))
    orders = [b for b in itertools.permutations(pairs, 3) if len(set(sum(b, ()))) == N]
    drift = torch.stack(list(map(epoch, orders))).mean(0) - epoch([range(N)] * 3)

    problem = Problem(model, F.cross_entropy, (x, y), lr=lr, batch_size=2)
    penalized = draws(problem, control("regularizer"), with_every_sign(monkeypatch, N)).mean(0)
    push = -3 * lr * (penalized - draws(problem, GD, 1)[0])
    assert len(orders) == 90
    assert (push - drift).norm() < 1e-3 * drift.norm()


def test_the_fisher_penalty_descends_the_trace_of_the_dense_fisher(monkeypatch):
    model, x, y = network(outputs=3), inputs()[:2], torch.tensor([0, 2])

    def penalized(theta):
        logits, jacobian = outputs_at(model, theta, x), jacrev(outputs_at, 1)(model, theta, x)
        p = logits.softmax(1)
        curvature = torch.diag_embed(p) - p[:, :, None] * p[:, None, :]
        trace = torch.einsum("zad,zab,zbd->", jacobian, curvature, jacobian) / len(x)
        return F.cross_entropy(logits, y) + 0.7 * trace

    problem = Problem(model, F.cross_entropy, (x, y), lr=0.1, batch_size=2)
    twin = control("fisher-penalty", fisher_penalty=0.7)
    mean = draws(problem, twin, with_every_sign(monkeypatch, 6)).mean(0)
    torch.testing.assert_close(mean, jacrev(penalized)(weights_of(model)))


def test_gaussian_noise_has_the_covariance_of_a_batch_drawn_with_replacement():
    model, x, y = network(), inputs(), torch.arange(N) % 2
    each = example_gradients(model, weights_of(model), x, y)
    problem = Problem(model, F.cross_entropy, (x, y), lr=0.1, batch_size=3)
    noise = draws(problem, control("gaussian-noise"), 150) - each.mean(0)
    expected = each.T.cov(correction=0) / 3
    # A variance from 150 draws is good to 12%.
    assert (noise.T @ noise / 150 - expected).norm() < 0.35 * expected.norm()


def test_epoched_noise_cancels_over_an_epoch_and_repeats_as_its_scheme_does():
    model, x, y = network(), inputs(), torch.arange(N) % 2
    problem = Problem(model, F.cross_entropy, (x, y), lr=0.1, batch_size=2)
    first, second = draws(problem, control("epoched-noise", scheme=SingleShuffle), 6).split(3)
    mean = example_gradients(model, weights_of(model), x, y).mean(0)
    assert (first - mean).norm() > 0.1 * mean.norm()
    torch.testing.assert_close(first.mean(0), mean)
    torch.testing.assert_close(first, second)


def test_label_noise_on_classes_descends_smoothed_labels_and_spares_ignored_ones():
    model, x, y = network(outputs=3), inputs(), torch.tensor([0, 1, 2, 0, 1, -100])
    problem = Problem(model, F.cross_entropy, (x, y), lr=0.1, batch_size=N)
    samples = draws(problem, control("label-noise", label_noise=0.6), 400)
    smoothed = jacrev(lambda t: F.cross_entropy(outputs_at(model, t, x), y, label_smoothing=0.6))
    gap = samples.mean(0) - smoothed(weights_of(model))
    assert (gap.abs() < 4 * samples.std(0) / 20).all()


def test_label_noise_draws_from_the_labels_whatever_the_layout_of_the_output():
    tokens = torch.tensor([[0, 4], [4, 7]])

    def loss_fn(output, target):
        return F.cross_entropy(output.transpose(1, 2), target)

    problem = Problem(nn.Embedding(8, 8), loss_fn, (tokens, tokens), lr=0.1, batch_size=1)
    redrawn = gradients._target_noise(problem, level=1.0)(torch.zeros(10, 2, dtype=torch.long))
    assert set(redrawn.flatten().tolist()) == {0, 4, 7}


def test_label_noise_on_real_targets_has_the_stated_deviation():
    model, x = nn.Linear(2, 1).double(), inputs()
    problem = Problem(model, F.mse_loss, (x, x[:, :1]), lr=0.1, batch_size=N)
    bias_gradients = draws(problem, control("label-noise", label_noise=0.5), 400)[:, -1]
    assert float(bias_gradients.std()) == pytest.approx(2 * 0.5 / N**0.5, rel=0.12)
