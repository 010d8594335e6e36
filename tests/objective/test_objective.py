"""The objective's promises beyond the table of cases."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sgd_dynamics as sgd
from tests.curvature.dense import flat_gradient, jacobian
from tests.curvature.models import Net, mlp, two_layers


@pytest.fixture
def data():
    return torch.randn(12, 4), torch.randint(3, (12,))


def dense_hessian(model, loss):
    parameters = [p for p in model.parameters() if p.requires_grad]
    return jacobian(flat_gradient(loss, parameters, True), parameters)


def assert_hessian(objective, expected):
    product = sgd.Hessian(objective) @ torch.eye(objective.dim)
    torch.testing.assert_close(product, expected.to(product), rtol=1e-4, atol=1e-5)


def test_it_is_a_snapshot(data):
    model = mlp(nn.BatchNorm1d(4), nn.Tanh()).eval()
    model[0].bias.requires_grad_(False)
    expected = dense_hessian(model, F.cross_entropy(model(data[0]), data[1]))
    objective = sgd.Objective(model, F.cross_entropy, data)
    for tensor in (*model.train().state_dict().values(), data[0]):
        tensor.add_(1)
    assert_hessian(objective, expected)


def test_the_model_is_left_as_it_was(data):
    def forward(m, x):
        m.calls += 1
        m.seen = m.seen + 1
        m.hidden = m.a(x + torch.randn(4, generator=m.generator) * 0)
        return m.b(m.hidden.tanh())

    model = two_layers(forward, calls=0, generator=torch.Generator())
    model.register_buffer("seen", torch.zeros(()))
    fired = []
    model.b.register_full_backward_hook(lambda *_: fired.append("module"))
    model.a.weight.register_hook(lambda _: fired.append("tensor"))
    parameters, stream = list(model.parameters()), model.generator.get_state()
    with torch.inference_mode():
        sgd.Hessian(sgd.Objective(model, F.cross_entropy, data)).top(2)
    assert (model.calls, float(model.seen), fired) == (0, 0, []) and not hasattr(model, "hidden")
    assert all(
        a is b and a.grad is None for a, b in zip(parameters, model.parameters(), strict=True)
    )
    assert model.generator.get_state().equal(stream)


def test_the_model_is_restored_after_an_error(data):
    model = mlp()
    parameters = list(model.parameters())
    with pytest.raises(RuntimeError, match="shapes"):
        sgd.Objective(model, F.cross_entropy, (torch.randn(12, 7), data[1]))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


def test_at_other_weights(data):
    model, other = mlp(), mlp()
    moved = sgd.Objective(model, F.cross_entropy, data).at(
        nn.utils.parameters_to_vector(other.parameters())
    )
    assert_hessian(moved, dense_hessian(other, F.cross_entropy(other(data[0]), data[1])))


@pytest.mark.parametrize("selection", ["2", "2.*", ["2.bias", "2.weight"], "tensors"])
def test_selected_parameters(data, selection):
    model = mlp()
    full = dense_hessian(model, F.cross_entropy(model(data[0]), data[1]))
    selection = model[2].parameters() if selection == "tensors" else selection
    assert_hessian(
        sgd.Objective(model, F.cross_entropy, data, parameters=selection), full[20:, 20:]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_low_precision_weights_are_measured_in_float32(data, dtype):
    model = two_layers(lambda m, x: m.b(m.a(x.to(dtype)).tanh())).to(dtype)
    x, weight = data[0].to(dtype), torch.tensor([1.0, 2.0, 4.0], dtype=dtype)
    plain = two_layers().double()
    plain.load_state_dict(model.state_dict())
    with torch.autocast("cpu"):
        objective = sgd.Objective(model, nn.CrossEntropyLoss(weight), (x, data[1]), memory=3000)
        loss = F.cross_entropy(plain(x.double()), data[1], weight.double())
        assert objective.dtype == (dtype if dtype == torch.float64 else torch.float32)
        assert_hessian(objective, dense_hessian(plain, loss))


@pytest.mark.parametrize("wrap", ["compile", "compile in place", "data parallel", "script"])
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_wrapped_models(data, wrap):
    def never(*_):
        raise AssertionError("compiled")

    if wrap == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("This PyTorch has no TorchScript.")
    model = mlp(nn.Tanh(), nn.Dropout(0.5))
    plain = copy.deepcopy(model).eval()
    if wrap == "compile in place":
        model.compile(backend=never)
    elif wrap == "compile":
        model = torch.compile(model, backend=never)
    else:
        model = nn.DataParallel(model) if wrap == "data parallel" else torch.jit.script(model)
    expected = dense_hessian(plain, F.cross_entropy(plain(data[0]), data[1]))
    assert_hessian(sgd.Objective(model, F.cross_entropy, data), expected)
    assert model.training


def test_a_module_that_is_a_kind_of_dropout_is_off(data):
    noise = Net(lambda m, h: h * torch.rand_like(h).round() if m.training else h)
    model = mlp(nn.Tanh(), noise)
    objective = sgd.Objective(model, F.cross_entropy, data)
    assert_hessian(objective, dense_hessian(model, F.cross_entropy(model.eval()(data[0]), data[1])))
    assert not objective.noisy


def test_noise_that_cannot_be_switched_off_is_frozen(data):
    model = two_layers(lambda m, x: m.b((m.a(x) + torch.randn_like(x)).tanh()))
    objective = sgd.Objective(model, F.cross_entropy, data, batch_size=4, memory=1)
    first, second = (sgd.Hessian(objective) @ torch.eye(objective.dim) for _ in range(2))
    assert first.equal(second)


COUPLED = {
    "root of a mean": lambda f, y: (f - F.one_hot(y, 3)).square().mean().sqrt(),
    "contrastive": lambda f, y: F.cross_entropy(f @ f.T, torch.arange(len(f))),
    "two divisors": lambda f, y: f.square().mean() + F.cross_entropy(f, y, ignore_index=0),
}


@pytest.mark.parametrize("name", COUPLED)
def test_a_loss_that_is_no_sum_over_examples_is_taken_whole(data, name):
    model, loss_fn = mlp(), COUPLED[name]
    objective = sgd.Objective(model, loss_fn, data, memory=3000)
    assert_hessian(objective, dense_hessian(model, loss_fn(model(data[0]), data[1])))


def test_per_example_quantities_of_such_a_loss_are_refused(data):
    objective = sgd.Objective(mlp(), COUPLED["contrastive"], data)
    with pytest.raises(ValueError, match="mean or a sum over examples"):
        sgd.GradientCovariance(objective).trace()


def test_a_model_that_returns_its_loss(data):
    model = mlp()
    options = {"forward": lambda m, batch: (F.cross_entropy(m(batch[0]), batch[1]), None)}
    objective = sgd.Objective(model, lambda loss, _: loss, data, memory=3000, **options)
    assert_hessian(objective, dense_hessian(model, F.cross_entropy(model(data[0]), data[1])))


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 40_000), st.floats(0, 0.9))
def test_no_result_depends_on_the_chunks(n, batch_size, memory, ignored):
    torch.manual_seed(n)
    model, x, y = mlp().double(), torch.randn(n, 4).double(), torch.randint(3, (n,))
    y[1:][torch.rand(n - 1) < ignored] = -100
    loss_fn = nn.CrossEntropyLoss(torch.rand(3).double() + 0.1)
    batches = list(zip(x.split(batch_size), y.split(batch_size), strict=True))
    objective = sgd.Objective(model, loss_fn, batches, memory=memory)
    loss = loss_fn(model(x), y)
    torch.testing.assert_close(objective.loss(), loss)
    torch.testing.assert_close(objective.gradient(), flat_gradient(loss, list(model.parameters())))


def test_at_a_perfect_fit():
    model, x = nn.Linear(3, 2, bias=False), torch.randint(5, (20, 3)).float()
    nn.init.ones_(model.weight)
    objective = sgd.Objective(model, F.mse_loss, (x, model(x).detach()), memory=2000)
    assert_hessian(objective, torch.block_diag(*[x.T @ x / 20] * 2))
    assert sgd.GradientCovariance(objective).top(2).values.tolist() == [0, 0]


@pytest.mark.parametrize("name", ["Hessian", "Fisher", "EmpiricalFisher", "GradientCovariance"])
def test_a_diverged_model_gives_nan(data, name):
    model = mlp()
    nn.init.constant_(model[0].weight, torch.nan)
    matrix = getattr(sgd, name)(sgd.Objective(model, F.cross_entropy, data, memory=5000))
    assert matrix.top(2).values.isnan().all() and not matrix.top(2).converged
    assert matrix.trace().value != matrix.trace().value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_fn": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"parameters": "head"}, "Choose from 0.weight"),
        ({"model": mlp().requires_grad_(False)}, "no trainable"),
        ({"model": nn.LazyLinear(3)}, "lazy"),
        ({"forward": lambda m, batch: m(batch[0])}, "must return a pair"),
        ({"batch_size": 0}, "batch_size"),
        ({"memory": "2GB"}, "bytes"),
    ],
)
def test_mistakes_are_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        sgd.Objective(**{"model": mlp(), "loss_fn": F.cross_entropy, "data": data, **options})


def test_batch_curvatures(data):
    model, shift = mlp(), torch.randn(35)
    curvatures, norms = sgd.Objective(model, F.cross_entropy, data).batch_curvatures(5, shift)
    for index, (x, y) in enumerate(zip(data[0][:10].split(5), data[1][:10].split(5), strict=True)):
        loss = F.cross_entropy(model(x), y)
        g = flat_gradient(loss, list(model.parameters())) + shift
        torch.testing.assert_close(curvatures[index], g @ dense_hessian(model, loss) @ g)
        torch.testing.assert_close(norms[index], g @ g)
    assert len(norms) == 2


def test_batch_loss_works_under_transforms_from_the_first_call(data):
    model, batches = mlp(), torch.arange(12).view(2, 6)
    objective = sgd.Objective(model, F.cross_entropy, data)
    found = torch.vmap(torch.func.grad(objective.batch_loss), (None, 0))(objective.theta, batches)
    loss = F.cross_entropy(model(data[0][6:]), data[1][6:])
    torch.testing.assert_close(found[1], flat_gradient(loss, list(model.parameters())))


def test_graphs_are_freed_without_the_garbage_collector():
    def tensors():
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    def measure():
        objective = sgd.Objective(model, F.cross_entropy, (torch.randn(9, 2, 5, 5), labels))
        sgd.Hessian(objective).top(1), sgd.Fisher(objective).trace(0.5)

    layers = [nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2), nn.ReLU(True), nn.MaxPool2d(2), nn.GELU()]
    model, labels = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3)), torch.randint(3, (9,))
    measure()
    gc.collect()
    gc.disable()
    try:
        before = tensors()
        measure()
        assert tensors() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("margin", [8, 12, 15, 30, 200])
def test_a_confident_classifier_keeps_its_per_example_terms(margin):
    model, y = nn.Linear(3, 3, bias=False), torch.randint(3, (200,))
    model.weight.data = margin * torch.eye(3)
    x = F.one_hot(y, 3) + 0.02 * torch.randn(200, 3)
    objective = sgd.Objective(model, F.cross_entropy, (x, y), memory=50_000)
    torch.testing.assert_close(objective.loss(), F.cross_entropy(model(x), y))
    assert objective.separable and len(objective.outputs()) > 1


def test_a_divisor_that_depends_on_the_outputs():
    def loss_fn(f, y):
        losses = F.cross_entropy(f, y, reduction="none")
        return (losses * (losses > 1)).sum() / (losses > 1).sum()

    model, data = mlp(), (torch.randn(40, 4), torch.randint(3, (40,)))
    objective = sgd.Objective(model, loss_fn, data, memory=20_000)
    assert_hessian(objective, dense_hessian(model, loss_fn(model(data[0]), data[1])))


def test_synchronized_batch_norm_is_measured_as_plain(data, monkeypatch):
    plain = mlp(nn.BatchNorm1d(4), nn.Tanh())
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    expected = dense_hessian(plain, F.cross_entropy(plain(data[0]), data[1]))
    assert_hessian(sgd.Objective(model, F.cross_entropy, data), expected)
