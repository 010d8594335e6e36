"""Batch norm's groups in one pass, as on a GPU, against plain autograd on one group at a time."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sgd_dynamics as sgd
from tests.curvature import models
from tests.curvature.cases import Case, cross_entropies
from tests.curvature.dense import Dense
from tests.curvature.models import cnn, mlp, two_layers

N, GROUP, MARK = 27, 6, 9.0


def around_batch_norm(inside):
    return two_layers(lambda m, x: m.b(inside(m.c, m.a(x)).tanh()), c=nn.BatchNorm1d(4))


def hidden_by_a_small_layer():
    model = around_batch_norm(lambda norm, h: norm(h) * h.mean(0))
    nn.init.constant_(model.b.weight, 1e-12)
    return model


def hidden_by_a_mask():
    def forward(m, x):
        both = m.c(m.a(torch.cat([x, x.flip(1)]))).tanh()
        return F.pad(m.b(both[: len(x)] * both[len(x) :]), (0, 1), value=-1e30)

    return two_layers(forward, c=nn.BatchNorm1d(4))


def without_padding(m, x):
    """Only one example has any."""
    real, h = x[..., 0] != MARK, m.a(x)
    return m.b(h.index_put([real], m.c(h[real])).tanh().mean(1))


# Each with the shape of an example, and whether its groups can be joined.
MODELS = {
    "features": (lambda: mlp(nn.BatchNorm1d(4), nn.ReLU(inplace=True)), (4,), True),
    "no affine": (lambda: cnn(nn.BatchNorm2d(2, affine=False), nn.Tanh()), (2, 5, 5), True),
    "residual": (models.residual_block, (2, 5, 5), True),
    "frames": (
        lambda: around_batch_norm(lambda norm, h: norm(h.flatten(0, 1)).view_as(h).mean(1)),
        (3, 4),
        True,
    ),
    "time first": (
        lambda: around_batch_norm(
            lambda norm, h: norm(h.transpose(0, 1).flatten(0, 1)).view(3, -1, 4)[0]
        ),
        (3, 4),
        False,
    ),
    "own statistics too": (lambda: around_batch_norm(lambda n, h: n(h) * h.mean(0)), (4,), False),
    "hidden by a small layer": (hidden_by_a_small_layer, (4,), False),
    "hidden by a mask": (hidden_by_a_mask, (4,), False),
    "padding": (lambda: two_layers(without_padding, c=nn.BatchNorm1d(4)), (3, 4), False),
    "scaled by the largest input": (
        lambda: two_layers(lambda m, x: m.b(m.c(m.a(x / x.max()).tanh())), c=nn.BatchNorm1d(4)),
        (4,),
        False,
    ),
    "own groups": (
        lambda: around_batch_norm(lambda n, h: torch.cat([n(part) for part in h.split(12)])),
        (4,),
        False,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_groups_are_joined_only_where_that_changes_nothing(name, device):
    build, shape, joinable = MODELS[name]
    model, x, y = build(), torch.randn(N, *shape), torch.randint(3, (N,))
    x[4 * GROUP - 1].view(-1)[0] = MARK

    def terms(model):
        logits = torch.cat([model(part) for part in x.double().split(GROUP)])
        return [logits], cross_entropies(logits, y) / N

    dense = Dense(Case(model, F.cross_entropy, (x, y), terms))
    objective = sgd.Objective(model.to(device), F.cross_entropy, (x, y), batch_size=GROUP).double()
    assert [part.groups for part in objective.chunks.parts] == ([4, 1] if joinable else [1] * 5)
    a, b = torch.randn(2, objective.dim, dtype=torch.float64)
    for matrix in ("Hessian", "Fisher", "GradientCovariance"):
        product = getattr(sgd, matrix)(objective) @ a
        torch.testing.assert_close(product.cpu(), getattr(dense, matrix) @ a)
    torch.testing.assert_close(objective.curvatures(a, b).cpu(), dense.curvatures(a, b))
    trace = sgd.EmpiricalFisher(objective).trace().value
    assert trace == pytest.approx(float(dense.EmpiricalFisher.trace()))


@pytest.mark.parametrize("kind", ["recurrent", "class token"])
def test_a_view_of_a_weight_is_not_taken_for_a_tie_between_examples(kind):
    def forward(m, x):
        if kind == "recurrent":
            return m.b(m.c(m.a(x))[0][:, -1])
        return m.b(torch.cat([m.c.weight.expand(len(x), 2, 4), m.a(x)], dim=1).tanh().mean(1))

    inner = nn.LSTM(4, 4, batch_first=True) if kind == "recurrent" else nn.Embedding(2, 4)
    data = torch.randn(24, 3, 4), torch.arange(24) % 2
    model = two_layers(forward, c=inner)
    objective = sgd.Objective(model, F.cross_entropy, data, batch_size=6, per_batch=True)
    assert objective.regroupable and not objective.interacting
