"""Every default key against dense float64 derivatives of each example's loss."""

import math
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call, grad, jacrev, vmap
from torch.utils.data import DataLoader

import sgd_dynamics as sgd
from sgd_dynamics.callbacks import BreakEvenDetector, HessianEigenvalues
from tests.tracker.training import dataset, loader, network, train

N, B, LR = 48, 8, 0.5
DATA = dataset(N, torch.float64)


def dense(model, data=DATA):
    named = dict(model.named_parameters())
    theta = torch.cat([p.detach().reshape(-1) for p in named.values()])

    def logits(flat, x):
        parts = zip(named.items(), flat.split([p.numel() for p in named.values()]), strict=True)
        return functional_call(model, {name: v.view_as(p) for (name, p), v in parts}, x)

    def loss(flat, x, y):
        return F.cross_entropy(logits(flat, x), y)

    def each(function):
        return vmap(function, (None, 0, 0))(theta, *data.tensors)

    x = data.tensors[0]
    return SimpleNamespace(
        theta=theta,
        losses=each(loss),
        gradients=each(grad(loss)),
        hessians=each(jacrev(grad(loss))),
        gradients_at=lambda flat: vmap(grad(loss), (None, 0, 0))(flat, *data.tensors),
        probabilities=logits(theta, x).softmax(1),
        score=jacrev(lambda flat: logits(flat, x).log_softmax(1))(theta),
    )


def expected_criteria(reference, rate, scale, decay, momentum=0.0):
    """The criteria of SGD on φ = θ/scale, with the decay as a penalty in each example's loss."""
    gradients = scale * (reference.gradients + decay * reference.theta)
    hessians = scale[:, None] * (reference.hessians + torch.diag(decay)) * scale
    values, vectors = torch.linalg.eigh(hessians.mean(0))
    (lambda_2, lambda_1), (v_2, v_1) = values[-2:].tolist(), vectors.T[-2:]

    def variance_along_v_2(flat):
        return (reference.gradients_at(flat) @ (scale * v_2)).var(correction=0)

    u = abs(float(grad(variance_along_v_2)(reference.theta) @ (scale * v_1)))
    effective = rate / (1 - momentum)
    c, norm = effective * N / B, float(gradients.mean(0).norm())
    alpha = abs(math.log(c**2 * lambda_1 * lambda_2 * norm / u)) / c
    batch_gradients = gradients.unflatten(0, (-1, B)).mean(1)
    batch_hessians = hessians.unflatten(0, (-1, B)).mean(1)
    curvatures = torch.einsum("bi,bij,bj->b", batch_gradients, batch_hessians, batch_gradients)
    noise = float((hessians @ v_1 @ v_1).var(correction=0)) * (N - B) / (B * (N - 1))
    expected = {
        "stability/sharpness": lambda_1,
        "stability/threshold": 2 * (1 + momentum) / rate,
        "stability/ratio": lambda_1 * rate / (2 + 2 * momentum),
        "stability/batch_sharpness": float((curvatures / batch_gradients.square().sum(1)).mean()),
        "stability/inverse_lr": 1 / effective,
        "prop8/u": u,
        "prop8/alpha": alpha,
        "prop8/threshold": 1 / effective + alpha,
        "prop8/locality": c * norm,
        "prop8/holds": float(lambda_2 > 1 / effective and lambda_1 >= 1 / effective + alpha),
    }
    terms = lambda_1 / (1 + momentum) + noise / (lambda_1 * (1 - momentum))
    expected["stability/break_even"] = rate * terms / 2
    return expected


def measured(model, optimizer, batches=None, loss_fn=F.cross_entropy, **options):
    batches = DataLoader(DATA, B) if batches is None else batches
    return sgd.track(model, optimizer, loss_fn, batches, **options).measure()


def assert_has(record, expected, rel=2e-3):
    assert {key: record[key] for key in expected} == pytest.approx(expected, rel=rel)


@pytest.fixture
def model():
    model = network(dtype=torch.float64)
    train(model, torch.optim.SGD(model.parameters(), LR), loader(DATA), epochs=3)
    return model


def test_spectra_and_traces(model):
    reference = dense(model)
    record = measured(model, torch.optim.SGD(model.parameters(), LR, weight_decay=0.1))
    covariance = reference.gradients.T.cov(correction=0)
    expected = {
        "probe/loss": reference.losses.mean(),
        "probe/gradient_norm": reference.gradients.mean(0).norm(),
        "fisher/trace": (reference.probabilities * reference.score.square().sum(2)).sum() / N,
        "empirical_fisher/trace": reference.gradients.square().sum() / N,
        "covariance/trace": covariance.trace(),
    }
    for name, matrix in (("hessian", reference.hessians.mean(0)), ("covariance", covariance)):
        top = torch.linalg.eigvalsh(matrix).flip(0)[:5]
        expected |= {f"{name}/lambda_{i}": value for i, value in enumerate(top, start=1)}
    assert_has(record, {key: float(value) for key, value in expected.items()}, rel=1e-3)
    assert {key for key in record if key.endswith("_stderr")} == {
        "stability/batch_sharpness_stderr",
        "stability/batch_sharpness_ratio_stderr",
    }


@pytest.mark.parametrize(
    ("first", "last", "momentum"),
    [
        ((LR, 0.0), (LR, 0.0), 0.0),
        ((3.0, 0.2), (3.0, 0.2), 0.0),
        ((LR, 0.2), (LR, 0.2), 0.9),
        ((LR, 0.3), (LR, 0.0), 0.0),
        ((LR, 0.3), (3 * LR, 0.1), 0.0),
    ],
)
def test_criteria_with_decay_groups_and_momentum(model, first, last, momentum):
    layers = ((model[0], first), (model[-1], last))
    groups = [
        {"params": layer.parameters(), "lr": lr, "weight_decay": decay}
        for layer, (lr, decay) in layers
    ]
    record = measured(model, torch.optim.SGD(groups, momentum=momentum))
    rates, decay = torch.tensor([first] * 25 + [last] * 18, dtype=torch.float64).T
    scale = (rates / first[0]).sqrt()
    assert_has(record, expected_criteria(dense(model), first[0], scale, decay, momentum))
    assert ("stability/batch_sharpness_ratio" in record) == (momentum == 0)


def test_sampling_with_replacement_has_its_own_variance_and_no_proposition_8(model):
    batches = DataLoader(DATA, B, sampler=sgd.WithReplacement(DATA))
    record = measured(model, torch.optim.SGD(model.parameters(), LR), batches)
    hessians = dense(model).hessians
    values, vectors = torch.linalg.eigh(hessians.mean(0))
    noise = (hessians @ vectors[:, -1] @ vectors[:, -1]).var(correction=0) / B
    assert_has(record, {"stability/break_even": float(LR * (values[-1] + noise / values[-1]) / 2)})
    assert not any(key.startswith("prop8/") for key in record)


def test_adams_sharpness_is_preconditioned(model):
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.1)
    with sgd.track(model, optimizer, F.cross_entropy, loader(DATA), every=100) as tracker:
        train(model, optimizer, loader(DATA))
    squares = torch.cat([optimizer.state[p]["exp_avg_sq"].reshape(-1) for p in model.parameters()])
    scale = ((1 - 0.9**6) * ((squares / (1 - 0.999**6)).sqrt() + 1e-8)).rsqrt()
    matrix = scale[:, None] * (dense(model).hessians.mean(0) + 0.1 * torch.eye(43)) * scale
    sharpness = float(torch.linalg.eigvalsh(matrix)[-1])
    first, last = tracker.records
    assert "stability/ratio" not in first and "hessian/lambda_1" in first
    assert_has(last, {"stability/sharpness": sharpness, "stability/ratio": sharpness / 3800})


@pytest.mark.parametrize("last_rate", [1, 2])
def test_a_summed_loss_is_scaled_to_one_step(model, last_rate):
    def record(lr, reduction):
        groups = [{"params": model[0].parameters()}]
        groups.append({"params": model[-1].parameters(), "lr": lr * last_rate})
        loss_fn = torch.nn.CrossEntropyLoss(reduction=reduction)
        batches = DataLoader(DATA, B // 2)
        return measured(model, torch.optim.SGD(groups, lr), batches, loss_fn, accumulate=2)

    mean, total = record(LR, "mean"), record(LR / B, "sum")
    ratios = ("stability/ratio", "stability/break_even", "stability/batch_sharpness_ratio")
    assert_has(total, {key: mean[key] for key in (*ratios, "prop8/locality")})
    assert_has(total, {key: B * mean[key] for key in ("probe/loss", "hessian/lambda_1")})


def test_standard_errors_are_the_spread_over_subsets(model):
    data, optimizer = dataset(1024, torch.float64), torch.optim.SGD(model.parameters(), LR)
    callbacks = [*sgd.callbacks.defaults()[:3], BreakEvenDetector(confirm=1)]
    options = {"batch_size": 64, "callbacks": callbacks}
    whole = measured(model, optimizer, data, examples=None, **options)
    subsets = [
        measured(model, optimizer, data, examples=256, seed=seed, **options) for seed in range(24)
    ]
    traces = [f"{name}/trace" for name in ("fisher", "empirical_fisher", "covariance")]
    others = ["hessian/lambda_1", "covariance/lambda_1", "stability/break_even", "prop8/locality"]
    for key in traces + others:
        errors = [(record[key] - whole[key]) / record[f"{key}_stderr"] for record in subsets]
        assert 0.6 < torch.tensor(errors).square().mean().sqrt() < 1.6, key
    assert all(record["prop8/u"] >= record["prop8/u_stderr"] > 0 for record in subsets)


def test_under_batch_norm_a_trace_has_the_subsets_error_too():
    model, data = network(torch.nn.BatchNorm1d(5)), dataset(2048)
    data.tensors[0][::32] *= 8  # Outliers make the subset's error outweigh the probes'.
    optimizer = torch.optim.SGD(model.parameters(), LR)

    def traces(context):
        return {name: context.trace(name) for name in ("fisher", "empirical_fisher", "covariance")}

    options = {"batch_size": 64, "callbacks": [traces], "examples": 256}
    subsets = [measured(model, optimizer, data, seed=seed, **options) for seed in range(12)]
    for key in ("fisher", "empirical_fisher", "covariance"):
        values, errors = torch.tensor([[r[key], r[f"{key}_stderr"]] for r in subsets]).T
        assert 0.5 < values.std() / errors.square().mean().sqrt() < 1.5, key


def test_one_example_has_an_unknown_error(model):
    optimizer = torch.optim.SGD(model.parameters(), LR)
    record = measured(model, optimizer, DATA, batch_size=1, examples=1)
    assert math.isnan(record["hessian/lambda_1_stderr"])


def test_a_would_be_event_is_measured_again_on_more_data(model):
    data, optimizer = dataset(200, torch.float64), torch.optim.SGD(model.parameters(), 20.0)
    whole = measured(model, optimizer, data, batch_size=B, examples=None)
    record = measured(model, optimizer, data, batch_size=B, examples=32)
    keys = ("stability/ratio", "stability/break_even", "stability/batch_sharpness", "prop8/u")
    assert_has(record, {f"verified/{key}": whole[key] for key in keys}, rel=1e-2)
    assert record["verified/examples"] == 200
    assert record["stability/ratio_stderr"] > 0 and "verified/stability/ratio_stderr" not in record
    capped = measured(model, optimizer, data, batch_size=B, examples=16)
    assert capped["verified/examples"] == 160


@pytest.mark.filterwarnings("ignore:confirmation failed")
@pytest.mark.parametrize("obstacle", ["no room for more data", "the solve fails"])
def test_an_event_that_cannot_be_confirmed_stays_undetermined(model, obstacle, monkeypatch):
    def enlarged(context, limit):
        raise MemoryError

    if obstacle == "the solve fails":
        monkeypatch.setattr(sgd.callbacks.Context, "enlarged", enlarged)
    else:
        monkeypatch.setattr("sgd_dynamics.tracker.data.MOST_BYTES", 1)
    optimizer = torch.optim.SGD(model.parameters(), 20.0, momentum=0.1)
    model.zero_grad()
    options = {"every": 1, "examples": 16, "callbacks": [BreakEvenDetector()]}
    with sgd.track(model, optimizer, F.cross_entropy, loader(DATA), **options) as tracker:
        optimizer.step()
        optimizer.step()
    assert [record["stability/ratio"] > 1 for record in tracker.records] == [True] * 3
    assert tracker.summary().status["edge_of_stability"] == "undetermined"
    assert ("confirmation failed" in str(tracker.summary())) == (obstacle == "the solve fails")


def test_callbacks_share_one_solve_for_each_matrix(model, monkeypatch):
    solves, top = Counter(), sgd.curvature.matrix.Matrix.top

    def counted(matrix, *args, **options):
        solves[type(matrix).__name__] += 1
        return top(matrix, *args, **options)

    monkeypatch.setattr(sgd.curvature.matrix.Matrix, "top", counted)
    callbacks = [*sgd.callbacks.defaults(), HessianEigenvalues(k=7)]
    optimizer = torch.optim.SGD(model.parameters(), 0.01, weight_decay=0.1)
    measured(model, optimizer, callbacks=callbacks, examples=24)
    assert solves == {"Hessian": 2, "GradientCovariance": 2}  # One is on a half, for the error.


def test_a_loss_without_a_term_for_each_example_still_has_a_sharpness(model):
    def root(output, target):
        return F.cross_entropy(output, target).sqrt()

    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    tracker = sgd.track(model, optimizer, root, loader(DATA), examples=24)
    record = tracker.measure()
    assert "nothing that needs a term for each example" in str(tracker.summary())
    assert record["stability/sharpness"] == record["hessian/lambda_1"] > 0
    assert record["hessian/lambda_1_stderr"] > 0 and "prop8/u" not in record


def test_a_model_with_one_parameter_and_a_warm_up_from_zero():
    line = torch.nn.Linear(1, 1, bias=False)
    x = torch.arange(4.0)[:, None]
    for lr in (0.0, 0.1):
        optimizer = torch.optim.SGD(line.parameters(), lr)
        record = measured(line, optimizer, (x, x), F.mse_loss, batch_size=2)
        assert_has(record, {"hessian/lambda_1": 7, "stability/ratio": 3.5 * lr})
        assert all(map(math.isfinite, record.values()))
