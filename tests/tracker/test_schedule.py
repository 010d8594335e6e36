"""When the tracker measures, and what it takes the sizes of the run to be."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
)

import sgd_dynamics as sgd
from sgd_dynamics.stability import Setting
from sgd_dynamics.tracker.grid import make_grid
from tests.tracker.training import dataset, loader, network, steps, tracked, train

DATA = dataset(50)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


def attach(model, optimizer=None, source=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    source = loader() if source is None else source
    return sgd.track(model, optimizer, F.cross_entropy, source, **{"callbacks": [], **options})


@pytest.mark.parametrize(
    ("every", "expected"),
    [
        (12, [0, 12, 24, 30]),
        ("epoch", [0, 6, 12, 18, 24, 30]),
        ([7, 3, 3, 99], [0, 3, 7, 30]),
        (None, [0, 8, 24, 30]),
    ],
)
def test_measured_steps(every, expected):
    tracker = tracked(epochs=5, every=every, callbacks=[])
    assert steps(tracker) == expected
    assert [record["epoch"] for record in tracker.records] == [step / 6 for step in expected]


def on_a_quadratic(ratio, since, last=300, state=None, **options):
    """Sharpness is 2, so the rate is the ratio to the limit. It is 0.1 before step `since`."""
    model, data = nn.Linear(1, 1, bias=False), (torch.ones(1, 1), torch.zeros(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    callbacks = [sgd.callbacks.BreakEvenDetector()]
    nn.init.zeros_(model.weight)
    with sgd.track(model, optimizer, F.mse_loss, data, callbacks=callbacks, **options) as tracker:
        if state:
            tracker.load_state_dict(state)
        while tracker.step < last:
            optimizer.param_groups[0]["lr"] = ratio if tracker.step >= since else 0.1
            train(model, optimizer, [data], loss_fn=F.mse_loss)
    return tracker


def test_an_edge_brings_the_measurements_that_confirm_it_forward():
    tracker = on_a_quadratic(0.99, since=100, last=200)
    assert steps(tracker) == [0, 8, 24, 56, 120, 136, 153, 200]
    assert tracker.summary().events["edge_of_stability"] == 120
    state = on_a_quadratic(0.99, since=100, last=130).state_dict()
    assert steps(on_a_quadratic(0.99, since=100, last=200, state=state)) == steps(tracker)
    assert steps(on_a_quadratic(0.99, since=0, last=100, every=60)) == [0, 60, 100]


def test_a_ratio_that_stays_just_under_the_edge_adds_only_four_measurements():
    assert steps(on_a_quadratic(0.92, since=50)) == [0, 8, 24, 56, 72, 88, 104, 120, 136, 248, 300]


@pytest.mark.parametrize(
    ("layer", "cost"), [(nn.Linear(1, 1), 50), (nn.BatchNorm1d(1), 200), (nn.GRU(1, 1), 200)]
)
@given(st.integers(1, 5000), st.integers(1, 5000))
def test_the_default_gap_doubles_until_measuring_is_affordable(layer, cost, examples, batch_size):
    setting = Setting(10**6, batch_size, 1, examples, "", False, "", "plain")
    grid = make_grid(None, setting, nn.Sequential(layer))
    step, gap = 0, 8
    for _ in range(25):
        assert grid(step) == grid(step + gap - 1) == step + gap
        step += gap
        if cost * examples > gap * batch_size / 4:
            gap *= 2


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        (loader(DATA), {}, (50, 8, 7, "random-reshuffle")),
        (loader(DATA, drop_last=True), {"accumulate": 2}, (50, 16, 3, "random-reshuffle")),
        (DataLoader(DATA, 10), {}, (50, 10, 5, "incremental")),
        (DataLoader(DATA, 64, shuffle=True), {"examples": 9}, (50, 50, 1, "full-batch")),
        (
            DataLoader(DATA, 5, sampler=SubsetRandomSampler(range(20))),
            {},
            (20, 5, 4, "random-reshuffle"),
        ),
        (
            DataLoader(DATA, 50, sampler=RandomSampler(DATA, replacement=True)),
            {},
            (50, 50, 1, "with-replacement"),
        ),
        (
            DataLoader(DATA, batch_sampler=BatchSampler(sgd.SingleShuffle(DATA), 25, False)),
            {},
            (50, 25, 2, "single-shuffle"),
        ),
        (DATA, {"batch_size": 20, "sampler": sgd.Incremental(50)}, (50, 20, 3, "incremental")),
        (DATA.tensors, {}, (50, 50, 1, "full-batch")),
        (list(DataLoader(DATA, 20)), {}, (50, 20, 3, "given batches")),
        (DataLoader(Stream(), 10), {}, (50, 10, 5, "stream")),
    ],
)
def test_the_verdict_shows_the_sizes_and_the_scheme(source, options, expected):
    tracker = attach(network(), source=source, **options)
    tracker.measure()
    assert "n = {}, b = {}, k = {}, {};".format(*expected) in str(tracker.summary())
    assert len(tracker.examples) == (48 if getattr(source, "drop_last", False) else expected[0])


def test_twins_share_a_subset_whatever_their_scheme():
    sources = [DataLoader(DATA, 8, sampler=s(DATA, 3)) for s in sgd.samplers.SAMPLERS.values()]
    losses = {attach(network(), source=s, examples=16).measure()["probe/loss"] for s in sources}
    assert len(losses) == 1


@pytest.mark.parametrize("as_tensor", [False, True])
def test_the_rate_is_the_latest_steps_even_after_the_scheduler_moved_on(as_tensor):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), torch.tensor(0.5) if as_tensor else 0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4)
    with attach(
        model, optimizer, every=2, callbacks=[sgd.callbacks.BreakEvenDetector()]
    ) as tracker:
        for batch in list(loader())[:5]:
            train(model, optimizer, [batch])
            scheduler.step()
    assert [record["lr"] for record in tracker.records] == [0, 0.125, 0.375, 0.5]
    assert tracker.run.series("stability/threshold") == ([2, 4, 5], [16, 2 / 0.375, 4])


def test_the_closing_measurement_uses_the_modes_of_training():
    model = network(nn.BatchNorm1d(5))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach(model, optimizer, DataLoader(dataset(), 8), every=100) as tracker:
        train(model, optimizer, loader())
        model.eval()
    assert not model.training
    model.train()
    losses = [F.cross_entropy(model(x), y).item() for x, y in DataLoader(dataset(), 8)]
    assert tracker.records[-1]["probe/loss"] == pytest.approx(sum(losses) / 6)


def test_a_subclass_that_calls_super_counts_once_also_after_a_step_that_raised():
    class Shrinking(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            self.param_groups[0]["params"][0].data.mul_(0.5)

    model = network()
    torch.optim.SGD(model.parameters())  # This gives the base class's step its own hooks.
    optimizer = Shrinking(model.parameters(), 0.1)
    tracker = attach(model, optimizer, every=6)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    train(model, optimizer, loader())
    assert steps(tracker) == [0, 6]
    loss = F.cross_entropy(model(dataset().tensors[0]), dataset().tensors[1]).item()
    assert tracker.records[-1]["probe/loss"] == pytest.approx(loss)
    assert "No threshold is known for Shrinking" in str(tracker.summary())
    assert not any("stability/ratio" in record for record in tracker.records)


def test_an_optimizer_without_hooks_is_refused():
    class Bare(torch.optim.Optimizer):
        def __init__(self):
            pass

    with pytest.raises(TypeError, match="Bare takes no step hooks"):
        sgd.track(network(), Bare(), F.cross_entropy, loader())


def test_a_subclass_that_only_counts_its_steps_keeps_the_threshold():
    class Counting(torch.optim.SGD):
        count = 0

        def step(self, closure=None):
            self.count += 1
            return super().step(closure)

    model = network()
    optimizer = Counting(model.parameters(), 0.1)
    with sgd.track(model, optimizer, F.cross_entropy, loader()) as tracker:
        train(model, optimizer, loader())
    assert tracker.records[-1]["stability/threshold"] == pytest.approx(20)
    assert optimizer.count == tracker.step


@pytest.mark.parametrize("returned", [False, True])
def test_maximizing_gives_the_records_of_minimizing_the_negative(returned):
    def records(sign):
        def loss_fn(output, target):
            return sign * F.cross_entropy(output, target)

        model, batches = network(), DataLoader(dataset(), 16)
        optimizer = torch.optim.SGD(
            model.parameters(), 0.1, 0.5, weight_decay=0.1, maximize=sign < 0
        )
        forward = (lambda m, batch: loss_fn(m(batch[0]), batch[1])) if returned else None
        with sgd.track(
            model, optimizer, None if returned else loss_fn, batches, forward=forward
        ) as tracker:
            for x, y in batches:
                optimizer.zero_grad()
                loss_fn(model(x), y).backward()
                optimizer.step()
        return {**tracker.records[-1], **tracker.run.watched[-1]}

    assert "stability/ratio" in (expected := records(1))
    assert records(-1) == pytest.approx(expected, rel=1e-3, abs=1e-6, nan_ok=True)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_is_not_counted(fused):
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with attach(model, optimizer, every=1) as tracker:
        for factor, (x, y) in zip([math.inf, 1, math.inf, 1], loader(), strict=False):
            optimizer.zero_grad()
            scaler.scale(factor * F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert steps(tracker) == [0, 1, 2]


def test_an_optimizer_without_a_rule_is_still_measured():
    model = network()
    optimizer = torch.optim.Adadelta(model.parameters())
    with attach(model, optimizer, callbacks=None) as tracker:
        train(model, optimizer, loader())
    assert "fisher/trace" in tracker.records[-1] and not any(
        "stability/ratio" in record for record in tracker.records
    )
    assert set(tracker.summary().status.values()) == {"not applicable"}
    assert "no threshold is known for Adadelta" in str(tracker.summary())


def test_a_callback_sees_the_latest_update_and_keeps_a_state():
    def walk(context):
        update = 0 if context.last_update is None else context.last_update
        context.state["at"] = context.state.get("at", context.objective.theta) + update
        return {"gap": (context.state["at"] - context.objective.theta).abs().max()}

    tracker = tracked(every=1, callbacks=[walk])
    assert steps(tracker) == list(range(7))
    assert max(tracker.run.series("gap")[1]) < 1e-6


def test_layers_can_be_thawed_during_a_run():
    model = network()
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    chosen = (p for p in model.parameters())
    with attach(model, optimizer, every=6, callbacks=None) as tracker:
        train(model, optimizer, loader())
        model[0].requires_grad_(True)
        train(model, optimizer, loader())
    whole = attach(model, parameters=chosen, callbacks=None)
    whole.measure()
    expected = whole.measure()["hessian/lambda_1"]
    assert tracker.records[-1]["hessian/lambda_1"] == pytest.approx(expected, rel=2e-3)


def test_closing_detaches():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracker = attach(model, optimizer, every=1)
    tracker.close()
    tracker.close()
    train(model, optimizer, loader())
    assert (tracker.step, steps(tracker)) == (0, [0])
    with pytest.raises(RuntimeError, match="closed"):
        tracker.measure()


@pytest.mark.parametrize(
    ("n", "drop_last", "examples", "expected"),
    [
        (48, False, 18, (48, 16)),
        (42, True, None, (42, 40)),
        (42, False, None, (42, 42)),
        (10, True, None, (10, 8)),
        (48, False, 6, (48, 8)),
    ],
)
def test_batch_norm_gets_no_short_group_that_training_lacks(n, drop_last, examples, expected):
    model, batches = network(nn.BatchNorm1d(5)), loader(dataset(n), drop_last=drop_last)
    optimizer = torch.optim.SGD(model.parameters())
    tracker = sgd.track(model, optimizer, F.cross_entropy, batches, examples=examples, callbacks=[])
    loss, setting = tracker.measure()["probe/loss"], tracker.run.setting
    assert (setting.n, setting.examples) == expected
    x, y = tracker.examples.groups(n)[0].data
    output = torch.cat([model(group) for group in x.split(8)])
    assert loss == pytest.approx(F.cross_entropy(output, y).item(), rel=1e-5)


def test_a_loop_that_adds_up_its_batches_can_say_so():
    model, data = network(), dataset()
    optimizer = torch.optim.SGD(model.parameters())
    tracker = sgd.track(model, optimizer, F.cross_entropy, loader(data), accumulate=2, callbacks=[])
    with pytest.raises(ValueError, match="positive and finite"):
        tracker.scale_loss(0)
    tracker.scale_loss(2)
    x, y = data.tensors
    assert tracker.measure()["probe/loss"] == pytest.approx(2 * F.cross_entropy(model(x), y).item())
