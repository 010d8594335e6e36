"""Noise from a generator of the model's own is treated like noise from the global streams."""

import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.quasirandom import SobolEngine

import sgd_dynamics as sgd
from sgd_dynamics.callbacks import HessianEigenvalues
from tests.estimation.test_drawn import records

X = torch.randn(960, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([2, 1, 0.5])
SHARP = float(torch.linalg.eigvalsh(2 * X.double().T @ X.double() / len(X))[-1])
# A source, and how to draw from it evenly between 0 and 1.
SOURCES = {
    "torch": (torch.Generator, lambda g: float(torch.rand((), generator=g))),
    "numpy": (lambda: np.random.default_rng(1), lambda g: g.random()),
    "legacy": (lambda: np.random.RandomState(1), lambda g: g.rand()),
    "python": (lambda: random.Random(1), lambda g: g.random()),
    "a bound method": (lambda: random.Random(1).random, lambda draw: draw()),
    "sobol": (lambda: SobolEngine(1), lambda g: float(g.draw())),
}


class Scaled(nn.Linear):
    def __init__(self, make, draw):
        super().__init__(3, 1, bias=False)
        self.source, self.draw = make(), draw

    def forward(self, x):
        return super().forward(x * self.draw(self.source))


@pytest.mark.parametrize("name", SOURCES)
def test_each_batch_has_a_draw_of_its_own(name):
    """The square of the factor has the mean 1/3."""
    model, twin = Scaled(*SOURCES[name]), Scaled(*SOURCES[name])
    for record in records(model, F.mse_loss, (X, X[:, :1]), 2, callbacks=[HessianEigenvalues(1)]):
        stderr = record["hessian/lambda_1_stderr"]
        assert abs(record["hessian/lambda_1"] - SHARP / 3) < 3 * stderr < SHARP / 6
    assert model.draw(model.source) == twin.draw(twin.source)


def test_a_generator_that_is_read_without_moving_gives_its_own_numbers():
    def peek(generator):
        return pickle.loads(pickle.dumps(generator)).random()

    model = Scaled(lambda: np.random.default_rng(1), peek)
    objective = sgd.Objective(model, F.mse_loss, (X, X[:, :1]), batch_size=32)
    expected = peek(model.source) ** 2 * SHARP
    assert float(sgd.Hessian(objective).top(1).values) == pytest.approx(expected, rel=1e-3)
