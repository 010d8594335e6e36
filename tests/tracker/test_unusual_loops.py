"""Outputs, noise and data of kinds that could hide a mistake, or look like one."""

import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Independent, Normal
from torch.utils.data import DataLoader, TensorDataset

import sgd_dynamics as sgd
from sgd_dynamics.tracker.loop_check.examination import Examination
from tests.curvature.models import Net
from tests.frameworks.alarms import false_alarms
from tests.tracker.dense import top_eigenvalue
from tests.tracker.training import dataset, loader, network, train


def run(model, loss_fn, batches, epochs=1, lr=0.05, loop_loss=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    options = {"callbacks": [], "every": [], **options}
    with sgd.track(model, optimizer, loss_fn, batches, **options) as tracker:
        train(model, optimizer, batches, epochs, loop_loss or loss_fn)
    return tracker


class Box:
    def __init__(self, mean):
        self.mean, self.owner = mean, self


BOXES = [Box, lambda mean: SimpleNamespace(mean=mean), lambda mean: Independent(Normal(mean, 1), 1)]


@pytest.mark.parametrize("box", BOXES)
def test_a_model_that_returns_an_object_is_checked_exactly(box):
    def loss_fn(output, y):
        return F.cross_entropy(output.mean, y)

    def penalized(output, y):
        return loss_fn(output, y) + 0.3 * output.mean.square().mean()

    model = Net(lambda m, x: box(m.body(x)), body=network())
    assert false_alarms(run(model, loss_fn, loader())) == []
    with pytest.raises(ValueError, match="another loss term"):
        run(model, loss_fn, loader(), loop_loss=penalized)


@pytest.mark.parametrize("source", [random, np.random])
def test_a_step_with_noise_from_python_or_numpy_is_repeated_exactly(source):
    source.seed(0)
    model = Net(lambda m, x: m.body(x) * (1 + source.random()), body=network())
    assert false_alarms(run(model, F.cross_entropy, loader())) == []
    with pytest.raises(ValueError, match=r"multiple|function of that loss"):
        run(model, F.cross_entropy, loader(), loop_loss=lambda *p: F.cross_entropy(*p) ** 2)


def test_a_model_that_counts_its_calls_to_pick_a_path_is_marked():
    def forward(model, x):
        model.calls += 1
        return model.body(x) * (1 + model.calls % 2)

    model = Net(forward, body=network())
    model.calls = 0
    with pytest.warns(RuntimeWarning, match="a counter"):
        tracker = run(model, F.cross_entropy, loader(), epochs=4)
    assert tracker.records[-1]["loop/differs"]


def test_a_list_of_batches_that_is_shuffled_is_the_same_data():
    model, batches = network(), list(DataLoader(dataset(), 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with sgd.track(model, optimizer, F.cross_entropy, batches, callbacks=[], every=6) as tracker:
        for epoch in range(3):
            random.Random(epoch).shuffle(batches)
            train(model, optimizer, batches)
        assert not tracker.run.changed
        batches.reverse()
        batches[0][0].mul_(2)
        expected = sum(F.cross_entropy(model(x), y).item() for x, y in batches) / len(batches)
        assert tracker.measure()["probe/loss"] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(2))
def test_short_texts_that_recur_are_no_uneven_draw(seed):
    torch.manual_seed(seed)
    x = torch.randint(1, 12, (20_000, 12))
    x *= torch.arange(12) < torch.randint(2, 13, (len(x), 1))
    model = nn.Sequential(nn.Embedding(12, 2), nn.Flatten(), nn.Linear(24, 2))
    batches = DataLoader(TensorDataset(x, x[:, 0] % 2), 64, shuffle=True)
    assert false_alarms(run(model, F.cross_entropy, batches, examples=2048, every=30)) == []


def test_an_attack_inside_forward_is_no_augmentation():
    def forward(model, batch):
        x = batch[0].clone().requires_grad_()
        (slopes,) = torch.autograd.grad(F.cross_entropy(model(x), batch[1]), x)
        return model((x + 2 * slopes.sign()).detach()), batch[1]

    model, batches = network(), DataLoader(dataset(2000), 100, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"forward": forward, "callbacks": [], "every": 20}
    with sgd.track(model, optimizer, F.cross_entropy, batches, **options) as tracker:
        for batch in [*batches] * 3:
            optimizer.zero_grad()
            F.cross_entropy(*forward(model, batch)).backward()
            optimizer.step()
    assert false_alarms(tracker) == []


def test_a_short_step_of_a_summed_loss_is_no_setback():
    x = torch.randn(280, 4)
    batches = DataLoader(TensorDataset(x, x[:, :1] + torch.randn(280, 1)), 256, shuffle=True)
    tracker = run(nn.Linear(4, 1), nn.MSELoss(reduction="sum"), batches, 50, lr=3e-4, every=34)
    assert not re.search("setback|The last step", str(tracker.summary()))


@pytest.mark.parametrize("seed", range(3))
def test_rare_positives_with_a_large_weight_are_no_collapse(seed):
    torch.manual_seed(seed)
    x, y = torch.randn(20_000, 4), (torch.rand(20_000, 1) < 0.0005).float()
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    loss_fn = nn.BCEWithLogitsLoss(pos_weight=(1 - y).sum() / y.sum())
    optimizer, callbacks = torch.optim.Adam(model.parameters()), sgd.callbacks.defaults()
    batches = DataLoader(TensorDataset(x, y), 200, shuffle=True)
    with sgd.track(model, optimizer, loss_fn, batches, every=34, callbacks=callbacks) as tracker:
        train(model, optimizer, batches, loss_fn=loss_fn)
    assert not re.search("COLLAPSED|setback|Not healthy", str(tracker.summary()))


def test_a_few_wrong_labels_that_training_has_met_are_in_the_loss(monkeypatch):
    monkeypatch.setattr("sgd_dynamics.tracker.subject.SMALL_WORK", 0)  # As for a large model.
    x = torch.randn(20_000, 2).sign()
    y = (x[:, 0] > 0).long()
    y[[5, 7_000, 13_000]] ^= 1
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = torch.tensor([[-5.0, 0], [5, 0]])
    rows = torch.utils.data.ConcatDataset([TensorDataset(x + torch.randn_like(x) / 100, y)])
    expected = F.cross_entropy(model(rows.datasets[0].tensors[0]), y).item()
    first, last = run(model, F.cross_entropy, DataLoader(rows, 100, True), lr=1e-6).records
    assert first["probe/loss"] < expected / 10, "The first examples must lack them for this test."
    assert last["probe/loss"] == pytest.approx(expected, rel=1e-3)


def padded(rows):
    x, y = zip(*rows, strict=True)
    return nn.utils.rnn.pad_sequence(x, batch_first=True), torch.stack(y)


def with_a_name(rows):
    x, y = padded(rows)
    return {"x": x, "task": torch.tensor(1), "name": "first"}, y


@pytest.mark.parametrize("collate", [padded, with_a_name])
@pytest.mark.parametrize("kind", ["in order", "listed", "batch sampler"])
def test_batches_that_cannot_be_joined_are_tracked_over_epochs(kind, collate):
    rows = [(torch.randn(2 + place % 7, 3), torch.randn(1)) for place in range(60)]
    cut = [list(range(start, start + 5)) for start in range(0, 60, 5)]
    order = {"batch_sampler": cut} if kind == "batch sampler" else {"batch_size": 5}
    batches = DataLoader(rows, collate_fn=collate, **order)
    model = Net(
        lambda m, x: m.body((x if collate is padded else x["x"]).sum(1)), body=nn.Linear(3, 1)
    )
    tracker = run(model, F.mse_loss, list(batches) if kind == "listed" else batches, 3, lr=0.01)
    expected = sum(F.mse_loss(model(x), y).item() for x, y in batches) / 12
    assert false_alarms(tracker) == []
    assert tracker.records[-1]["probe/loss"] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_rollout_of_random_length_inside_forward_is_no_change(seed):
    def forward(model, batch):
        x = batch[0]
        for _ in range(random.choice([1, 1, 1, 2, 8])):
            x = model(x)
        return x, batch[0].flip(1)

    random.seed(seed)
    model, batches = nn.Linear(4, 4), DataLoader(dataset(640), 16, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    options = {"forward": forward, "callbacks": [], "every": 20}
    with sgd.track(model, optimizer, F.mse_loss, batches, **options) as tracker:
        for batch in batches:
            optimizer.zero_grad()
            F.mse_loss(*forward(model, batch)).backward()
            optimizer.step()
    assert not tracker.run.doubts and tracker.run.setting.batch_size == 16


def test_a_weight_among_the_outputs_is_no_other_loss_and_keeps_no_hook():
    def loss_fn(output, y):
        return F.cross_entropy(output[0], y) * (-output[1]).exp().sum() + output[1].sum()

    model = Net(lambda m, x: (m.body(x), m.scale), body=network())
    model.scale = nn.Parameter(torch.zeros(1))
    assert false_alarms(run(model, loss_fn, loader(), 8, every=16)) == []
    assert not model.scale._backward_hooks


@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_a_loop_over_a_sparse_graph_is_checked(sparse):
    x, y = dataset().tensors
    graph = sparse(torch.eye(48) + torch.eye(48).roll(1, 0))
    model = Net(lambda m, pair: m.body(pair[1] @ pair[0]), body=network())
    batches = [((x, graph), y)]
    assert false_alarms(run(model, F.cross_entropy, batches, 12)) == []
    tenfold = run(model, F.cross_entropy, batches, 4, 1e-3, lambda *p: 10 * F.cross_entropy(*p))
    expected = 10 * F.cross_entropy(model((x, graph)), y).item()
    assert tenfold.records[-1]["probe/loss"] == pytest.approx(expected)


def test_a_check_that_fails_opens_the_verdict(monkeypatch):
    monkeypatch.setattr(Examination, "run", lambda *_: 1 / 0)
    verdict = str(run(network(), F.cross_entropy, loader()).summary())
    assert "could not be checked" in " ".join(verdict.split("\n\n")[0].split())


def test_a_running_logsumexp_of_which_the_loss_ignores_entries():
    def loss_fn(output, y, running=lambda scores: scores.logcumsumexp(1)):
        return running(output).gather(1, y[:, None]).mean()

    def plain(model, batch):
        return loss_fn(model(batch[0]), batch[1], lambda scores: scores.exp().cumsum(1).log())

    model, data = network(), dataset().tensors
    found = sgd.Hessian(sgd.Objective(model, loss_fn, data)).top(1).values
    assert float(found) == pytest.approx(top_eigenvalue(model, plain, [data]), rel=1e-3)


def test_an_iterator_among_the_loops_variables_is_not_taken_for_a_batch():
    x, y = dataset().tensors
    model, batches = Net(lambda m, pair: m.body(pair[0] + pair[1]), body=network()), [((x, x), y)]
    pending = iter(range(3)), "validation"
    run(model, F.cross_entropy, batches, 4)
    assert list(pending[0]) == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_batches_of_sparse_inputs_are_checked_and_measured(sparse):
    model, (x, y) = network(), dataset().tensors
    batches = [(sparse(a), b) for a, b in zip(x.split(16), y.split(16), strict=True)]
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with sgd.track(model, optimizer, F.cross_entropy, batches, every=4) as tracker:
        for inputs, targets in 4 * batches:
            optimizer.zero_grad()
            (3 * F.cross_entropy(model(inputs), targets)).backward()
            optimizer.step()
    expected = top_eigenvalue(model, lambda m, b: 3 * F.cross_entropy(m(b[0]), b[1]), [(x, y)])
    assert tracker.records[-1]["hessian/lambda_1"] == pytest.approx(expected, rel=2e-3)
    assert not any(word in str(tracker.summary()) for word in ("Error", "CAUTION"))
