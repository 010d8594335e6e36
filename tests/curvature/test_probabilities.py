"""However a likelihood is split between the model and the loss, its Fisher matrix is the same."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal
from torch.func import functional_call, jacrev
from torch.testing import assert_close

import sgd_dynamics as sgd

N = 12


class Form(NamedTuple):
    """`chances` gives each example's independent distributions, (n, labels, classes)."""

    outputs: int
    head: Callable
    loss: Callable
    chances: Callable


class Net(nn.Module):
    def __init__(self, outputs, head):
        super().__init__()
        self.body, self.head = (
            nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, outputs)),
            head,
        )

    def forward(self, x):
        return self.head(self.body(x))


def softmax(z):
    return z.softmax(-1)


def sigmoid(z):
    return z.sigmoid().squeeze(1)


def bce(p, y):
    return F.binary_cross_entropy(p, y[:, 0].to(p))


def nll(logs, y):
    return -logs.reshape(*y.shape, -1).gather(2, y[..., None]).sum() / len(y)


def log_loss(p, y):
    return nll(p.log(), y)


def one_hot(y):
    return F.one_hot(y[:, 0], 3)


def three(z):
    return softmax(z.view(len(z), -1, 3))


def binary(p):
    return torch.stack([1 - p, p], -1).view(len(p), -1, 2)


def classes(head, loss=log_loss):
    return Form(3, head, loss, three)


def yes_or_no(head, loss=bce, outputs=1):
    return Form(outputs, head, loss, lambda z: binary(head(z)))


def mixture(z):
    return three(z).mean(1)


def tree(z):
    return torch.cat([F.logsigmoid(-z[:, :1]), F.logsigmoid(z[:, :1]) + z[:, 1:].log_softmax(1)], 1)


def kept(z):
    return (z.view(-1, 2, 3)[..., :1] > -0.1).detach()


def masked(z):
    """A position that is masked has chances that do not move."""
    return torch.where(kept(z), three(z), 1 / 3)


def by_hand(p, y):
    return -(y[:, 0] * p.log() + (1 - y[:, 0]) * (1 - p).log()).mean()


FORMS = {
    "indexed sigmoid": yes_or_no(lambda z: z.sigmoid()[:, 0]),
    "clamped sigmoid": yes_or_no(lambda z: sigmoid(z).clamp(1e-6, 1 - 1e-6)),
    "one of two classes": yes_or_no(lambda z: softmax(z)[:, 1], outputs=2),
    "mean of sigmoids": yes_or_no(lambda z: z.sigmoid().mean(1), outputs=4),
    "product of sigmoids": yes_or_no(lambda z: z[:, 0].sigmoid() * z[:, 1].sigmoid(), outputs=2),
    "all by hand": yes_or_no(lambda z: 1 / (1 + (-z[:, 0]).exp()), by_hand),
    "where": yes_or_no(sigmoid, lambda p, y: -torch.where(y[:, 0] == 1, p, 1 - p).log().mean()),
    "Bernoulli": yes_or_no(sigmoid, lambda p, y: -Bernoulli(p).log_prob(y[:, 0].to(p)).mean()),
    "only yes": yes_or_no(lambda z: z.sigmoid()[:, 0], lambda p, y: -p.log().mean()),
    "indexed log-sigmoid": Form(
        2,
        lambda z: F.logsigmoid(z)[:, 0],
        lambda logs, y: by_hand(logs.exp(), y),
        lambda z: binary(z[:, 0].sigmoid()),
    ),
    "logistic loss by hand": Form(
        1,
        lambda z: z,
        lambda z, y: (1 + ((1 - 2 * y) * z).exp()).log().mean(),
        lambda z: binary(z.sigmoid()),
    ),
    "two sigmoids": Form(
        2,
        torch.sigmoid,
        lambda p, y: 2 * F.binary_cross_entropy(p, y.to(p)),
        lambda z: binary(z.sigmoid()),
    ),
    "clamped softmax": classes(lambda z: softmax(z).clamp(1e-7, 1 - 1e-7)),
    "softmax by hand": classes(lambda z: z.exp() / z.exp().sum(1, True)),
    "one-hot": classes(softmax, lambda p, y: -(p * one_hot(y)).sum(1).log().mean()),
    "xlogy": classes(softmax, lambda p, y: -torch.xlogy(one_hot(y), p).sum(1).mean()),
    "Categorical": classes(softmax, lambda p, y: -Categorical(p).log_prob(y[:, 0]).mean()),
    "logarithm in the model": classes(lambda z: (softmax(z) + 1e-8).log(), nll),
    "softmax in the loss": classes(lambda z: z, lambda z, y: log_loss(softmax(z), y)),
    "last position": Form(6, lambda z: three(z)[:, -1], log_loss, lambda z: three(z)[:, -1:]),
    "mixture": Form(6, mixture, log_loss, lambda z: mixture(z)[:, None]),
    "tree": Form(3, tree, nll, lambda z: tree(z).exp()[:, None]),
    "masked": Form(6, lambda z: z.view(-1, 2, 3).log_softmax(2) * kept(z), nll, masked),
    "time first": Form(
        6,
        lambda z: z.view(-1, 2, 3).log_softmax(2).transpose(0, 1),
        lambda logs, y: nll(logs.transpose(0, 1), y),
        three,
    ),
    "two heads side by side": Form(
        6, lambda z: torch.cat([part.log_softmax(1) for part in z.split(3, 1)], 1), nll, three
    ),
    "after features": Form(
        5,
        lambda z: torch.cat([z[:, 3:], z[:, :3].log_softmax(1)], 1),
        lambda out, y: nll(out[:, 2:], y),
        lambda z: three(z[:, :3]),
    ),
    "sigmoid beside features": Form(
        3,
        lambda z: torch.cat([z[:, :1].sigmoid(), 9 * z[:, 1:]], 1),
        lambda out, y: bce(out[:, 0], y),
        lambda z: binary(z[:, 0].sigmoid()),
    ),
    "two outputs": Form(
        6,
        lambda z: [softmax(part) for part in z.split(3, 1)],
        lambda parts, y: log_loss(torch.cat(parts, 1), y),
        three,
    ),
}


def problem(form, scale=3.0):
    torch.manual_seed(0)
    model, x = Net(form.outputs, form.head), torch.randn(N, 3)
    for weight in model.body[2].parameters():
        weight.data *= scale
    _, labels, count = form.chances(model.body(x)).shape
    return model, (x, torch.randint(count, (N, labels)))


def dense(model, x, function):
    """The function's value and its Jacobian in all weights, in float64."""
    body = copy.deepcopy(model.body).double()
    weights = dict(body.named_parameters())

    def at(weights):
        return function(functional_call(body, weights, x.double())).flatten()

    return at(weights), torch.cat([part.flatten(1) for part in jacrev(at)(weights).values()], 1)


def fisher(model, x, form):
    """Σ ∇p ∇pᵀ / p over every label that the model could draw."""
    p, jacobian = dense(model, x, form.chances)
    return (jacobian.T @ (jacobian / p[:, None]) / N).detach()


@pytest.mark.parametrize("scale", [0.0, 3.0])
@pytest.mark.parametrize("name", FORMS)
def test_the_fisher_matrix_is_that_of_labels_drawn_from_the_model(name, scale):
    model, data = problem(form := FORMS[name], scale)
    expected, objective = fisher(model, data[0], form), sgd.Objective(model, form.loss, data)
    v = torch.randn(objective.dim)
    assert_close(sgd.Fisher(objective) @ v, expected.float() @ v, rtol=1e-3, atol=1e-4)
    assert sgd.Fisher(objective).trace().value == pytest.approx(float(expected.trace()), rel=1e-4)


@pytest.mark.parametrize("name", ["indexed sigmoid", "last position", "masked"])
def test_outputs_that_have_saturated(name):
    model, data = problem(form := FORMS[name], scale=40.0)
    data = data[0], form.chances(model.body(data[0])).argmax(2)
    p, jacobian = dense(model, data[0], form.chances)
    expected = float((jacobian.square().sum(1) / p).nan_to_num(0, 0).sum().detach() / N)
    trace = sgd.Fisher(sgd.Objective(model, form.loss, data)).trace()
    assert trace.value == pytest.approx(expected, rel=1e-3)


def bounded(z):
    return z[:, 0], 0.1 + 0.5 * z[:, 1].sigmoid()


@pytest.mark.parametrize(
    ("head", "loss"),
    [
        (lambda z: 0.5 * F.softplus(z), lambda rate, y: (rate - y * rate.log()).mean()),
        (lambda z: z - 5, lambda out, y: F.l1_loss(out, y)),
        (lambda z: z - 5, lambda out, y: F.l1_loss(out, y) + 0 * out.log_softmax(1).sum()),
        (torch.sigmoid, lambda p, y: (p - y).cosh().log().mean()),
        (lambda z: torch.stack(bounded(z), 1), lambda o, y: -Normal(*o.T).log_prob(y[:, 0]).mean()),
    ],
)
def test_what_only_looks_like_probabilities_stays_the_output(head, loss):
    torch.manual_seed(0)
    model, x, y = Net(2, head), torch.randn(N, 3), torch.randint(2, (N, 2)).float()
    outputs, jacobian = dense(model, x, head)
    curvature = torch.autograd.functional.hessian(lambda o: loss(o.view(N, 2), y), outputs.detach())
    expected = float((jacobian.T @ curvature @ jacobian).trace().detach())
    trace = sgd.Fisher(sgd.Objective(model, loss, (x, y))).trace()
    assert trace.value == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("head", "loss"),
    [
        (lambda z: softmax(z)[:, :3], log_loss),
        (lambda z: z.log_softmax(1)[:, :3], nll),
        (lambda z: z[:, :3].log_softmax(1) * torch.tensor([1.0, 2.0, 3.0]), nll),
        (lambda z: z[:, :3].log_softmax(1) + z[:, 3:].log_softmax(1), nll),
        (torch.sigmoid, lambda p, y: bce(p.mean(1), y.clamp(max=1))),
    ],
)
def test_there_is_no_fisher_matrix_where_the_logits_cannot_be_told(head, loss):
    model, data = problem(Form(6, head, loss, lambda z: three(z[:, :3])))
    with pytest.raises(ValueError, match="some of a distribution's probabilities"):
        sgd.Fisher(sgd.Objective(model, loss, data)).trace()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with sgd.track(model, optimizer, loss, data) as tracker:
        loss(model(data[0]), data[1]).backward()
        optimizer.step()
    assert "fisher/trace" not in tracker.records[-1] and "covariance/trace" in tracker.records[-1]
    assert "measured no Fisher matrix" in str(tracker.summary())


@pytest.mark.parametrize("name", ["mixture", "masked", "sigmoid beside features"])
def test_the_hessians_trace_still_includes_the_fisher_matrix_once(name):
    torch.manual_seed(0)
    form = FORMS[name]
    model, (x, y) = problem(form)
    model.body[0], model.body[2] = nn.Linear(3, 60), nn.Linear(60, form.outputs)
    body = copy.deepcopy(model.body).double()

    def loss(weights):
        return form.loss(form.head(functional_call(body, weights, x.double())), y)

    blocks = jacrev(jacrev(loss))(weights := dict(body.named_parameters()))
    exact = sum(
        blocks[key][key].reshape(w.numel(), -1).trace().item() for key, w in weights.items()
    )
    trace = sgd.Hessian(sgd.Objective(model, form.loss, (x, y))).trace(0.03)
    assert abs(trace.value - exact) <= 4 * trace.stderr + 1e-4 * exact


def test_a_class_that_is_left_out_is_noticed_in_examples_beyond_the_first_few():
    model, x = Net(4, lambda z: z.log_softmax(1)[:, :3]), torch.zeros(64, 3)
    model.body = nn.Linear(3, 4)
    model.body.weight.data[3], model.body.bias.data[3], x[7] = 10.0, -30.0, 1.0
    objective = sgd.Objective(model, nll, (x, torch.zeros(64, 1, dtype=torch.int64)))
    with pytest.raises(ValueError, match="some of a distribution's probabilities"):
        sgd.Fisher(objective).trace()


def test_a_head_inside_the_loss_is_not_silently_left_out_of_the_fisher_matrix():
    model, (x, y) = problem(form := classes(lambda z: z))

    def loss(features, y):
        return F.cross_entropy(model.body[2](features), y[:, 0])

    objective = sgd.Objective(model, loss, (x, y), forward=lambda m, b: (m.body[:2](b[0]), b[1]))
    with pytest.raises(ValueError, match="applies trained weights of its own"):
        sgd.Fisher(objective).trace()
    cured = sgd.Objective(model, lambda z, y: F.cross_entropy(z, y[:, 0]), (x, y))
    assert sgd.Fisher(cured).trace().value == pytest.approx(
        float(fisher(model, x, form).trace()), 1e-4
    )
