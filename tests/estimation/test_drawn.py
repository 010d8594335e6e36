"""The default measurement against closed forms over the whole training set."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import sgd_dynamics as sgd
from sgd_dynamics.callbacks import CovarianceSpectrum, FisherTrace, HessianEigenvalues
from sgd_dynamics.estimation.eigenvalues import by_rank
from sgd_dynamics.estimation.estimator import MATRICES
from sgd_dynamics.estimation.pool import Pool

N, B, FEATURES = 6144, 32, 6


def problem(sharpness=1.0):
    """A linear classifier that is sure of most examples when it is sharp."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(N, FEATURES, generator=generator) * torch.linspace(2, 0.5, FEATURES)
    model = nn.Linear(FEATURES, 3, bias=False)
    model.weight.data = sharpness * torch.randn(3, FEATURES, generator=generator)
    return model, x, model(x).softmax(1).multinomial(1, generator=generator)[:, 0]


def closed_forms(model, x, y, weights=1.0):
    x, p = x.double(), model(x).detach().double().softmax(1)
    curvature = (torch.diag_embed(p) - p[:, :, None] * p[:, None]) * weights
    hessian = torch.einsum("zab,zi,zj->aibj", curvature, x, x).reshape(18, 18) / len(x)
    gradients = ((p - F.one_hot(y, 3))[:, :, None] * x[:, None] * weights).flatten(1)
    covariance = gradients.T.cov(correction=0)
    return hessian, {
        "hessian/lambda_1": torch.linalg.eigvalsh(hessian)[-1],
        "hessian/lambda_2": torch.linalg.eigvalsh(hessian)[-2],
        "fisher/trace": hessian.trace(),
        "empirical_fisher/trace": gradients.square().sum(1).mean(),
        "covariance/trace": covariance.trace(),
        "covariance/lambda_1": torch.linalg.eigvalsh(covariance)[-1],
    }


def records(model, loss_fn, data, count, optimizer=None, **options):
    """Measurements at the same weights, each on other samples."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    callbacks = [HessianEigenvalues(2), FisherTrace(), CovarianceSpectrum(1)]
    options = {"batch_size": B, "callbacks": callbacks, **options}
    return [
        sgd.track(model, optimizer, loss_fn, data, seed=seed, **options).measure()
        for seed in range(count)
    ]


def assert_honest(found, truth, accurate=("hessian/lambda_1",)):
    scores = []
    for key, value in truth.items():
        errors, stderrs = torch.tensor([[r[key] - value, r[f"{key}_stderr"]] for r in found]).T
        scores.append(errors / stderrs)
        assert scores[-1].square().mean() < 2.0**2, key
        assert key not in accurate or stderrs.median() <= 0.05 * 1.2 * value, key
    assert 0.3 < torch.cat(scores).square().mean().sqrt() < 1.4


@pytest.mark.parametrize("sharpness", [0.3, 5.0])
def test_errors_are_honest_and_meet_the_accuracy(sharpness):
    model, x, y = problem(sharpness)
    found, (_, truth) = records(model, F.cross_entropy, (x, y), 32), closed_forms(model, x, y)
    assert_honest(found, truth, ("hessian/lambda_1", "fisher/trace", "covariance/trace"))
    assert all(record["probe/examples"] < N for record in found)


@pytest.mark.parametrize("examples", ["auto", 1024])
def test_a_callback_gets_every_matrix_of_the_whole_set(examples):
    model, x, y = problem(2.0)
    hessian, _ = closed_forms(model, x, y)
    residuals = model(x).detach().softmax(1) - F.one_hot(y, 3)
    gradients = (residuals[:, :, None] * x[:, None]).flatten(1).double()
    matrices = dict.fromkeys(MATRICES, hessian)
    matrices["empirical_fisher"] = gradients.T @ gradients / N
    matrices["covariance"] = gradients.T.cov(correction=0)

    def everything(context):
        tops = {f"{name}/top": context.spectrum(name, 1).estimate(0) for name in MATRICES}
        return tops | {f"{name}/trace": context.trace(name) for name in MATRICES}

    truth = {f"{name}/top": torch.linalg.eigvalsh(one)[-1] for name, one in matrices.items()}
    truth |= {f"{name}/trace": one.trace() for name, one in matrices.items()}
    found = records(model, F.cross_entropy, (x, y), 8, callbacks=[everything], examples=examples)
    assert_honest(found, truth, accurate=())


def test_a_fixed_subsets_loss_and_gradient_norm_have_its_error():
    model, x, y = problem()
    y = y.where(torch.arange(N) % 3 > 0, 0)
    loss = F.cross_entropy(model(x), y)
    norm = torch.autograd.grad(loss, model.weight)[0].norm()
    found = records(model, F.cross_entropy, (x, y), 16, callbacks=[], examples=512)
    assert_honest(found, {"probe/loss": loss.item(), "probe/gradient_norm": norm.item()})


def test_class_weights_are_measured_in_the_loops_own_batches():
    (model, x, y), classes = problem(), torch.tensor([1.0, 2.0, 4.0])
    weights = classes[y].view(-1, B)
    weights = (weights / weights.mean(1, keepdim=True)).view(-1, 1, 1)
    batches = list(zip(x.split(B), y.split(B), strict=True))
    found = records(model, nn.CrossEntropyLoss(classes), batches, 4, batch_size=None)
    assert_honest(found, closed_forms(model, x, y, weights)[1])


def test_a_loss_that_is_no_sum_has_errors_from_its_batches():
    model, x, y = problem()
    batches = list(zip(x.split(B), y.split(B), strict=True))

    def root(output, target):
        return F.cross_entropy(output, target).sqrt()

    def loss(weight):
        return F.cross_entropy(x @ weight.T, y, reduction="none").view(-1, B).mean(1).sqrt().mean()

    hessian = torch.func.jacrev(torch.func.grad(loss))(model.weight.detach()).reshape(18, 18)
    truth = {
        "hessian/lambda_1": torch.linalg.eigvalsh(hessian)[-1],
        "probe/loss": loss(model.weight),
    }
    found = records(model, root, batches, 4, batch_size=None)
    assert_honest(found, {key: float(value.detach()) for key, value in truth.items()})
    assert all(record["fisher/trace_stderr"] > 0 for record in found)


def test_a_loss_that_depends_on_its_batch_is_a_mean_over_groupings():
    model, x, y = problem()
    x, y, generator = x[:64], y[:64], torch.Generator().manual_seed(1)
    batches = torch.rand(4000, 64, generator=generator).argsort(1)[:, :8]

    def loss(weight):
        return F.cross_entropy(x @ weight.T, y, reduction="none")[batches].mean(1).square().mean()

    hessian = torch.func.jacrev(torch.func.grad(loss))(model.weight.detach()).reshape(18, 18)
    loader = DataLoader(TensorDataset(x, y), 8, shuffle=True)
    options = {"batch_size": None, "callbacks": [HessianEigenvalues(1)]}
    found = records(model, lambda *pair: F.cross_entropy(*pair).square(), loader, 4, **options)
    assert_honest(found, {"hessian/lambda_1": float(torch.linalg.eigvalsh(hessian)[-1])}, ())


def test_a_mean_over_a_few_tokens_is_a_mean_over_groupings():
    model, x, y = problem()
    x, y = x[:640].view(64, 10, -1).clone(), y[:640].view(64, 10).clone()
    x[::2], y[::2, 1:] = 3 * x[::2], -100
    counts = (y >= 0).sum(1)

    def loss(weight):
        sums = F.cross_entropy((x @ weight.T).mT, y, reduction="none").sum(1)
        return ((sums[:, None] + sums) / (counts[:, None] + counts))[torch.eye(64) == 0].mean()

    hessian = torch.func.jacrev(torch.func.grad(loss))(model.weight.detach()).reshape(18, 18)
    loader = DataLoader(TensorDataset(x, y), 2, shuffle=True)
    options = {"batch_size": None, "callbacks": [HessianEigenvalues(1)], "accuracy": 0.1}
    found = records(model, lambda z, y: F.cross_entropy(z.mT, y), loader, 3, **options)
    assert_honest(found, {"hessian/lambda_1": float(torch.linalg.eigvalsh(hessian)[-1])}, ())


@pytest.mark.parametrize("masked", [False, True])
def test_padding_that_is_not_masked_is_a_mean_over_groupings(masked):
    model, x, y = problem()
    x, y, lengths = x[:64], y[:64], torch.arange(64) % 4 * 3 + 1
    data = [(row.repeat(n, 1), label) for row, label, n in zip(x, y, lengths, strict=True)]

    def collate(examples):
        rows, labels = zip(*examples, strict=True)
        return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.stack(labels)

    def forward(model, batch):
        count = batch[0].any(2).sum(1, keepdim=True) if masked else batch[0].shape[1]
        return model(batch[0].sum(1) / count), batch[1]

    options = {"batch_size": None, "callbacks": [HessianEigenvalues(1)], "forward": forward}
    loader = DataLoader(data, 2, shuffle=True, collate_fn=collate)
    found = records(model, F.cross_entropy, loader, 1 if masked else 3, **options)
    own, other = (torch.eye(64) == 0).nonzero().T
    share = 1 if masked else (lengths[own] / lengths[own].maximum(lengths[other]))[:, None]
    truth = float(closed_forms(model, share * x[own], y[own])[1]["hessian/lambda_1"])
    if masked:
        assert found[0]["hessian/lambda_1"] == pytest.approx(truth, rel=2e-3)
    else:
        assert_honest(found, {"hessian/lambda_1": truth}, ())


def test_batches_that_share_a_pass_still_have_errors_of_their_own():
    """The slope has no layer rule, so its terms come from passes over several examples."""
    linear, x, y = problem(0.3)
    model = nn.Sequential(nn.PReLU(init=1.0), linear)
    order = x.norm(dim=1).argsort()
    batches = list(zip(x[order].split(16), y[order].split(16), strict=True))
    _, truth = closed_forms(linear, x, y)
    p, slope = linear(x).detach().softmax(1), linear(x.clamp(max=0)).detach()
    own = {
        "fisher/trace": (p * slope.square()).sum(1) - (p * slope).sum(1).square(),
        "empirical_fisher/trace": ((p - F.one_hot(y, 3)) * slope).sum(1).square(),
    }
    found = records(model, F.cross_entropy, batches, 12, callbacks=[FisherTrace()], batch_size=None)
    assert_honest(found, {key: truth[key] + terms.mean() for key, terms in own.items()})


def test_a_repeated_eigenvalue_counts_as_often_as_it_occurs():
    x, model = problem()[1], nn.Linear(FEATURES, 3, bias=False)
    options = {"callbacks": [HessianEigenvalues(4)]}
    (found,) = records(model, F.mse_loss, (x.repeat(8, 1), x[:, :3].repeat(8, 1)), 1, **options)
    values = torch.linalg.eigvalsh(2 / 3 * x.double().T @ x.double() / N)[[-1, -1, -1, -2]]
    for key, value in zip((f"hessian/lambda_{i}" for i in "1234"), values, strict=True):
        assert abs(found[key] - value) < 3 * found[f"{key}_stderr"] < 0.4 * value


def test_a_rank_has_the_error_of_any_value_that_may_hold_it():
    # Two errors above the second value lies 1.1, which would be the largest.
    assert by_rank([1.0, 0.9, 0.1], [0.01, 0.1, 0.02]) == pytest.approx([0.05, 0.1, 0.02])


def test_a_lower_eigenvalue_allows_for_a_steep_direction_that_the_sample_lacks():
    """Five features are large in one example in fifty, and three are small in all."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(N, 8, generator=generator).sign()
    x[:, :5] *= 7 * (torch.rand(N, 5, generator=generator) < 0.02)
    x[:, 5:] *= 0.6
    truth = 2 * torch.linalg.eigvalsh(x.T @ x / N)[-5].item()

    def loss_fn(f, y):  # It ties a batch together, so no example is drawn for its size.
        return F.mse_loss(f, y) + 1e-4 * f.std()

    model, callbacks = nn.Linear(8, 1, bias=False), [HessianEigenvalues(5)]
    for record in records(model, loss_fn, (x, x[:, :1]), 6, callbacks=callbacks):
        value, stderr = record["hessian/lambda_5"], record["hessian/lambda_5_stderr"]
        assert abs(value - truth) < 3 * stderr < truth / 2


def test_a_flat_spectrum_is_not_read_from_a_small_pool():
    x, model = torch.randn(12_000, 150), nn.Linear(150, 1, bias=False)
    found = records(model, F.mse_loss, (x, x[:, :1]), 2, callbacks=[HessianEigenvalues(1)])
    truth = float(torch.linalg.eigvalsh(2 * x.double().T @ x.double() / len(x))[-1])
    assert all(abs(r["hessian/lambda_1"] - truth) < 2 * r["hessian/lambda_1_stderr"] for r in found)


def test_augmentation_that_a_batch_shares_has_the_error_of_so_many_batches():
    x, model = 1 + 0.1 * torch.randn(512, 1), nn.Linear(1, 1, bias=False)

    def scaled(rows):
        return 2 * torch.rand(()) * torch.stack(rows), torch.zeros(len(rows), 1)

    loader = DataLoader(list(x), B, shuffle=True, collate_fn=scaled)
    options = {"batch_size": None, "callbacks": [HessianEigenvalues(1)]}
    found = records(model, F.mse_loss, loader, 8, **options)
    assert_honest(found, {"hessian/lambda_1": 2 * 4 / 3 * float(x.square().mean())}, ())


def test_an_eigenvalue_that_is_lost_in_the_first_ones_rounding_says_so():
    x, model = torch.randn(100, 4) * torch.tensor([5e4, 1, 1, 1]), nn.Linear(4, 1, bias=False)
    (record,) = records(model, F.mse_loss, (x, x[:, 1:2]), 1, callbacks=[HessianEigenvalues(2)])
    truth = float(torch.linalg.eigvalsh(2 * x.double().T @ x.double() / len(x))[-2])
    assert abs(record["hessian/lambda_2"] - truth) < record["hessian/lambda_2_stderr"]
    assert "hessian/lambda_1_stderr" not in record


def test_a_few_steep_examples_of_a_small_model_are_not_missed_also_after_resuming():
    x, y, model = torch.randn(N, 1), torch.ones(N, 1), nn.Linear(1, 1, bias=False)
    y[:2] = 0.01

    def tracker():
        optimizer, relative = (
            torch.optim.SGD(model.parameters(), 0.1),
            lambda z, y: (z / y - 1) ** 2,
        )
        options = {"batch_size": B, "callbacks": [HessianEigenvalues(1)]}
        return sgd.track(model, optimizer, lambda *pair: relative(*pair).mean(), (x, y), **options)

    truth, first = float(2 * (x / y).square().mean()), tracker()
    assert first.measure()["hessian/lambda_1"] == pytest.approx(truth, rel=2e-3)
    y[:2] = 1
    (second := tracker()).load_state_dict(first.state_dict())
    assert len(second.examples) == N


def test_a_rare_branch_that_a_batch_shares_is_drawn():
    def forward(model, batch):
        return model(batch[0]) * (3 if random.random() < 0.1 else 1), batch[1]

    x, model = torch.randn(512, 1), nn.Linear(1, 1, bias=False)
    options = {"forward": forward, "callbacks": [HessianEigenvalues(1)], "accuracy": 0.2}
    found = records(model, F.mse_loss, (x, 0 * x), 8, **options)
    assert_honest(found, {"hessian/lambda_1": 2 * 1.8 * float(x.square().mean())}, ())


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("examples", [None, "auto"])
def test_batches_of_unequal_size_each_count_as_one_step(reduction, examples):
    x, model = torch.randn(5200, 1), nn.Linear(1, 1, bias=False)
    x[:200] *= 2
    batches = [(part, 0 * part) for part in x.split([10] * 20 + [250] * 20)]
    curvature = 2 * float(sum(getattr(part.square(), reduction)() for part, _ in batches)) / 40
    truth = {"hessian/lambda_1": curvature, "probe/loss": curvature / 2 * model.weight.item() ** 2}
    options = {"batch_size": None, "examples": examples, "callbacks": [HessianEigenvalues(1)]}
    (record,) = records(model, nn.MSELoss(reduction=reduction), batches, 1, **options)
    for key, value in truth.items():
        assert abs(record[key] - value) < 1e-3 * value + 2 * record.get(f"{key}_stderr", 0)
        assert record.get(f"{key}_stderr", 0) < 0.4 * value


def test_a_few_odd_batches_of_a_small_model_are_not_missed():
    x, model = torch.randn(8000, 1), nn.Linear(1, 1, bias=False)
    x[-400:] *= 1.6
    options = {"batch_size": None, "callbacks": [HessianEigenvalues(1)]}
    (record,) = records(model, F.mse_loss, [(a, 0 * a) for a in x.split(200)], 1, **options)
    assert record["hessian/lambda_1"] == pytest.approx(2 * float(x.square().mean()), rel=2e-3)


def test_heavy_tails_widen_the_pool_to_all_the_data():
    torch.manual_seed(0)
    model, x = nn.Linear(1, 1, bias=False), torch.ones(N, 1)
    y = model(x).detach() + torch.distributions.StudentT(2.5).sample((N, 1))
    found = records(model, F.mse_loss, (x, y), 6, callbacks=[FisherTrace()])
    truth = float(4 * (model(x).detach() - y).square().mean())
    assert all(r["empirical_fisher/trace"] == pytest.approx(truth, 0.1) for r in found)


def test_u_is_within_its_error_where_eigenvalues_are_close():
    model, x, y = problem(2.0)
    x = x / x.std(0)
    values, vectors = torch.linalg.eigh(closed_forms(model, x, y)[0])
    first, second = (x.double() @ vectors[:, i].view(3, FEATURES).T for i in (-1, -2))
    p = model(x).detach().double().softmax(1)
    slopes = ((p - F.one_hot(y, 3)) * second).sum(1)
    cross = (p * first * second).sum(1) - (p * first).sum(1) * (p * second).sum(1)
    truth = float(2 * torch.stack([slopes, cross]).cov(correction=0)[0, 1].abs())
    options = {"callbacks": [sgd.callbacks.BreakEvenDetector()], "sampler": sgd.RandomReshuffle(N)}
    found = records(model, F.cross_entropy, (x, y), 8, **options)
    assert values[-2] > 0.8 * values[-1]
    assert all(abs(r["prop8/u"] - truth) < 2 * r["prop8/u_stderr"] for r in found)


def test_the_break_even_point_follows_a_solve_on_all_the_data():
    torch.manual_seed(0)
    n, detector = 2304, [sgd.callbacks.BreakEvenDetector()]
    x = torch.randn(n, 40)
    x[: n // 32, 0] *= 16  # A few rows hold the top eigenvalue, though all are equally long.
    x = F.normalize(x)
    model = nn.Linear(40, 1, bias=False)
    y = model(x).detach() + torch.randn(n, 1)
    values, vectors = torch.linalg.eigh(2 * x.T.double() @ x.double() / n)
    variance = (2 * (x.double() @ vectors[:, -1]) ** 2).var(correction=0) * (n - B) / B / (n - 1)
    truth = float(0.1 * (values[-1] + variance / values[-1]) / 2)
    for record in records(model, F.mse_loss, (x, y), 2, callbacks=detector, accuracy=0.025):
        assert record["stability/sharpness_stderr"] < 0.01 * values[-1]  # only the solver's
        assert record["stability/break_even"] == pytest.approx(truth, 0.02)


def test_adams_sharpness_is_that_of_the_whole_set():
    model, x, y = problem(2.0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in torch.arange(20 * B).split(B):
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    squares = optimizer.state[model.weight]["exp_avg_sq"].double().flatten() / (1 - 0.999**20)
    scale = ((1 - 0.9**20) * (squares.sqrt() + 1e-8)).rsqrt()
    matrix = scale[:, None] * closed_forms(model, x, y)[0] * scale
    detector = [sgd.callbacks.BreakEvenDetector()]
    found = records(model, F.cross_entropy, (x, y), 4, optimizer, callbacks=detector)
    truth = {"stability/sharpness": torch.linalg.eigvalsh(matrix)[-1]}
    assert_honest(found, truth, accurate=truth)


def test_a_finer_accuracy_is_met_and_a_callbacks_objective_stays_uniform():
    model, x, y = problem(2.0)

    def mine(context):
        assert context.objective.n == 2048 and context.objective.chunks.importance is None
        return {"top": context.top("hessian", 1).values[0]}

    options = {"accuracy": 0.02, "callbacks": [HessianEigenvalues(1), mine]}
    (record,) = records(model, F.cross_entropy, (x, y), 1, **options)
    assert record["hessian/lambda_1_stderr"] <= 0.02 * record["top"] * 1.001
    assert record["top"] == pytest.approx(
        float(closed_forms(model, x, y)[1]["hessian/lambda_1"]), 0.06
    )


def test_draws_take_each_example_with_the_chance_that_its_weight_says():
    model, x, y = problem(5.0)
    x[:256, -1] = torch.arange(256) / 1024
    objective = sgd.Objective(model, F.cross_entropy, (x[:256], y[:256]), per_batch=True)
    pool, generator = Pool(objective, None, 256), torch.Generator().manual_seed(0)
    totals, counts = torch.zeros(256, dtype=torch.float64), torch.zeros(256)
    for _ in range(300):
        sample = pool.draw(64, generator)
        chosen = (1024 * sample.objective.examples.batches[0].data[0][:, -1]).round().long()
        assert len(chosen.unique()) == 64
        totals[chosen] += sample.design.weights * 256 / 64 / 300
        counts[chosen] += 1
    assert counts.max() == 300 and counts.min() < 30
    assert ((totals - 1) * counts.sqrt()).square().mean() < 1.3


def run(steps, state=None):
    model, x, y = problem()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    tracker = sgd.track(model, optimizer, F.cross_entropy, (x, y), batch_size=B, every=4)
    if state:
        model.load_state_dict(state[0])
        tracker.load_state_dict(state[1])
    for batch in torch.arange(N).split(B)[tracker.step : steps]:
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    return model.state_dict(), tracker.state_dict()


def test_a_resumed_run_draws_the_same_samples():
    unbroken, resumed = run(8)[1]["records"], run(8, run(5))[1]["records"]
    assert [record["step"] for record in unbroken] == [0, 4, 8]
    assert unbroken == resumed
    assert all(map(math.isfinite, unbroken[-1].values()))


@pytest.mark.parametrize("small_model", [False, True])
def test_heavy_tailed_weights_inside_a_data_set_of_ones_own_are_not_missed(
    small_model, monkeypatch
):
    if not small_model:
        monkeypatch.setattr("sgd_dynamics.tracker.subject.SMALL_WORK", 0)
        monkeypatch.setattr("sgd_dynamics.estimation.pairs.SMALL_WORK", 0)
    torch.manual_seed(0)
    x, weights = torch.randn(20_000, 1), (2.5 * torch.randn(20_000, 1)).exp()
    model, rows = nn.Linear(1, 1, bias=False), StackDataset(x, weights)
    loss = (model(x) - 1).detach().double().square() * weights
    truth = {
        "probe/loss": loss.mean(),
        "hessian/lambda_1": (2 * weights * x**2).mean(),
        "empirical_fisher/trace": (4 * loss * weights * x**2).mean(),
    }
    options = {"callbacks": [HessianEigenvalues(1), FisherTrace()]}
    for record in records(model, lambda z, w: (w * (z - 1) ** 2).mean(), rows, 3, **options):
        for key, value in truth.items():
            assert abs(record[key] - value) < 1e-3 * value + 3 * record.get(f"{key}_stderr", 0)
            assert record.get(f"{key}_stderr", 0) < 0.1 * value


def test_the_few_large_inputs_that_hold_the_top_eigenvalues_are_drawn(monkeypatch):
    monkeypatch.setattr("sgd_dynamics.tracker.subject.SMALL_WORK", 0)
    monkeypatch.setattr("sgd_dynamics.estimation.pairs.SMALL_WORK", 0)
    torch.manual_seed(0)
    x, model = (1.5 * torch.randn(N, 4)).exp(), nn.Linear(4, 1, bias=False)
    values = torch.linalg.eigvalsh(2 * x.double().T @ x.double() / N).flip(0)
    data = x, model(x).detach() + 1
    found = records(model, F.mse_loss, data, 12, callbacks=[HessianEigenvalues(3)])
    assert_honest(found, {f"hessian/lambda_{i + 1}": values[i] for i in range(3)})
    assert max(record["probe/examples"] for record in found) < N / 4


def test_a_solve_on_all_the_data_keeps_the_error_of_one_grouping():
    """The loss is w² times the product of two means over a batch, whose expectation is known."""
    torch.manual_seed(0)
    n, x, model = 3200, torch.randn(3200, 1) + 0.05, nn.Linear(1, 1, bias=False)
    truth = 2 * float(x.mean() ** 2 + x.var() * (n - 64) / (64 * n))
    options = {"batch_size": 64, "callbacks": [HessianEigenvalues(1)]}
    options["sampler"] = sgd.RandomReshuffle(n)
    found = records(model, lambda z, _: z.mean() ** 2, (x, x), 12, **options)
    assert_honest(found, {"hessian/lambda_1": truth}, ())
