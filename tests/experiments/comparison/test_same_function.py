"""Twins train the function that they measure: each against a plain loop on the user's own code."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

import sgd_dynamics as sgd
from sgd_dynamics.experiments.comparison.problem import Problem
from sgd_dynamics.experiments.comparison.trainer import Trainer
from sgd_dynamics.experiments.comparison.twins import GD, control_twins, scheme_twin, twin_loop

N, B, LR = 12, 4, 0.05
GLOBAL = nn.Linear(3, 3).double()


def data(n=N):
    x = torch.randn(n, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    return x, torch.arange(n) % 3


class OtherBranch(nn.Module):
    """Logits in training, and probabilities in evaluation."""

    def __init__(self, rate):
        super().__init__()
        self.layer, self.rate = nn.Linear(3, 3), rate

    def forward(self, x):
        x = self.layer(F.dropout(x, self.rate, self.training))
        return x if self.training else x.softmax(1)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))

    def forward(self, output, target):
        return F.cross_entropy(self.scale * output, target)


class OwnLoss(nn.Linear):
    def forward(self, x, y):
        return {"loss": F.cross_entropy(super().forward(x), y)}


def contrastive(output, _):
    return F.cross_entropy(output @ output.roll(1, 1).T, torch.arange(len(output)))


def build(case, rate=0.5):
    """(model, loss_fn). With rate 0 it is what the twins are to train."""
    torch.manual_seed(0)
    kind = {"dropout": lambda *_: OtherBranch(rate), "own loss": OwnLoss}.get(case, nn.Linear)
    model = kind(3, 3).double()

    def penalized(output, target):
        return F.cross_entropy(output, target, reduction="sum") + model.weight.square().sum()

    losses = {"sum and penalty": penalized, "batch": contrastive, "weights": Scaled()}
    return model, None if case == "own loss" else losses.get(case, F.cross_entropy)


def plain_loop(case, steps):
    """The weights after steps on the mean loss of each list of batches, and that loss."""
    model, loss_fn = build(case, rate=0.0)
    weights = [*model.parameters(), *(loss_fn.parameters() if case == "weights" else ())]

    def mean_loss(batches):
        terms = [loss_fn(model(x), y) if loss_fn else model(x, y)["loss"] for x, y in batches]
        return sum(terms) / len(terms)

    optimizer = torch.optim.SGD(weights, lr=LR)
    for batches in steps:
        optimizer.zero_grad()
        mean_loss(batches).backward()
        optimizer.step()
    return parameters_to_vector(weights).detach(), mean_loss


CASES = ["dropout", "sum and penalty", "batch", "weights", "own loss"]


@pytest.mark.parametrize("case", CASES)
def test_sgd_and_gd_end_where_plain_loops_do_and_measure_their_loss(case):
    (model, loss_fn), (x, y) = build(case), data()
    before = copy.deepcopy(model.state_dict())
    problem = Problem(model, loss_fn, (x, y), lr=LR, batch_size=B)
    groups = [group.data for group in problem.objective.examples.groups()]
    assert torch.cat([group[0] for group in groups]).sort(0)[0].equal(x.sort(0)[0])
    shuffled = [[(x[rows], y[rows])] for rows in sgd.RandomReshuffle(N).order(0).split(B)]
    for twin, steps in (GD, [groups] * 3), (scheme_twin(sgd.RandomReshuffle), shuffled):
        run = Trainer(problem, [3]).run(twin, 0, [lambda c: {"theta": c.objective.theta}])
        expected, mean_loss = plain_loop(case, steps)
        assert run.records[-1]["theta"] == pytest.approx(expected.tolist())
        assert run.records[-1]["probe/loss"] == pytest.approx(mean_loss(groups).item())
        assert any("Dropout is off" in note for note in run.notes) == (case == "dropout")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("case", CASES[:4])
@pytest.mark.parametrize("name", ["label-noise", "fisher-penalty", "gradient-flow", "central-flow"])
def test_a_control_with_nothing_added_takes_the_gradient_of_that_loss(case, name):
    problem = Problem(*build(case), data(), lr=1e-9, batch_size=B)
    (twin,) = control_twins([], label_noise=0.0, fisher_penalty=0.0)[name]
    loop, learner = twin_loop(problem, twin, seed=0)
    loop.backward(loop, torch.arange(B))
    groups = [group.data for group in problem.objective.examples.groups()]
    step = plain_loop(case, [groups if twin.full_batch else [[t[:B] for t in data()]]])[0]
    found = torch.cat([weight.grad.flatten() for weight in learner.weights])
    torch.testing.assert_close(found, (learner.theta() - step) / LR)


def test_gd_draws_new_noise_at_each_step_as_sgd_does():
    """Under one fixed draw it would learn to predict that noise."""

    def forward(model, batch):
        return model(batch[0]), torch.randn(len(batch[0]), 3, dtype=torch.float64)

    problem = Problem(build("")[0], F.mse_loss, data(), lr=LR, batch_size=B, forward=forward)
    loop, learner = twin_loop(problem, GD, seed=0)
    biases = []
    for _ in range(100):
        loop.backward(loop, torch.arange(B))
        biases.append(learner.weights[1].grad)
    spread = torch.stack(biases).var(0).mean().sqrt()
    assert float(spread) == pytest.approx(2 / 3 / N**0.5, rel=0.15)
    assert "noise of its own" in problem.notes[0]


def test_a_models_state_moves_once_a_step_in_every_twin():
    class Annealed(nn.Linear):
        count = 0

        def forward(self, x):
            self.count += 1
            return super().forward(x) / self.count

    model = Annealed(3, 3).double()
    problem = Problem(model, F.cross_entropy, data(), lr=LR, batch_size=B)
    loops = [twin_loop(problem, twin, 0)[0] for twin in (GD, scheme_twin(sgd.Incremental))]
    for loop in loops:
        loop.advance(3)
    assert [model.count, *(loop.model.count for loop in loops)] == [0, 3, 3]
    torch.testing.assert_close(*(loop.model.weight for loop in loops), rtol=0, atol=0.01)


def test_weights_that_a_twin_cannot_own_are_refused_or_named():
    class Penalized:
        def __call__(self, output, target):
            return F.cross_entropy(output, target) + GLOBAL.weight.square().sum()

    with pytest.raises(ValueError, match="through a global name"):
        Problem(GLOBAL, Penalized(), data(), lr=LR, batch_size=B)
    scaled = Scaled()
    problem = Problem(GLOBAL, lambda *pair: scaled(*pair), data(), lr=LR, batch_size=B)
    assert "stay fixed" in problem.notes[0]
