"""Diagonals and the Hessian's trace, against dense float64 references."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sgd_dynamics as sgd
from sgd_dynamics.curvature import fisher_diagonal, hessian_minus_fisher, matrices, matrix
from sgd_dynamics.curvature.hessian_minus_fisher import remainder_draws
from sgd_dynamics.curvature.linearity import curved_parameters
from tests.curvature.cases import CASES, classifier, general, image
from tests.curvature.dense import Dense
from tests.curvature.models import mlp, two_layers
from tests.curvature.test_cases import MATRICES, assert_close, build

PROBED = [
    "mlp",
    "own parameters",
    "layer called twice",
    "experts",
    "batch norm in groups",
    "batch norm, training",
    "tokens, flattened time first",
    "two inputs, two outputs",
    "log-softmax and nll",
    "class weights",
    "penalty under a sum",
]


@pytest.fixture(autouse=True)
def _no_dense_shortcut(monkeypatch):
    monkeypatch.setattr(matrix, "DENSE_DIM", 0)
    monkeypatch.setattr(matrices, "DENSE_DIM", 0)


class Enumerated:
    """Stands in for random signs: draw k gives row k of a Hadamard matrix, piece by piece.

    Over all its rows the products of signs average to the identity, so a mean of draws is exact.
    """

    def __init__(self, monkeypatch):
        self.signs, self.used = hessian_minus_fisher.random_signs, 0
        monkeypatch.setattr(hessian_minus_fisher, "chunk_generator", self.start)
        monkeypatch.setattr(hessian_minus_fisher, "random_signs", self.draw)

    def start(self, graph, rows, seed, purpose):
        self.used = 0
        return seed

    def draw(self, shape, like, row):
        if isinstance(row, torch.Generator):
            return self.signs(shape, like, row)
        columns = range(self.used, self.used + math.prod(shape))
        self.used += len(columns)
        parities = [(row & column).bit_count() % 2 for column in columns]
        return 1 - 2 * like.new_tensor(parities).view(shape)


@pytest.mark.parametrize("name", CASES)
def test_every_case(name, monkeypatch):
    case = CASES[name]()
    dense, objective = Dense(case), build(case).double()
    monkeypatch.setattr(fisher_diagonal, "EXACT_PASSES", 1000)
    for kind in MATRICES[1:]:
        diagonal = getattr(sgd, kind)(objective).diagonal()
        assert_close(diagonal.value, getattr(dense, kind).diagonal(), 1e-9)
        assert not diagonal.stderr.any()

    # A block that is not probed must be zero.
    rest, slices = (dense.Hessian - dense.Fisher).diagonal(), list(objective.slices.values())
    for position in curved_parameters(objective.chunks.graph(0, keep=True)):
        rest[slices[position]] = 0
    assert rest.abs().max() <= 1e-9 * dense.Hessian.abs().max()


@pytest.mark.parametrize("name", PROBED)
def test_the_probes_have_exactly_the_right_mean(name, monkeypatch):
    case = CASES[name]()
    dense, objective, signs = Dense(case), build(case).double(), Enumerated(monkeypatch)
    remainder_draws(objective, range(1))
    rows = range(2 ** (signs.used - 1).bit_length())
    expected = (dense.Hessian - dense.Fisher).diagonal()
    assert_close(remainder_draws(objective, rows, entries=True).mean(0), expected, 1e-8)
    one = remainder_draws(objective, range(5, 6)).sum()
    assert_close(remainder_draws(objective, range(5, 6), entries=True).sum(), one, 1e-8)


def two_hidden_layers():
    layers = nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3)
    return classifier(nn.Sequential(*layers))


def convolutional(*middle):
    layers = nn.Conv2d(2, 2, 2), *middle, nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)
    return image(nn.Sequential(*layers))


@pytest.mark.parametrize(
    ("make", "curved"),
    [
        (lambda: classifier(mlp(nn.ReLU())), []),
        (lambda: classifier(mlp(nn.LeakyReLU())), []),
        (lambda: convolutional(nn.MaxPool2d(2)), []),
        (lambda: convolutional(nn.BatchNorm2d(2).eval(), nn.AvgPool2d(2)), []),
        (lambda: classifier(two_layers(lambda m, x: m.b(x + m.a(x).relu()))), []),
        (lambda: classifier(mlp(nn.Tanh())), [0, 1]),
        (lambda: general(two_layers(lambda m, x: m.b(m.a(m.a(x).relu())))), [0, 1]),
        (lambda: classifier(two_layers(lambda m, x: m.b((h := m.a(x)) * h))), [0, 1]),
    ],
)
def test_only_curved_parameters_are_probed(make, curved):
    case = make()
    objective = build(case)
    assert curved_parameters(objective.chunks.graph(0, keep=True)) == curved
    if not curved:
        trace, expected = sgd.Hessian(objective).trace(), Dense(case).Hessian
        assert trace.stderr == 0
        assert_close(trace.value, expected.trace(), 1e-5)
        assert_close(sgd.Hessian(objective).diagonal().value, expected.diagonal(), 1e-5)


@pytest.mark.parametrize("kind", MATRICES)
@pytest.mark.parametrize("name", ["class weights", "tied embedding", "penalty under a sum"])
def test_sampled_diagonals_lie_within_their_errors(name, kind, monkeypatch):
    monkeypatch.setattr(fisher_diagonal, "EXACT_PASSES", 0)
    case = CASES[name]()
    expected = getattr(Dense(case), kind).diagonal()
    found = getattr(sgd, kind)(build(case, memory=20_000)).diagonal(tol=1e-9, max_draws=40)
    error = (found.value - expected).norm()
    assert found.stderr.norm() < 0.5 * expected.norm()
    assert error <= 2.5 * found.stderr.norm() + 1e-5 * expected.norm()


def test_rescaling_and_blocks():
    case = CASES["mlp"]()
    dense, objective = Dense(case), build(case).rescaled(3.0)
    first, second, *others = objective.slices.values()
    for kind, power in zip(MATRICES, (1, 1, 2, 2), strict=True):
        expected = 3.0**power * getattr(dense, kind).diagonal()
        found = getattr(sgd, kind)(objective).block_traces([[first, second], others])
        for index, part in enumerate(expected.tensor_split([second.stop])):
            assert abs(found[index].value - part.sum()) <= 4 * found[index].stderr + 1e-5


def test_a_loss_without_terms_gets_plain_probes():
    model, x, y = mlp().double(), torch.randn(9, 4).double(), torch.randn(9, 3).double()
    objective = sgd.Objective(model, lambda f, y: F.mse_loss(f, y).sqrt(), (x, y))
    names, shapes = zip(*((name, p.shape) for name, p in model.named_parameters()), strict=True)

    def loss(theta):
        parts = theta.split([shape.numel() for shape in shapes])
        weights = {n: part.view(s) for n, part, s in zip(names, parts, shapes, strict=True)}
        return F.mse_loss(torch.func.functional_call(model, weights, x), y).sqrt()

    expected = torch.autograd.functional.hessian(loss, objective.theta).diagonal()
    found = sgd.Hessian(objective).diagonal(tol=0.2)
    assert 0 < (found.value - expected).norm() <= 2 * found.stderr.norm()
    assert sgd.Hessian(objective).trace().value == pytest.approx(float(expected.sum()))


@pytest.mark.parametrize(
    ("memory", "tol", "least"),
    # With one draw, the differences between the chunks count as noise too.
    [(None, 0.05, 0.6), (1, 100.0, 0.0)],
    ids=["many draws of one chunk", "one draw of eleven chunks"],
)
def test_the_hessians_trace_has_an_honest_error(memory, tol, least):
    case = two_hidden_layers()
    expected = float(Dense(case).Hessian.trace())
    objective, scores = build(case, memory=memory), []
    for _ in range(20):
        # Another order gives every example other signs.
        trace = sgd.Hessian(objective.subset(torch.randperm(objective.n))).trace(tol)
        scores.append((trace.value - expected) / trace.stderr)
    assert least < torch.tensor(scores).square().mean().sqrt() < 1.5


@pytest.mark.parametrize("tol", [None, 0.03])
def test_the_hessians_trace_meets_its_tolerance(tol):
    case = two_hidden_layers()
    trace = sgd.Hessian(build(case)).trace(tol)
    # At 1%, about as many draws are needed as the exact trace takes products, so either may serve.
    assert trace.stderr <= (tol or 0.01) * trace.value and (trace.stderr > 0 or tol is None)
    assert abs(trace.value - Dense(case).Hessian.trace()) < 4 * trace.stderr + 1e-6


def test_a_small_noisy_trace_is_taken_exactly():
    case = two_hidden_layers()
    trace = sgd.Hessian(build(case)).trace(tol=1e-4)
    assert trace.stderr == 0
    assert_close(trace.value, Dense(case).Hessian.trace(), 1e-5)


def test_a_diverged_model_gives_nan_at_once():
    case = CASES["mlp"]()
    objective = build(case)
    hessian = sgd.Hessian(objective.at(objective.theta * torch.nan))
    assert torch.tensor(hessian.trace().value).isnan()
    assert hessian.diagonal().value.isnan().all()
    assert not hessian.density().converged
