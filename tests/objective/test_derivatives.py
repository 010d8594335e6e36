"""Code that differentiates, stops gradients, or has no second derivative."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, parametrizations, vector_to_parameters
from torchvision.ops import DeformConv2d

import sgd_dynamics as sgd
from tests.curvature.dense import flat_gradient
from tests.curvature.models import Cube, Net, mlp, two_layers
from tests.objective.test_objective import assert_hessian, dense_hessian


@pytest.fixture
def data():
    return torch.randn(12, 4), torch.randint(3, (12,))


def dora(m, x):
    weight = m.a.weight + m.up @ m.down
    return m.b(F.linear(x, weight / weight.norm(dim=1, keepdim=True).detach()).tanh())


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: -g)


FLAWED = {
    "spectral norm": lambda: mlp(parametrizations.spectral_norm(nn.Linear(4, 4)), nn.ReLU()),
    "bootstrapped target": lambda: two_layers(lambda m, x: m.b(x) - m.b(m.a(x)).detach()),
    "dora": lambda: two_layers(dora, up=torch.zeros(4, 2), down=torch.randn(2, 4)),
    "a weight's value": lambda: two_layers(lambda m, x: m.b(x) * m.b.weight.norm().item()),
    "gradient reversal": lambda: two_layers(lambda m, x: m.b(Reversal.apply(m.a(x)).tanh())),
}


@pytest.mark.parametrize("name", FLAWED)
def test_a_product_that_is_not_the_gradients_derivative_is_marked(data, name):
    objective = sgd.Objective(FLAWED[name](), F.cross_entropy, data)
    with pytest.warns(RuntimeWarning, match="stops or alters gradients"):
        assert not sgd.Hessian(objective).top(1).converged


SOUND = {
    "a shift that cancels": lambda m, x: (f := m.b(m.a(x).relu())) - f.amax(1, True).detach(),
    "a value for the log": lambda m, x: (setattr(m, "size", m.a(x).norm().item()), m.b(m.a(x)))[1],
    "float32 on the way": lambda m, x: m.b(
        torch.zeros(len(x), 4).copy_(m.a(x).relu()).to(torch.float32) + 0 * m.a(x).detach()
    ),
    "torch.func": lambda m, x: m.b(torch.vmap(torch.func.grad(lambda v: m.a(v).sin().sum()))(x)),
}


@pytest.mark.parametrize("name", SOUND)
def test_harmless_code_raises_no_alarm(data, name):
    model = two_layers(SOUND[name])
    objective = sgd.Objective(model, F.cross_entropy, data)
    assert_hessian(objective, dense_hessian(model, F.cross_entropy(model(data[0]), data[1])))
    assert objective.flaw is None and not objective.by_differences


def test_a_complex_view_of_a_weight_at_an_odd_place(data):
    def forward(m, x):
        return m.b(m.a(x * m.odd) * m.size(m.pairs))

    model = two_layers(forward, odd=torch.ones(1), pairs=torch.randn(4, 2))
    model.size = lambda pairs: torch.view_as_complex(pairs).abs()
    objective = sgd.Objective(model, F.cross_entropy, data)
    model.size = lambda pairs: pairs.norm(dim=1)
    assert_hessian(objective, dense_hessian(model, F.cross_entropy(model(data[0]), data[1])))


def test_a_loss_that_differentiates_by_the_input(data):
    def forward(model, batch):
        x = batch[0].requires_grad_()
        return model(x), x

    def loss_fn(u, x):
        return torch.autograd.grad(u.sum(), x, create_graph=True)[0].square().mean()

    model = mlp(outputs=1)
    objective = sgd.Objective(model, loss_fn, data, forward=forward, memory=3000)
    assert_hessian(objective, dense_hessian(model, loss_fn(*forward(model, data))))


class OnlyOnce(Cube):
    backward = staticmethod(torch.autograd.function.once_differentiable(Cube.backward))


def ctc(f, y):
    lengths = torch.ones_like(y)
    return F.ctc_loss(torch.stack([f, f.sin()]).log_softmax(2), 1 + y % 2, 2 * lengths, lengths)


def deformed(m, x):
    image = x.view(-1, 1, 2, 2)
    return m.c(image, m.shift.expand(len(x), -1, 2, 2)).flatten(1)


ONCE = {
    "custom": lambda: (two_layers(lambda m, x: m.b(OnlyOnce.apply(m.a(x)))), F.cross_entropy),
    "ctc": lambda: (mlp(nn.ReLU()), ctc),
    "bag": lambda: (
        two_layers(lambda m, x: m.b(m.bag((x > 0).long()).tanh()), bag=nn.EmbeddingBag(2, 4)),
        F.cross_entropy,
    ),
    "deformable": lambda: (
        Net(deformed, c=DeformConv2d(1, 1, 1), shift=torch.rand(1, 2, 1, 1)),
        F.cross_entropy,
    ),
}


@pytest.mark.parametrize("name", ONCE)
def test_differences_stand_in_for_a_missing_second_derivative(data, name):
    model, loss_fn = ONCE[name]()
    plain = copy.deepcopy(model).double()
    theta = parameters_to_vector(plain.parameters()).detach()

    def gradient(at):
        vector_to_parameters(at, plain.parameters())
        return flat_gradient(loss_fn(plain(data[0].double()), data[1]), list(plain.parameters()))

    steps = 1e-6 * torch.eye(len(theta)).double()
    hessian = (
        torch.stack([gradient(theta + step) - gradient(theta - step) for step in steps]) / 2e-6
    )
    objective = sgd.Objective(model, loss_fn, data)
    pairs = sgd.Hessian(objective).top(2)
    assert objective.by_differences and pairs.converged
    expected = torch.linalg.eigvalsh(hessian).flip(0)[:2]
    torch.testing.assert_close(pairs.values.double(), expected, rtol=1e-3, atol=0)
    with pytest.raises(ValueError, match="cannot differentiate often enough"):
        sgd.Fisher(objective) @ objective.theta


@pytest.mark.filterwarnings("ignore:.*nested")
def test_other_outputs_and_inputs_get_a_pointer(data):
    model = two_layers(lambda m, x: (m.b(x), m.b(x).sum()))
    with pytest.raises(ValueError, match=r"returns a tuple.*Pass forward="):
        sgd.Objective(model, F.cross_entropy, data)
    model = two_layers(lambda m, x: m.b(torch.nested.as_nested_tensor([x, x[:1]])).unbind()[0])
    with pytest.raises(ValueError, match="Nested tensors are not supported"):
        sgd.Objective(model, F.cross_entropy, data)


def test_a_model_that_stays_in_autograd_is_not_checked_in_double_precision():
    seen = set()

    class Seeing(nn.Linear):
        def forward(self, x):
            record(x.dtype)
            return super().forward(x)

    record = seen.add
    data = torch.randn(8, 3), torch.randint(2, (8,))
    assert sgd.Objective(Seeing(3, 2), F.cross_entropy, data).flaw is None
    assert seen == {torch.float32}


@pytest.mark.parametrize(("size", "spoiled"), [(1e-3, True), (1.0, False)])
def test_products_that_rounding_spoils_are_marked(data, size, spoiled):
    def forward(m, x):
        angle = m.turn.norm()
        return m.b(m.a(x).tanh()) * (1 - angle.cos()) / angle**2

    model = two_layers(forward, turn=size * torch.tensor([0.3, -0.5, 0.4]))
    objective, precise = sgd.Objective(model, F.cross_entropy, data), copy.deepcopy(model).double()
    truth = dense_hessian(precise, F.cross_entropy(precise(data[0].double()), data[1]))
    ours = sgd.Hessian(objective) @ torch.eye(objective.dim)
    assert ((ours - truth).norm() > 0.05 * truth.norm()) == spoiled
    assert ("Rounding" in (objective.flaw or "")) == spoiled
    assert objective.double().flaw is None
