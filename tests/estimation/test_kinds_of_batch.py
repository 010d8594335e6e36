"""Batches that differ as wholes, where a few of them may all be of the usual kind."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import sgd_dynamics as sgd
from sgd_dynamics.callbacks import BottomEigenvalue, FisherTrace, HessianEigenvalues
from sgd_dynamics.tracker import subject
from tests.curvature.models import Net
from tests.estimation.test_drawn import assert_honest, closed_forms, problem, records

N, B = 9600, 48
X = torch.randn(N, 8, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([2, 1, 0.5])
Y = X[:, 0, :1]


@pytest.fixture(autouse=True)
def as_for_a_large_model(monkeypatch):
    monkeypatch.setattr(subject, "SMALL_WORK", 0)


def summing(outputs=1):
    """Linear in its weights, so that a squared error's Hessian is 2·mean(xxᵀ)."""
    torch.manual_seed(0)
    return Net(lambda m, x: m.body(x.sum(1)), body=nn.Linear(3, outputs, bias=False))


def truth(hessian):
    return {"hessian/lambda_1": torch.linalg.eigvalsh(hessian)[-1], "fisher/trace": hessian.trace()}


def moment(x):
    return 2 * x.sum(1).double().T @ x.sum(1).double() / len(x)


def measured(data, loss_fn=F.mse_loss, model=None, **options):
    options |= {"batch_size": None, "callbacks": [HessianEigenvalues(1), FisherTrace()]}
    return records(model or summing(), loss_fn, data, 8, **options)


def now_and_then_longer(batch):
    return batch[0][:, : 8 if random.random() < 0.1 else 1], batch[1]


@pytest.mark.parametrize("examples", ["auto", 2048])
def test_a_collator_that_now_and_then_makes_a_batch_longer(examples):
    def collate(rows):
        return now_and_then_longer(default_collate(rows))

    loader = DataLoader(TensorDataset(X, Y), B, shuffle=True, collate_fn=collate)
    expected = truth(0.1 * moment(X) + 0.9 * moment(X[:, :1]))
    assert_honest(measured(loader, examples=examples), expected, accurate=())


def test_a_list_in_which_a_few_batches_are_longer():
    random.seed(0)
    batches = list(map(now_and_then_longer, zip(X.split(B), Y.split(B), strict=True)))
    expected = truth(sum(moment(x) for x, _ in batches) / len(batches))
    for record in measured(batches):
        for key, value in expected.items():
            assert abs(record[key] - value) < 2 * record[f"{key}_stderr"] < value / 2


def test_a_mean_over_the_few_rows_that_have_a_second_label():
    def loss(output, y):
        first, rare = F.mse_loss(output[:, 0], y[:, 0]) / 20, y[:, 1] > 0
        return first + output[rare, 1].square().mean() if rare.any() else first

    rare = torch.arange(N) % 200 == 0
    loader = DataLoader(TensorDataset(X, torch.cat([Y, rare[:, None]], 1)), B, shuffle=True)
    reached = 1 - (1 - rare.sum() / (N - torch.arange(B))).prod()
    expected = truth(torch.block_diag(moment(X) / 20, reached * moment(X[rare])))
    assert_honest(measured(loader, loss, summing(2)), expected, accurate=())


def test_a_fixed_subsets_error_covers_how_it_spreads_a_flat_spectrum():
    x = torch.randn(N, 100, generator=torch.Generator().manual_seed(0))
    lowest, *_, highest = torch.linalg.eigvalsh(2 * x.T @ x / N)
    callbacks = [HessianEigenvalues(1), BottomEigenvalue()]
    model = nn.Linear(100, 1, bias=False)
    for record in records(model, F.mse_loss, (x, Y), 3, examples=512, callbacks=callbacks):
        for key, value in (("hessian/lambda_1", highest), ("hessian/lambda_min", lowest)):
            assert 0.5 < abs(record[key] - value) / record[f"{key}_stderr"] < 3


def test_a_rare_branch_that_is_steep_in_another_direction():
    """Too few draws of it leave the usual direction on top, with a small error."""
    stretch = torch.tensor([1.0, 9.0, 1.0])

    def forward(model, x):
        return model.body(x.sum(1) * (stretch if random.random() < 0.1 else 1))

    model = Net(forward, body=nn.Linear(3, 1, bias=False))
    expected = truth(0.9 * moment(X) + 0.1 * moment(X * stretch))["hessian/lambda_1"]
    for record in records(model, F.mse_loss, (X, Y), 12, callbacks=[HessianEigenvalues(1)]):
        stderr = record["hessian/lambda_1_stderr"]
        assert abs(record["hessian/lambda_1"] - expected) < 3 * stderr < 1.5 * expected


def test_the_loss_includes_a_draw_that_one_batch_in_thirty_gets():
    model = Net(lambda m, x: m.body(x.sum(1)) + 30 * (random.random() < 0.03), body=nn.Linear(3, 1))
    with torch.no_grad():
        errors = model.body(X.sum(1)) - Y
    expected = float(0.97 * errors.square().mean() + 0.03 * (errors + 30).square().mean())
    for record in records(model, F.mse_loss, (X, Y), 12, callbacks=[]):
        assert abs(record["probe/loss"] - expected) < 3 * record["probe/loss_stderr"]


def test_a_rare_term_of_a_model_that_returns_its_loss():
    def forward(model, x, y):
        penalty = model.body.weight.square().sum() * 400 * (random.random() < 0.05)
        return F.mse_loss(model.body(x.sum(1)), y) + penalty

    model = Net(forward, body=nn.Linear(3, 1, bias=False))
    expected = truth(moment(X))["hessian/lambda_1"] + 2 * 400 * 0.05
    for record in records(model, None, (X, Y), 6, callbacks=[HessianEigenvalues(1)]):
        assert abs(record["hessian/lambda_1"] - expected) < 3 * record["hessian/lambda_1_stderr"]


@pytest.mark.parametrize("first", [None, torch.ones(3)])
def test_class_weights_that_are_set_between_measurements(first):
    model, x, y = problem()
    loss_fn, optimizer = nn.CrossEntropyLoss(first), torch.optim.SGD(model.parameters(), 0.1)
    options = {"batch_size": 32, "callbacks": [HessianEigenvalues(1), FisherTrace()]}
    tracker = sgd.track(model, optimizer, loss_fn, (x, y), check_loop=False, **options)
    tracker.measure()
    loss_fn.weight = torch.tensor([0.01, 0.03, 0.002])
    weights = loss_fn.weight[y] / loss_fn.weight[y].mean()
    hessian, _ = closed_forms(model, x, y, weights[:, None, None])
    record = tracker.measure()
    for key, value in truth(hessian).items():
        assert abs(record[key] - value) < 3 * record[f"{key}_stderr"] < value / 4


def test_a_rare_class_of_great_weight_that_the_first_batches_lack():
    torch.manual_seed(0)
    x, y = torch.randn(2048, 3), torch.zeros(2048, dtype=torch.long)
    model, weights = nn.Linear(3, 2), torch.tensor([1.0, 100.0])

    def tracker(labels):
        loss_fn = nn.CrossEntropyLoss(weights)
        return sgd.track(model, None, loss_fn, (x, labels), batch_size=32, callbacks=[])

    with tracker(y) as first:  # The class goes to the examples that are measured last.
        y[torch.isin(x[:, 0], first.examples.batches[0].data[0][500::75, 0])] = 1
    rows = torch.cat([torch.randperm(2048) for _ in range(200)]).view(-1, 32)
    losses = F.cross_entropy(model(x), y, weights, reduction="none")
    loss = (losses[rows].sum(1) / weights[y][rows].sum(1)).mean()
    expected = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, model.parameters()))
    with tracker(y) as second:
        for second.step in range(8):
            record = second.measure()
            error = record["probe/gradient_norm_stderr"]
            assert abs(record["probe/gradient_norm"] - expected) < 3 * error
