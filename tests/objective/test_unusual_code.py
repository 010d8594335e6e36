"""Models and losses that break an assumption of the fast path: right, or refused by name."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.ops import StochasticDepth

import sgd_dynamics as sgd
from tests.curvature.dense import flat_gradient, jacobian
from tests.curvature.models import Net, mlp, two_layers

N = 12


@pytest.fixture
def data():
    return torch.randn(N, 4), torch.randint(3, (N,))


def in_groups(*tensors):
    return DataLoader(TensorDataset(*tensors), batch_size=4)


def assert_loss_and_gradient(objective, model, loss):
    gradient = flat_gradient(loss, [p for p in model.parameters() if p.requires_grad])
    torch.testing.assert_close(objective.loss(), loss, rtol=1e-4, atol=0)
    assert (objective.gradient() - gradient).norm() <= 1e-4 * gradient.norm()


LOG_PROBABILITIES = {
    "guarded logarithm": lambda z: (z.softmax(1) + 1e-9).log(),
    "written out": lambda z: z - z.logsumexp(1, keepdim=True),
    "last step": lambda z: z[:, None].log_softmax(2)[:, -1],
}


@pytest.mark.parametrize("name", LOG_PROBABILITIES)
def test_log_probabilities_have_the_fisher_matrix_of_their_logits(data, name):
    base = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
    model = Net(lambda m, x: LOG_PROBABILITIES[name](m.base(x)), base=base)
    objective = sgd.Objective(model, F.nll_loss, data)
    logits = base(data[0])
    rows, p = jacobian(logits, list(base.parameters())).view(N, 3, -1), logits.softmax(1).detach()
    expected = (rows.mT @ (p.diag_embed() - p[:, :, None] * p[:, None]) @ rows).mean(0)
    torch.testing.assert_close(sgd.Fisher(objective) @ torch.eye(objective.dim), expected)
    assert sgd.Fisher(objective).trace().value == pytest.approx(float(expected.trace()), rel=1e-4)
    # A ReLU network's Hessian has the same trace.
    trace = sgd.Hessian(objective).trace(0.05)
    assert abs(trace.value - expected.trace()) <= 4 * trace.stderr + 1e-4


def test_a_sigmoid_under_log_cosh_is_part_of_the_model():
    model, x, y = mlp(end=[nn.Sigmoid()]), torch.randn(N, 4), torch.randn(N, 3)
    objective = sgd.Objective(model, lambda f, y: (f - y).cosh().log().mean(), (x, y))
    rows = jacobian(output := model(x), list(model.parameters()))
    expected = rows.T @ ((output - y).cosh().pow(-2).view(-1, 1) * rows) / y.numel()
    torch.testing.assert_close(sgd.Fisher(objective) @ torch.eye(objective.dim), expected)


def test_a_temperature_on_confident_logits(data):
    model, x = nn.Linear(3, 3, bias=False), F.one_hot(data[1], 3).float()
    model.weight.data = 15 * torch.eye(3)
    objective = sgd.Objective(model, lambda f, y: F.cross_entropy(f / 10, y), (x, data[1]))
    expected = (1 - (1.5 * x).softmax(1).square().sum(1)).mean() / 100
    assert sgd.Fisher(objective).trace().value == pytest.approx(float(expected), rel=1e-4)


def test_a_model_that_differentiates_itself():
    def forward(model, batch):
        x = batch[0].detach().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0], batch[1]

    model, batch = mlp(nn.LayerNorm(4), nn.Tanh(), outputs=1), tuple(torch.randn(2, N, 4))
    objective = sgd.Objective(model, F.mse_loss, batch, forward=forward)
    losses, parameters = F.mse_loss(*forward(model, batch), reduction="none"), [*model.parameters()]
    expected = jacobian(losses.mean(1), parameters).square().sum() / N
    assert sgd.EmpiricalFisher(objective).trace().value == pytest.approx(float(expected), rel=1e-4)


NOT_ADDITIVE = {
    "logarithm of a mean": lambda f, y: F.mse_loss(f, y).log(),
    "root of a mean": lambda f, y: F.mse_loss(f, y).sqrt(),
    "weight from the batch": lambda f, y: F.mse_loss(f, y) + f.mean() * y.mean(),
    "sum and a constant": lambda f, y: F.mse_loss(f, y, reduction="sum") + 1e5,
}


@pytest.mark.parametrize("name", NOT_ADDITIVE)
def test_large_chunks_do_not_hide_a_loss_that_is_not_additive(name):
    model, x = mlp(outputs=1), torch.randn(60_000, 4)
    y = (torch.randn(60_000) + torch.linspace(0, 3, 60_000))[:, None]
    objective = sgd.Objective(model, NOT_ADDITIVE[name], (x, y), memory=2**26)
    assert_loss_and_gradient(objective, model, NOT_ADDITIVE[name](model(x), y))


def test_covariance_beside_a_large_mean_gradient():
    model, y = (
        Net(lambda m, x: m.t.expand(len(x), -1), t=torch.zeros(40)),
        1000 + torch.randn(N, 40),
    )
    covariance = sgd.GradientCovariance(sgd.Objective(model, F.mse_loss, (y, y)))
    expected = torch.linalg.eigvalsh(torch.cov(y.double().T / 20, correction=0))
    assert covariance.trace().value == pytest.approx(float(expected.sum()), rel=1e-6)
    assert covariance.top(2).values.tolist() == pytest.approx(expected.flip(0)[:2].tolist(), 1e-3)


def test_a_shared_output_counts_once_over_batch_norm_groups(data):
    def loss_fn(output, y):
        return F.cross_entropy(output[0] * output[1], y) + output[1].square().sum()

    model = Net(lambda m, x: (m.body(x), m.gain), body=mlp(nn.BatchNorm1d(4)), gain=torch.ones(3))
    expected = sum(loss_fn(model(x), y) for x, y in in_groups(*data)) / 3
    assert_loss_and_gradient(sgd.Objective(model, loss_fn, in_groups(*data)), model, expected)


def test_only_the_noisy_module_leaves_training_mode(data):
    def forward(m, x):
        logits = m.b(x + m.depth(m.a(x)))
        return logits if m.training else logits.softmax(1)

    model = two_layers(forward, depth=StochasticDepth(0.5, "row"))
    objective = sgd.Objective(model, F.cross_entropy, data)
    model.depth.eval()
    assert_loss_and_gradient(objective, model, F.cross_entropy(model(data[0]), data[1]))


def in_place_after_dropout(m, x):
    hidden = F.dropout(m.a(x).relu(), 1e-12)
    hidden += x
    return m.b(hidden)


@pytest.mark.parametrize(
    "function", [in_place_after_dropout, lambda m, x: m.b(m.a(x.view(N, 4)).cumsum(0))]
)
def test_in_place_sums_and_fixed_batch_sizes(data, function):
    model = two_layers(function)
    objective = sgd.Objective(model, F.cross_entropy, data)
    assert_loss_and_gradient(objective, model, F.cross_entropy(model(data[0]), data[1]))


def test_squeeze_never_meets_a_single_example():
    model = Net(lambda m, x: m.body(x).squeeze(), body=mlp(outputs=1))
    x, y = torch.randn(11, 4), torch.rand(11)
    objective = sgd.Objective(model, F.binary_cross_entropy_with_logits, (x, y), memory=1)
    assert objective.separable
    assert_loss_and_gradient(objective, model, F.binary_cross_entropy_with_logits(model(x), y))


def test_rows_that_forward_drops(data):
    def forward(model, batch):
        return model(batch[0])[batch[1] >= 0], batch[1][batch[1] >= 0]

    model, data[1][1] = mlp(), -1
    objective = sgd.Objective(model, F.cross_entropy, data, forward=forward, memory=8000)
    assert_loss_and_gradient(objective, model, F.cross_entropy(*forward(model, data)))
    with pytest.raises(ValueError, match="a part for each example"):
        objective.slopes(objective.theta)


def test_state_in_the_loss_and_in_plain_attributes_is_left_alone(data):
    def teach(m, x):
        m.seen += len(x)
        m.log.append(len(x))
        m.teacher.weight.data.lerp_(m.a.weight.data, 0.5)
        return m.b(m.a(x) - m.teacher(x))

    def centred(m, f, y):
        loss, m.centre = F.cross_entropy(f - m.centre, y), f.detach().mean(0)
        return loss

    model, loss_fn = two_layers(teach, teacher=nn.Linear(4, 4), log=[]), Net(centred)
    model.teacher.requires_grad_(False)
    model.seen = torch.zeros(())
    loss_fn.register_buffer("centre", torch.zeros(3))
    objective = sgd.Objective(model, loss_fn, data)
    first, second = (objective.at(objective.theta).loss() for _ in range(2))
    assert not (model.log or model.seen or loss_fn.centre.any())
    assert first == second == pytest.approx(loss_fn(model(data[0]), data[1]).item())


def test_what_cannot_be_measured_is_refused(data):
    def clamping(m, x):
        with torch.no_grad():
            m.b.weight.clamp_(-1, 1)
        return m.b(x)

    with pytest.raises(ValueError, match="weight in place"):
        sgd.Objective(two_layers(clamping), F.cross_entropy, data)
    model = two_layers(gain=torch.ones(()))
    objective = sgd.Objective(model, lambda f, y: F.cross_entropy(f * model.gain, y), data)
    with pytest.raises(ValueError, match="only through outputs"):
        sgd.GradientCovariance(objective).trace()


def test_uses_of_a_layer_that_nearly_cancel():
    def second_difference(m, x):
        return (m.g(x + 0.03) - 2 * m.g(x) + m.g(x - 0.03)) / 0.03**2

    layers = nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    model = Net(second_difference, g=nn.Sequential(*layers))
    x, y = torch.randn(2, 16, 1)
    norms = sgd.Objective(model, F.mse_loss, (x, y)).gradient_norms().sum(1)
    losses = (model.double()(x.double()) - y).square().flatten()
    expected = jacobian(losses, list(model.parameters())).square().sum(1)
    assert (norms - expected).abs().max() < 2e-3 * expected.max()


@pytest.mark.parametrize("cover", ["a small gate", "a masked logit"])
def test_batch_statistics_are_found_behind(cover):
    def forward(m, x):
        h = m.a(x)
        logits = m.b((h + m.gate * h.mean(0)).tanh())
        return F.pad(logits, (0, 1), value=-1e9) if cover == "a masked logit" else logits

    model = two_layers(forward, gate=torch.full((4,), 1e-5 if cover == "a small gate" else 1.0))
    data = torch.randn(12, 4), torch.randint(3, (12,))
    assert sgd.Objective(model, F.cross_entropy, data).interacting


def test_a_trial_on_a_cut_batch_leaks_no_warning():
    """A grid that all examples share happens to be as long as the batch."""
    model = two_layers(lambda m, x: m.a(x[0]) @ m.a(x[1]).T)
    u, grid, y = torch.randn(16, 4), torch.randn(16, 4), torch.randn(16, 16)
    with warnings.catch_warnings(action="error"):
        objective = sgd.Objective(model, F.mse_loss, [((u, grid), y)] * 2, batch_size=16)
        torch.testing.assert_close(objective.loss(), F.mse_loss(model((u, grid)), y).detach())
