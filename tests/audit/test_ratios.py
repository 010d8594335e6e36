import gc
import itertools
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sgd_dynamics as sgd
from sgd_dynamics.audit.result import BUFFER_TARGET
from tests.audit.problem import agrees, clusters, dense_ratio, example_gradients, loader, network

DATA = clusters(1024)
ORDERS = {
    "sorted": sgd.Incremental(1024),
    "uniform": sgd.RandomReshuffle(1024),
    "buffer": sgd.ShuffleBuffer(1024, 64, shard=32),
    "stratified": sgd.Stratified(DATA[1]),
}


@pytest.mark.parametrize("name", ORDERS)
def test_single_examples_give_the_dense_ratio_exactly(name):
    model, order = network().double(), ORDERS[name].order(0)[::8]
    x, y = DATA[0][order].double(), DATA[1][order]
    audit = sgd.audit_order(model, F.cross_entropy, loader((x, y), batch_size=1), (1, 3, 16))
    gradients = example_gradients(model, x, y)
    expected = {w: dense_ratio(gradients, range(128), w) for w in (1, 3, 16)}
    assert {w: r.value for w, r in audit.variance_ratio.items()} == pytest.approx(expected)


def test_the_mean_over_all_orders_is_one():
    x, y = clusters(4)
    model, ratios = network().double(), []
    for order in itertools.permutations(range(4)):
        batches = [(x[[i]].double(), y[[i]]) for i in order]
        ratios.append(sgd.audit_order(model, F.cross_entropy, batches, [2]).variance_ratio[2].value)
    assert np.mean(ratios) == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "width", "reduction"),
    [*((name, 8, "mean") for name in ORDERS), ("buffer", 8, "sum"), ("buffer", 900, "mean")],
)
def test_batches_agree_with_dense_gradients(name, width, reduction):
    model, order = network(width), ORDERS[name].order(0).tolist()
    loss_fn = nn.CrossEntropyLoss(reduction=reduction)
    audit = sgd.audit_order(model, loss_fn, loader(DATA, order, batch_size=10))
    gradients = example_gradients(model, *DATA)
    for window in (1, 2, 8):
        expected = dense_ratio(gradients, order, 10 * window)
        assert agrees(audit.variance_ratio[window], expected)
        assert audit.variance_ratio[window].value == pytest.approx(expected, rel=0.2)
    assert agrees(audit.effective_batch_size, 10 / dense_ratio(gradients, order, 10))
    assert audit.poorly_mixed == (name in ("sorted", "buffer"))
    assert ("poorly mixed" in str(audit)) == audit.poorly_mixed
    assert (audit.buffer == 0) != audit.poorly_mixed
    assert ("more balanced" in str(audit)) == (name == "stratified")


@pytest.mark.parametrize("name", ["uniform", "buffer"])
def test_errors_cover_the_mean_over_orders(name):
    model, data = network(), clusters(512)
    sampler = sgd.samplers.scheme_of(ORDERS[name])(512)
    gradients, windows = example_gradients(model, *data), (1, 4, 8)
    orders = [sampler.order(epoch).tolist() for epoch in range(200)]
    truth = {w: np.mean([dense_ratio(gradients, o, 16 * w) for o in orders]) for w in windows}
    scores = []
    for order in orders[:25]:
        batches = [(data[0][i], data[1][i]) for i in torch.tensor(order).split(16)]
        audit = sgd.audit_order(model, F.cross_entropy, batches, windows)
        scores += [(r.value - truth[w]) / r.stderr for w, r in audit.variance_ratio.items()]
        assert name != "uniform" or "well mixed" in str(audit)
    assert np.mean(np.abs(scores) < 2) >= 0.85
    assert np.std(scores) > 0.4


@pytest.mark.parametrize("name", ["uniform", "buffer"])
def test_batch_norm_is_set_against_shuffled_batches_of_the_same_size(name):
    model = network(middle=lambda: nn.BatchNorm1d(8))

    def variance(order):
        losses = (F.cross_entropy(model(DATA[0][i]), DATA[1][i]) for i in order.split(8))
        parts = (torch.autograd.grad(loss, model.parameters()) for loss in losses)
        return float(torch.stack([*map(nn.utils.parameters_to_vector, parts)]).var(0).sum())

    order = ORDERS[name].order(0)
    expected = variance(order) / np.mean([variance(torch.randperm(1024)) for _ in range(4)])
    audit = sgd.audit_order(model, F.cross_entropy, loader(DATA, order.tolist()))
    assert agrees(audit.variance_ratio[1], expected, at_most=0.15)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_model_that_returns_its_loss_on_batches_of_different_shapes(reduction):
    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, x, labels):
            return F.cross_entropy(self.network(x[:, :6]), labels, reduction=reduction)

    order = ORDERS["buffer"].order(0)
    batches = [
        {"x": F.pad(DATA[0][part], (0, index % 3)), "labels": DATA[1][part]}
        for index, part in enumerate(order.split(8))
    ]
    expected = dense_ratio(example_gradients(network(), *DATA), order, 8)
    assert agrees(sgd.audit_order(Whole(), None, batches).variance_ratio[1], expected, 0.1)


def test_dropout_is_left_out():
    plain, dropping = (
        sgd.audit_order(network(middle=middle), F.cross_entropy, loader(clusters(64)))
        for middle in (nn.Identity, nn.Dropout)
    )
    assert plain.variance_ratio == dropping.variance_ratio


def test_the_correlation_lasts_as_long_as_a_shard():
    x, y = clusters(2048)
    for shard in (32, 128):
        order = sgd.ShuffleBuffer(2048, buffer=1, shard=shard)
        audit = sgd.audit_order(network(), F.cross_entropy, loader((x, y), order))
        assert 0.5 <= audit.correlation_length.value / (shard / 8) <= 2


def test_the_advised_buffer_is_enough_and_half_of_it_is_not():
    model, data = network(), clusters(16384)
    stream = sgd.ShuffleBuffer(16384, buffer=1, shard=64).order(0)
    batches = [(data[0][i], data[1][i]) for i in stream.split(16)]
    audit = sgd.audit_order(model, F.cross_entropy, batches)
    gradients = example_gradients(model, *data)

    def ratio(buffer):
        orders = (stream[sgd.ShuffleBuffer(16384, buffer).order(e)] for e in range(8))
        return np.mean([dense_ratio(gradients, order, 32 * 16) for order in orders])

    assert ratio(audit.buffer) < 1.2 * BUFFER_TARGET
    assert ratio(audit.buffer // 2) > 1.2 * BUFFER_TARGET
    assert f"{audit.buffer:,} examples" in str(audit)


@pytest.mark.parametrize("middle", [nn.Identity, lambda: nn.BatchNorm1d(8)])
def test_it_costs_under_three_passes(middle):
    model, counts = network(middle=middle), []
    handle = nn.modules.module.register_module_forward_hook(
        lambda module, inputs, _: counts.append(len(inputs[0]) * isinstance(module, nn.Tanh))
    )
    with handle:
        sgd.audit_order(model, F.cross_entropy, loader(DATA, batch_size=16))
    assert 1024 < sum(counts) < 3 * 1024


def test_memory_does_not_grow_with_the_data():
    alive, held = weakref.WeakSet(), []

    def stream():
        for step in range(201):
            x = torch.randn(128, 6)
            alive.add(x)
            if step in (100, 200):
                gc.collect()
                held.append((len(alive), sys.getallocatedblocks()))
            yield x, torch.randint(4, (128,))

    sgd.audit_order(network(), F.cross_entropy, stream())
    (_, before), (batches, after) = held
    assert batches <= 3
    assert after - before < 12_800 / 5  # far fewer objects than the examples read between


def test_the_figure_shows_the_curve():
    audit = sgd.audit_order(network(), F.cross_entropy, loader(clusters(128)))
    (ax,) = audit.plot().axes
    assert list(ax.lines[0].get_ydata()) == [r.value for r in audit.variance_ratio.values()]
