"""The mean over batches, for losses and models that depend on the batch."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sgd_dynamics as sgd
from sgd_dynamics.objective.random_streams import seed_noise
from tests.curvature.dense import flat_gradient
from tests.curvature.models import Net, mlp, two_layers
from tests.objective.test_objective import assert_hessian, dense_hessian

N, B = 64, 16


@pytest.fixture
def data():
    return torch.randn(N, 4), torch.randint(3, (N,))


def over_batches(model, loss_fn, data, size=B):
    batches = list(zip(*(tensor.split(size) for tensor in data), strict=True))
    return sum(loss_fn(model(x), y) for x, y in batches) / len(batches)


def summed(f, y):
    return F.cross_entropy(f, y, reduction="sum")


UNUSUAL = {
    "mean and a summed term": lambda m: lambda f, y: F.cross_entropy(f, y) + f.square().sum() / 99,
    "sum and a penalty": lambda m: lambda f, y: summed(f, y) + m[0].weight.pow(4).sum(),
    "contrastive": lambda m: lambda f, y: F.cross_entropy(f @ f.T, torch.arange(len(f))),
    "hardest half": lambda m: lambda f, y: f.square().sum(1).topk(len(f) // 2).values.mean(),
    "model called by the loss": lambda m: (
        lambda f, y: summed(f, y) + m(F.one_hot(y, 4).to(f)).square().mean()
    ),
}
USUAL = {
    "mean": lambda m: F.cross_entropy,
    "sum": lambda m: summed,
    "class weights": lambda m: nn.CrossEntropyLoss(torch.tensor([0.1, 1, 5])),
    "ignored labels": lambda m: nn.CrossEntropyLoss(ignore_index=0),
    "mean and a penalty": lambda m: lambda f, y: F.cross_entropy(f, y) + m[0].weight.pow(4).sum(),
}


@pytest.mark.parametrize("memory", [None, 20_000])
@pytest.mark.parametrize("name", UNUSUAL | USUAL)
def test_the_mean_over_batches(data, name, memory):
    model = mlp()
    loss_fn = (UNUSUAL | USUAL)[name](model)
    options = {"batch_size": B, "memory": memory, "per_batch": name in USUAL}
    objective = sgd.Objective(model, loss_fn, data, **options)
    loss = over_batches(model, loss_fn, data)
    assert_hessian(objective, dense_hessian(model, loss))
    torch.testing.assert_close(objective.loss(), loss)
    assert objective.reduction == "mean"
    first = loss_fn(model(data[0][:B]), data[1][:B])
    torch.testing.assert_close(objective.batch_loss(objective.theta, torch.arange(B)), first)
    g = flat_gradient(first, list(model.parameters()))
    expected = g @ dense_hessian(model, first) @ g
    assert objective.batch_curvatures(B)[0][0] == pytest.approx(float(expected), rel=1e-4)


@given(st.integers(2, 9), st.integers(1, 9), st.integers(1, 90_000), st.integers(0, 80))
def test_one_ignored_label_is_found_in_any_batch(size, count, memory, place):
    torch.manual_seed(place)
    n = size * count
    model, data = mlp().double(), (torch.randn(n, 4).double(), torch.randint(3, (n,)))
    data[1][place % n] = -100
    options = {"batch_size": size, "memory": memory, "per_batch": True}
    objective = sgd.Objective(model, F.cross_entropy, data, **options)
    expected = flat_gradient(
        over_batches(model, F.cross_entropy, data, size), [*model.parameters()]
    )
    torch.testing.assert_close(objective.gradient(), expected)


BENT = {
    "flooding": lambda f, y: (F.cross_entropy(f, y) - 0.01).abs(),
    "free bits": lambda f, y: f.square().mean(0).clamp(min=1e-6).sum(),
    "a branch": lambda f, y: loss if (loss := F.cross_entropy(f, y)) > 0.01 else -loss,
    "on a number": lambda f, y: loss if (loss := F.cross_entropy(f, y)).item() > 0.01 else -loss,
}


@pytest.mark.parametrize("name", BENT)
def test_a_loss_that_is_a_mean_only_for_now_has_no_per_example_terms(data, name):
    assert not sgd.Objective(mlp(), BENT[name], data, batch_size=B).separable


def test_kinks_in_each_example_or_in_the_weights_keep_the_terms(data):
    model = mlp()

    def loss_fn(f, y):
        return (f - y[:, None]).abs().mean() + model[0].weight.abs().sum()

    assert sgd.Objective(model, loss_fn, data, batch_size=B).separable


def test_a_penalty_on_the_data_has_no_per_example_terms(data):
    model = mlp()

    def loss_fn(f, y):
        return F.cross_entropy(f, y) + model(F.one_hot(y, 4).float()).square().mean()

    assert not sgd.Objective(model, loss_fn, data).separable


@pytest.mark.parametrize("memory", [None, 20_000])
@pytest.mark.parametrize("capacity", [6, 20])
def test_experts_with_a_capacity(data, capacity, memory):
    def forward(m, x):
        chosen = (x[:, 0] > 0).nonzero()[:capacity, 0]
        return m.b(x.index_add(0, chosen, m.a(x[chosen])).tanh())

    model = two_layers(forward)
    objective = sgd.Objective(model, F.cross_entropy, data, batch_size=B, memory=memory)
    assert_hessian(objective, dense_hessian(model, over_batches(model, F.cross_entropy, data)))


def test_a_branch_that_only_a_real_batch_takes(data):
    model = two_layers(lambda m, x: m.b(m.a(x * (1 + (len(x) == B))).tanh()))
    objective = sgd.Objective(model, F.cross_entropy, data, batch_size=B, per_batch=True)
    assert_hessian(objective, dense_hessian(model, over_batches(model, F.cross_entropy, data)))


def test_a_loss_reads_what_the_forward_pass_left_on_the_model(data):
    def forward(m, x):
        m.extra = (hidden := m.a(x)).square().sum()
        return m.b(hidden.tanh())

    def loss_fn(f, y):
        return F.cross_entropy(f, y) + model.extra

    model = two_layers(forward)
    expected = dense_hessian(model, over_batches(model, loss_fn, data))
    assert_hessian(sgd.Objective(model, loss_fn, data, batch_size=B), expected)


RETURNED = {
    "number": lambda a, b: a + b,
    "dict": lambda a, b: {"a": a, "b": b},
    "named": lambda a, b: {"loss": a + b, "a": a},
    "beside the logits": lambda a, b: (torch.ones(3), a + b),
}


@pytest.mark.parametrize("name", RETURNED)
def test_a_model_that_returns_its_losses(data, name):
    def forward(m, x, y):
        return RETURNED[name](summed(m.body(x), y), m.body(x).square().mean())

    model = Net(forward, body=mlp())
    loss = over_batches(model.body, lambda f, y: summed(f, y) + f.square().mean(), data)
    objective = sgd.Objective(model, None, data, batch_size=B)
    assert_hessian(objective, dense_hessian(model, loss))
    with pytest.raises(ValueError, match="given only a loss"):
        sgd.Fisher(objective).trace()


def test_a_model_with_no_target(data):
    model = Net(lambda m, x: {"error": (m.body(x) - x).square().mean()}, body=mlp(outputs=4))
    objective = sgd.Objective(model, None, data[0], batch_size=B)
    assert_hessian(objective, dense_hessian(model, model(data[0])["error"]))


def test_a_loss_with_weights_of_its_own(data):
    model = mlp()
    loss_fn = Net(lambda m, f, y: F.cross_entropy(f @ m.w, y), w=torch.randn(3, 3))
    objective = sgd.Objective(model, loss_fn, data, outside=loss_fn.parameters(), memory=20_000)
    both = nn.ModuleList([model, loss_fn])
    assert_hessian(objective, dense_hessian(both, loss_fn(model(data[0]), data[1])))
    assert list(objective.parameters)[-1] == "loss_fn.w"


def test_dropout_has_its_mean_hessian():
    x = torch.randn(20_000, 3)
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 1, bias=False))
    objective = sgd.Objective(model, F.mse_loss, (x, x[:, :1]), dropout=True, memory=2**22)
    moment, hessian = x.T @ x / len(x), sgd.Hessian(objective) @ torch.eye(3)
    torch.testing.assert_close(hessian, 2 * (moment + moment.diag().diag()), rtol=0, atol=0.2)
    assert objective.noisy and hessian.equal(sgd.Hessian(objective) @ torch.eye(3))


@pytest.mark.parametrize("kind", ["attention", "recurrent"])
def test_dropout_inside_a_layer_is_the_layers_own(kind):
    layer = nn.GRU(4, 4, 2, dropout=0.5)
    if kind == "attention":
        layer = nn.TransformerEncoderLayer(4, 2, 4, 0.5, "gelu")
    model = Net(lambda m, x: m.layer(x.transpose(0, 1))[0], layer=layer)
    x = torch.randn(4, 3, 4)
    objective = sgd.Objective(model, lambda f, _: f.sin().sum(), (x, x), dropout=True)
    seed_noise(0, x.device)
    torch.testing.assert_close(objective.loss(), model(x).sin().sum())
    assert objective.noisy


def test_no_module_is_switched_to_another_branch(data):
    def forward(m, x):
        return m.b(x + 1e-6 * torch.randn_like(x)) if m.training else m.b(x).softmax(1)

    model = two_layers(forward)
    expected = dense_hessian(model, F.cross_entropy(model(data[0]), data[1]))
    assert_hessian(sgd.Objective(model, F.cross_entropy, data), expected)


@pytest.mark.parametrize("seed", range(3))
def test_the_noise_is_not_the_users_data(seed):
    def forward(model, x):
        return model(x + (noise := torch.randn_like(x))), noise

    torch.manual_seed(seed)
    x, model = torch.randn(2000, 4), nn.Linear(4, 4, bias=False)
    model.weight.data = torch.eye(4) / 2
    loss = sgd.Objective(model, F.mse_loss, x, forward=forward).loss()
    assert loss == pytest.approx(0.5, rel=0.1)


def test_a_change_of_the_program_is_surveyed_again(data):
    model = two_layers(lambda m, x: m.b((m.a(x) - m.share * m.a(x).mean(0)).tanh()), share=0.0)
    first = sgd.Objective(model, F.cross_entropy, data, batch_size=B)
    model.share = 0.9
    second = sgd.Objective(model, F.cross_entropy, data, batch_size=B, like=first)
    assert_hessian(second, dense_hessian(model, over_batches(model, F.cross_entropy, data)))
