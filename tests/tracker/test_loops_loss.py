"""`track` measures the loss that the loop's steps descend, whatever its form."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sgd_dynamics as sgd
from tests.curvature.models import Net
from tests.tracker.dense import EIGENVALUE, top_eigenvalue
from tests.tracker.training import dataset, loader, network, train

X, Y = dataset(64).tensors


def first_record(model, loss_fn, step_loss, data, batch_size=8, lr=0.01, weights=None, **options):
    """Step 0 of a real loop over fixed batches, and the dense sharpness of their mean loss."""
    batches = DataLoader(TensorDataset(*data), batch_size)
    expected = top_eigenvalue(weights or model, step_loss, batches)
    optimizer = torch.optim.SGD((weights or model).parameters(), lr)
    with sgd.track(model, optimizer, loss_fn, batches, callbacks=EIGENVALUE, **options) as tracker:
        step_loss(weights or model, next(iter(batches))).backward()
        optimizer.step()
        tracker.close(measure=False)
    return tracker.records[0], expected


def mixed(output, x):
    return F.mse_loss(output[0], x) + 0.05 * output[1].square().sum()


def info_nce(output, other):
    similarities = F.normalize(output) @ F.normalize(other).T / 0.2
    return F.cross_entropy(similarities, torch.arange(len(output)))


def experts(m, x):
    """Each takes at most five examples of a batch, and drops the rest."""
    chosen = (x[:, 0] > 0).long()
    place = F.one_hot(chosen, 2).cumsum(0).gather(1, chosen[:, None])
    return torch.where(chosen[:, None] == 0, m.a(x), m.b(x)) * (place <= 5)


LOSSES = {
    "a mean and a sum": lambda: (
        Net(lambda m, x: (m.b((z := m.a(x)).tanh()), z), a=nn.Linear(4, 2), b=nn.Linear(2, 4)),
        mixed,
        (X, X),
    ),
    "contrastive": lambda: (network()[:1], info_nce, (X, torch.randn(64, 5))),
    "experts with a capacity": lambda: (
        Net(experts, a=nn.Linear(4, 3), b=nn.Linear(4, 3)),
        F.cross_entropy,
        (X + 0.7, Y),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_that_depends_on_the_batch(name):
    torch.manual_seed(0)
    model, loss_fn, data = LOSSES[name]()
    record, expected = first_record(model, loss_fn, lambda m, b: loss_fn(m(b[0]), b[1]), data)
    assert record["hessian/lambda_1"] == pytest.approx(expected, rel=2e-3)


def test_a_sum_with_a_penalty():
    model = nn.Linear(4, 1)

    def loss(m, output, y):
        return 0.5 * (output - y).square().sum() + 5 * sum(p.square().sum() for p in m.parameters())

    record, expected = first_record(
        model, lambda *pair: loss(model, *pair), lambda m, b: loss(m, m(b[0]), b[1]), (X, X[:, :1])
    )
    assert record["hessian/lambda_1"] == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(
    "wrap", [lambda loss: loss, lambda loss: {"a": loss / 4, "b": 0.75 * loss}]
)
def test_a_model_that_returns_its_summed_loss(wrap):
    model = Net(lambda m, x, y: wrap(F.cross_entropy(m.a(x), y, reduction="sum")), a=network())

    def step_loss(m, batch):
        loss = m(*batch)
        return sum(loss.values()) if isinstance(loss, dict) else loss

    record, expected = first_record(model, None, step_loss, (X, Y))
    assert record["hessian/lambda_1"] == pytest.approx(expected, rel=2e-3)


def test_a_loss_with_trained_weights():
    loss_fn = Net(
        lambda m, f, y: F.cross_entropy(8 * F.normalize(f) @ F.normalize(m.w).T, y),
        w=0.3 * torch.randn(3, 4),
    )
    both = nn.ModuleList([nn.Linear(4, 4), loss_fn])
    record, expected = first_record(
        both[0], loss_fn, lambda m, b: m[1](m[0](b[0]), b[1]), (X, Y), weights=both
    )
    assert record["hessian/lambda_1"] == pytest.approx(expected, rel=2e-3)


def test_a_noisy_module_keeps_its_training_branch():
    def forward(m, x):
        return m.a(x + 1e-4 * torch.randn_like(x)) if m.training else m.a(x).softmax(1)

    model = Net(forward, a=nn.Linear(4, 3))
    record, expected = first_record(
        model, F.cross_entropy, lambda m, b: F.cross_entropy(m(b[0]), b[1]), (X, Y), examples=None
    )
    assert record["hessian/lambda_1"] == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("dropout", [True, False])
def test_dropout_counts_unless_it_is_switched_off(dropout):
    torch.manual_seed(0)
    x = torch.randn(2048, 4)
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data, options = (x, x[:, :1]), {"callbacks": EIGENVALUE, "dropout": dropout}
    with sgd.track(model, optimizer, F.mse_loss, data, **options) as tracker:
        train(model, optimizer, [data], loss_fn=F.mse_loss)
    moments = x.double().T @ x.double() / len(x)
    expected = torch.linalg.eigvalsh(2 * (moments + dropout * moments.diag().diag()))[-1].item()
    # One draw of 2,048 masks stands for their mean.
    tolerance = 0.1 if dropout else 2e-3
    assert tracker.records[0]["hessian/lambda_1"] == pytest.approx(expected, rel=tolerance)
    assert ("dropout" in str(tracker.summary())) == dropout


def test_frozen_noise_is_not_the_data():
    torch.manual_seed(0)
    x, model = torch.randn(512, 4), nn.Linear(4, 4)

    def forward(m, batch):
        noise = torch.randn_like(batch[0])
        return m(batch[0] + noise), noise

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracker = sgd.track(model, optimizer, F.mse_loss, (x, x), forward=forward, callbacks=[])
    expected = sum(F.mse_loss(*forward(model, (x, x))).item() for _ in range(20)) / 20
    F.mse_loss(*forward(model, (x, x))).backward()
    optimizer.step()
    assert tracker.records[0]["probe/loss"] == pytest.approx(expected, rel=0.1)


def test_the_nodes_of_one_graph_keep_their_order():
    edges = (torch.rand(64, 64) < 0.1).float()
    model = Net(lambda m, x: m.a(edges.to(x) @ x), a=nn.Linear(4, 3))
    record, expected = first_record(
        model, F.cross_entropy, lambda m, b: F.cross_entropy(m(b[0]), b[1]), (X, Y), batch_size=64
    )
    assert record["hessian/lambda_1"] == pytest.approx(expected, rel=2e-3)


@pytest.mark.filterwarnings("ignore:The model or loss stops")
def test_a_stop_gradient_is_marked_and_gives_no_event():
    model = Net(lambda m, x: m.a(x).tanh() - 0.9 * m.a(x.roll(1, 1)).detach(), a=nn.Linear(4, 3))
    optimizer = torch.optim.SGD(model.parameters(), 3.0)
    data = (X, torch.zeros(64, 3))
    with sgd.track(model, optimizer, F.mse_loss, data, every=4) as tracker:
        train(model, optimizer, [data], epochs=12, loss_fn=F.mse_loss)
    assert not any(record["hessian/converged"] for record in tracker.records)
    assert tracker.run.doubts and "not converged" in tracker.run.doubts[0]
    assert all(step is None for step in tracker.summary().events.values())


def two_optimizers(given):
    model = network()
    first, second = (
        torch.optim.SGD(model[0].parameters(), 0.5),
        torch.optim.SGD(model[2].parameters(), 2),
    )
    chosen = [first, second][:given]
    with sgd.track(model, chosen, F.cross_entropy, (X, Y), every=3) as tracker:
        for _ in range(3):
            model.zero_grad()
            F.cross_entropy(model(X), Y).backward()
            first.step()
            second.step()
    return model, tracker


def test_two_optimizers_are_measured_after_the_last_has_stepped():
    model, tracker = two_optimizers(2)
    scaled, roots = copy.deepcopy(model), [0.5**0.5] * 2 + [2**0.5] * 2
    with torch.no_grad():
        for weight, root in zip(scaled.parameters(), roots, strict=True):
            weight /= root

    def loss(m, batch):
        w, b, v, c = (p * root for p, root in zip(m.parameters(), roots, strict=True))
        return F.cross_entropy(F.linear(F.linear(batch[0], w, b).tanh(), v, c), batch[1])

    last = tracker.records[-1]
    assert (tracker.step, last["step"], tracker.run.doubts) == (3, 3, [])
    assert last["stability/ratio"] == pytest.approx(
        top_eigenvalue(scaled, loss, [(X, Y)]) / 2, 5e-3
    )


def test_weights_of_an_optimizer_that_was_left_out_are_named_first():
    with pytest.warns(RuntimeWarning, match="no optimizer that the tracker was given"):
        _, tracker = two_optimizers(1)
    assert "2.weight and 1 more" in tracker.run.doubts[0]


def test_weights_that_no_optimizer_trains_are_not_measured():
    model = network()
    optimizer = torch.optim.SGD(model[0].parameters(), 0.1)
    with sgd.track(model, optimizer, F.cross_entropy, (X, Y), callbacks=EIGENVALUE) as tracker:
        train(model, optimizer, [(X, Y)], epochs=4)
    model[2].requires_grad_(False)
    expected = top_eigenvalue(model, lambda m, b: F.cross_entropy(m(b[0]), b[1]), [(X, Y)])
    assert tracker.records[-1]["hessian/lambda_1"] == pytest.approx(expected, rel=2e-3)
    assert tracker.run.doubts == tracker.run.notes == []


def test_loggers_get_every_record_and_cannot_stop_training():
    def broken(record):
        record.clear()
        raise ConnectionError("offline")

    model, logged = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"every": 4, "callbacks": [], "loggers": [broken, logged.append]}
    with (
        pytest.warns(RuntimeWarning, match="logger broken failed"),
        sgd.track(model, optimizer, F.cross_entropy, loader(), **options) as tracker,
    ):
        train(model, optimizer, loader())
    assert logged == tracker.records and [record["step"] for record in logged] == [0, 4, 6]
    assert "ConnectionError: offline" in str(tracker.summary())


@pytest.mark.parametrize("kink", [0.0, 5.0])
def test_curvature_that_a_head_of_zeros_hides_is_not_called_converged(kink):
    model, x = nn.Linear(4, 1, bias=False), torch.randn(32, 4)
    nn.init.zeros_(model.weight)

    def loss_fn(output, _):
        return (output - kink).abs().square().mean()

    record = sgd.track(model, None, loss_fn, (x, x), callbacks=EIGENVALUE).measure()
    assert record["hessian/converged"] == bool(kink)
