"""λ₁ where the first samples are too small to tell it from its neighbours."""

import pytest
import torch
from torch import nn

from sgd_dynamics.callbacks import HessianEigenvalues
from sgd_dynamics.estimation import drawn, pairs
from tests.estimation.test_drawn import records

N, FEATURES = 1024, 60


def labelled_error(output, y):
    known = y != 0
    return ((output - y).square() * known).sum() / (2 * known.sum().clamp(min=1))


@pytest.fixture
def problem(monkeypatch):
    def on_all_at_once(self, measure, on_all):
        _, *others = measure(*self.pair())
        return [*on_all(self.pool.whole()), *others]

    monkeypatch.setattr(pairs.Pairs, "refined", on_all_at_once)
    monkeypatch.setattr(pairs, "SMALL_WORK", 0)
    torch.manual_seed(0)
    spectrum = torch.cat([torch.tensor([1.0, 0.85]), torch.linspace(0.5, 0.1, FEATURES - 2)])
    x = torch.linalg.qr(torch.randn(N, FEATURES))[0] * (N * spectrum).sqrt()
    return nn.Linear(FEATURES, 1, bias=False), x, torch.randn(N, 1)


def measured(model, x, y, count):
    options = {"callbacks": [HessianEigenvalues(2)], "batch_size": 16}
    found = records(model, labelled_error, (x, y), count, **options)
    keys = "hessian/lambda_1", "hessian/lambda_1_stderr"
    return torch.tensor([[record[key] for key in keys] for record in found]).T


def test_a_start_that_holds_little_of_the_top_vector_still_finds_it(problem, monkeypatch):
    start = torch.cat([torch.tensor([0.002, 1.0]), torch.full((FEATURES - 2,), 0.1)])
    monkeypatch.setattr(drawn, "contenders", lambda *_: start)
    values, stderrs = measured(*problem, count=1)
    assert ((values - 1).abs() < 3 * stderrs).all() and stderrs.min() < 0.02


def test_a_solve_on_all_the_data_has_the_error_of_uneven_divisors(problem):
    model, x, y = problem
    y[torch.rand(N) > 0.7] = 0
    known, tops = y != 0, []
    for _ in range(64):
        order = torch.randperm(N)
        weights = known[order].view(-1, 16) / known[order].view(-1, 16).sum(1, True).clamp(min=1)
        hessian = x[order].T @ (weights.view(-1, 1) * x[order]) * 16 / N
        tops.append(torch.linalg.eigvalsh(hessian)[-1])
    values, stderrs = measured(model, x, y, count=2)
    solver = drawn.VALUE_TOL * 0.05 * values
    beyond = (stderrs.square() - solver.square()).clamp(min=0).sqrt()
    assert ((beyond / torch.stack(tops).std()).log().abs() < 0.7).all()
