import itertools

import pytest
import torch
from torch.testing import assert_close

import sgd_dynamics as sgd
from sgd_dynamics.theory import (
    CovarianceRoot,
    model_paths,
    noise_weights,
    sgd_paths,
)
from sgd_dynamics.theory.continuous_time import gradient_noise

N = 6


@pytest.fixture
def regression():
    """An objective, its examples' gradients and its Hessian."""
    x, y = torch.randn(N, 2).double(), torch.randn(N, 1).double()
    model = torch.nn.Linear(2, 1, bias=False).double()
    objective = sgd.Objective(model, torch.nn.functional.mse_loss, (x, y))
    return objective, 2 * (model(x).detach() - y) * x, 2 * x.T @ x / N


def first_weights(scheme, steps, batch_size=2):
    return torch.stack(list(itertools.islice(noise_weights(scheme, N, batch_size), steps)))


@pytest.mark.parametrize("kept", [0, 100])
def test_the_root_squares_to_the_covariance(regression, kept, monkeypatch):
    monkeypatch.setattr(gradient_noise, "_KEPT", kept)
    objective, gradients, _ = regression
    sigma = CovarianceRoot(objective, lr=0.3, batch_size=2) @ torch.eye(N).double()
    assert_close(sigma @ sigma.T, 0.3 / 2 * gradients.T.cov(correction=0))


@pytest.mark.parametrize(
    ("scheme", "batch_size", "batches"),
    [
        (sgd.RandomReshuffle, 2, list(itertools.combinations(range(N), 2))),
        (sgd.RandomReshuffle, 4, list(itertools.combinations(range(N), 4))),
        (sgd.WithReplacement, 2, list(itertools.product(range(N), repeat=2))),
    ],
)
def test_noise_has_the_covariance_of_all_batches(regression, scheme, batch_size, batches):
    objective, gradients, _ = regression
    expected = gradients[torch.tensor(batches)].mean(1).T.cov(correction=0)
    noise = first_weights(scheme, 6000, batch_size) @ gradients / N
    assert (noise.T @ noise / 6000 - expected).norm() < 0.08 * expected.norm()
    assert_close(
        objective.gradient(1 + first_weights(scheme, 1, batch_size)[0]),
        gradients.mean(0) + noise[0],
    )


def test_noise_cancels_over_an_epoch_and_follows_the_scheme():
    epochs = first_weights(sgd.FlipFlopSingleShuffle, 9).view(3, 3, N)
    assert_close(epochs.sum(1), torch.zeros(3, N).double())
    assert_close(epochs[1], epochs[0].flip(0))
    assert_close(epochs[2], epochs[0])


def test_a_full_batch_has_no_noise():
    assert not first_weights(sgd.RandomReshuffle, 2, batch_size=N).any()


def test_the_model_has_the_mean_and_spread_of_sgd_at_a_small_rate(regression):
    objective, gradients, hessian = regression
    lr, options = 1e-3, {"batch_size": 2, "epochs": 1, "paths": 4000}
    solution = model_paths(objective, sgd.RandomReshuffle, lr=lr, **options)
    moves = solution.values - objective.theta
    assert solution.times.tolist() == pytest.approx([0, lr, 2 * lr, 3 * lr])

    batches = torch.tensor(list(itertools.combinations(range(N), 2)))
    first_step = (lr * gradients[batches].mean(1)).T.cov(correction=0)
    # The limit of many examples has n where sampling without replacement has n − 1.
    assert (moves[:, 1].T.cov() * N / (N - 1) - first_step).norm() < 0.08 * first_step.norm()
    assert moves[:, 3].var(0).sum() < 1e-3 * first_step.trace()

    newton = hessian.inverse() @ gradients.mean(0)
    flow = torch.linalg.matrix_exp(-3 * lr * hessian) @ newton - newton
    assert_close(moves[:, 3].mean(0), flow, rtol=1e-3, atol=0)
    assert_close(solution.limit.points[0], objective.theta - newton, rtol=0, atol=1e-3)


def test_sgd_paths_are_those_of_a_real_optimizer():
    x, y = torch.randn(N, 2).double(), torch.randn(N, 1).double()
    model = torch.nn.Linear(2, 1).double()
    objective = sgd.Objective(model, torch.nn.functional.mse_loss, (x, y))
    options = {"lr": 0.1, "batch_size": 2, "epochs": 2, "schedule": sgd.PowerLaw(3, 0.6)}
    paths = sgd_paths(objective, sgd.Incremental, paths=2, **options)
    assert_close(paths.times, model_paths(objective, sgd.Incremental, **options).times)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = sgd.PowerDecay(optimizer, 3, 0.6)
    for step, batch in enumerate(torch.arange(N).repeat(2).split(2), start=1):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x[batch]), y[batch]).backward()
        optimizer.step()
        scheduler.step()
        assert_close(paths.values[1, step], torch.nn.utils.parameters_to_vector(model.parameters()))


@pytest.mark.parametrize(
    ("simulate", "batch_size", "power"), [(model_paths, 2, 6), (sgd_paths, 1, 6), (sgd_paths, 2, 4)]
)
def test_flip_flop_cancels_as_in_the_model_only_without_batches(
    regression, simulate, batch_size, power
):
    options = {"batch_size": batch_size, "epochs": 2, "paths": 20}
    runs = (
        simulate(regression[0], sgd.FlipFlopSingleShuffle, lr=lr, **options) for lr in (1e-3, 1e-4)
    )
    large, small = (run.values[:, -1].var(0).sum() for run in runs)
    assert float((large / small).log10()) == pytest.approx(power, abs=0.05)


def test_batches_must_fill_the_epoch(regression):
    with pytest.raises(ValueError, match="does not divide"):
        model_paths(regression[0], sgd.SingleShuffle, lr=0.1, batch_size=4, epochs=1)


@pytest.mark.parametrize("simulate", [sgd_paths, model_paths])
def test_a_summed_loss_steps_as_the_mean_loss_does_at_b_times_the_rate(simulate):
    model, data = torch.nn.Linear(2, 1).double(), (torch.randn(N, 2), torch.randn(N, 1))
    summed, mean = (
        sgd.Objective(model, torch.nn.MSELoss(reduction=name), data) for name in ("sum", "mean")
    )
    options = {"batch_size": 2, "epochs": 2, "paths": 3}
    assert_close(
        simulate(summed, "random-reshuffle", lr=0.01, **options).values,
        simulate(mean, sgd.RandomReshuffle, lr=0.02, **options).values,
    )
