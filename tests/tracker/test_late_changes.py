"""A record that no checked step led up to is marked if the loop has changed since the last one."""

import random
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

import sgd_dynamics as sgd
from tests.curvature.models import Net
from tests.tracker.loops import X, Y, marked, plain, run
from tests.tracker.training import network

# Checks come at steps 157 and 209.
STEPS, CHANGE = 200, 188
LATE = {
    "temperature": lambda out, y, on: F.cross_entropy(out / (0.5 if on else 1.0), y),
    "factor": lambda out, y, on: F.cross_entropy(out, y) * (0.2 if on else 1.0),
    "penalty": lambda out, y, on: F.cross_entropy(out, y) + on * out.square().mean(),
}


def with_dropout():
    return nn.Sequential(nn.Dropout(0.2), network())


@pytest.mark.parametrize("model", [network, with_dropout])
@pytest.mark.parametrize("loss", LATE.values(), ids=LATE)
def test_a_number_that_the_loop_changes_near_its_end_marks_the_closing_record(loss, model):
    with pytest.warns(RuntimeWarning, match="In its latest steps"):
        tracker = run(
            lambda m, x, y, i: loss(m(x), y, i >= CHANGE).backward(), STEPS, model(), every=[]
        )
    assert marked(tracker) == [False, True]


def test_it_marks_a_record_that_is_asked_for_under_accumulation_and_after_an_evaluation():
    torch.manual_seed(0)
    model, batches = with_dropout(), DataLoader(TensorDataset(X, Y), 8, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with (
        pytest.warns(RuntimeWarning, match="In its latest steps"),
        sgd.track(model, optimizer, F.cross_entropy, batches, callbacks=[], every=[]) as tracker,
    ):
        for epoch in range(12):
            model.train()
            for index, (x, y) in enumerate(batches):
                (LATE["temperature"](model(x), y, epoch == 11) / 2).backward()
                if index % 2:
                    optimizer.step()
                    optimizer.zero_grad()
            model.eval()
            tracker.measure()
    assert marked(tracker) == [False] * 12 + [True]


@pytest.mark.parametrize("steps", range(STEPS - 8, STEPS))
def test_a_loss_that_was_passed_may_change_at_any_of_the_last_steps(steps):
    settings = SimpleNamespace(on=False)

    def loss_fn(out, y):
        return LATE["temperature"](out, y, settings.on)

    def body(model, x, y, index):
        settings.on = index >= STEPS - 9
        loss_fn(model(x), y).backward()

    with warnings.catch_warnings(action="error"):
        assert not any(marked(run(body, steps, loss_fn=loss_fn, every=[])))


def test_a_batch_that_the_loop_overwrites_and_an_evaluation_with_gradients_are_no_change():
    buffer = torch.empty_like(X[:16])

    def overwrites(model, x, y, index):
        plain(model, buffer.copy_(x), y).backward()
        x.zero_()

    def evaluates(model, x, y, index):
        for _ in range(2 * (index > 100)):
            model(X[:16])
        loss = plain(model, x, y)
        model(X[16:32])
        loss.backward()

    for body in (overwrites, evaluates):
        with warnings.catch_warnings(action="error"):
            assert not any(marked(run(body, STEPS, with_dropout(), every=[])))


@pytest.mark.parametrize("last", [0.1, 0.9])
def test_a_schedule_for_the_chance_of_a_branch_is_a_change_of_the_loss(last):
    model = Net(lambda m, x: m.body(x) * (30 if random.random() < m.chance else 1), body=network())
    model.chance = 0.1

    def body(model, x, y, index):
        model.chance = last if index >= 8 else 0.1
        (plain(model, x, y) / 100).backward()

    assert bool(run(body, 16, model).run.changed) == (last != 0.1)


def test_a_reset_after_a_measured_step_opens_the_verdict_and_keeps_the_record():
    expected = []

    def body(model, x, y, index):
        if index == 8:
            expected.append(plain(model, X, Y).item())
            for weight in model.parameters():
                weight.data *= 0.3
        plain(model, x, y).backward()

    tracker = run(body, 16)
    assert tracker.records[1]["probe/loss"] == pytest.approx(expected[0])
    assert "the loop moved them far" in " ".join(str(tracker.summary()).split())[:200]


def test_huge_rows_that_only_a_later_pool_holds_mark_the_earlier_records():
    torch.manual_seed(0)
    x, model = torch.randn(40_000, 64), nn.Linear(64, 1, bias=False)

    def tracker(**options):
        rows = ConcatDataset([TensorDataset(x, x[:, 1:2])])
        return sgd.track(model, None, F.mse_loss, rows, batch_size=64, **options)

    with tracker(callbacks=[]) as first:
        sampled = torch.isin(x[:, 0], first.examples.batches[0].data[0][:, 0])
    x[(~sampled).nonzero()[:40, 0], 0] = 100

    def enlarges(context):
        return {"size": context.objective_on(context.step * len(x)).n}

    with tracker(callbacks=[enlarges]) as second:
        second.measure()
        with pytest.warns(RuntimeWarning, match="far larger values"):
            for second.step in (1, 2):
                second.measure()
    assert marked(second) == [True, False, False]
    expected = F.mse_loss(model(x), x[:, 1:2]).item()
    assert second.records[-1]["probe/loss"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("off", [STEPS - 30, STEPS])
def test_an_augmentation_that_the_loop_leaves_off_at_its_end_marks_the_closing_record(off):
    def prepare(batch):
        return batch[0], batch[1] + 3 * torch.randn_like(batch[1])

    def body(model, x, y, index):
        x, y = prepare((x, y)) if index < off else (x, y)
        F.mse_loss(model(x), y).backward()

    options = {"data": TensorDataset(X, X[:, :3]), "loss_fn": F.mse_loss, "prepare": prepare}
    with pytest.warns(RuntimeWarning, match="far lower") if off < STEPS else nullcontext():
        tracker = run(body, STEPS, every=[], **options)
    assert marked(tracker)[-1] == (off < STEPS)


def test_records_between_the_last_check_that_agreed_and_a_change_are_marked():
    def body(model, x, y, index):
        F.cross_entropy(model(x) / (2 if index >= 100 else 1), y).backward()

    with pytest.warns(RuntimeWarning, match="the loop has changed"):
        tracker = run(body, 116, every=list(range(100, 116, 2)))
    first, _, *changed = marked(tracker)  # Step 100 was as before, but may not have been checked.
    assert not first and changed == [True] * 8


def test_a_difference_that_ends_and_comes_back_marks_the_records_between():
    def body(model, x, y, index):
        F.cross_entropy(model(x), y).backward()
        if index < 12 or index >= 90:
            model[0].weight.grad.zero_()

    with pytest.warns(RuntimeWarning, match="one common factor"):
        assert all(marked(run(body, 112, every=16)))
