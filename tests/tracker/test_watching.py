"""Every step's rate, gradient norm, clipping and loss; spikes; the order; the staircase."""

import io
import math
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset

import sgd_dynamics as sgd
from sgd_dynamics.tracker.sketches import folded
from sgd_dynamics.tracker.watch.rows import Step, ends_window
from sgd_dynamics.tracker.watch.spikes import SpikeFinder
from sgd_dynamics.tracker.watch.staircase import Staircase
from tests.tracker.training import dataset, network, steps, train

DATA = dataset(256)
BATCHES = list(DataLoader(DATA, 32))


@pytest.mark.parametrize("scaled", [False, True])
def test_rows_hold_what_the_loop_did(scaled):
    model, scaler = network(), torch.amp.GradScaler("cpu", enabled=scaled)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    seen = []
    with sgd.track(model, optimizer, F.cross_entropy, BATCHES, callbacks=[]) as tracker:
        for step in range(20):
            optimizer.param_groups[0]["lr"] = lr = 0.1 + 0.01 * (step % 7)
            optimizer.zero_grad()
            losses = [F.cross_entropy(model(x), y) / 2 for x, y in BATCHES[step % 7 :][:2]]
            for loss in losses:
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.4).item()
            scaler.step(optimizer)
            scaler.update()
            seen.append([lr, sum(losses).item(), norm, min(1, 0.4 / norm)])
    assert 0 < sum(row[3] < 1 for row in seen) < 20
    assert [row["step"] for row in tracker.run.watched] == [8, 16, 20]
    for row, window in zip(tracker.run.watched, torch.tensor(seen).split(8), strict=True):
        lr, loss, norm, clip = window.T
        expected = {
            "count": len(window),
            "lr_min": lr.min(),
            "lr_max": lr.max(),
            "loss": loss.mean(),
            "loss_max": loss.max(),
            "gradient_norm": norm.mean(),
            "gradient_norm_max": norm.max(),
            "clip_factor": clip.mean(),
            "clipped": (clip < 1).float().mean(),
        }
        found = {key: row[f"steps/{key}"] for key in expected}
        assert found == pytest.approx({key: float(value) for key, value in expected.items()}, 1e-4)


def test_the_criteria_allow_for_clipping():
    x, model = DATA.tensors[0], nn.Linear(4, 1, bias=False)
    y, optimizer, factors = 30 * x[:, :1], torch.optim.SGD(model.parameters(), 3.0), []
    with sgd.track(model, optimizer, F.mse_loss, (x, y)) as tracker:
        for _ in range(8):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            factors.append(0.01 / nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
            optimizer.step()
    top = torch.linalg.eigvalsh(2 * x.double().T @ x.double() / len(x))[-1].item()
    expected = [3.0 * factor * top / 2 for factor in (factors[0], sum(factors) / 8)]
    assert tracker.run.series("stability/ratio")[1] == pytest.approx(expected, rel=5e-3)


def test_a_loop_without_backward_can_hand_its_loss_over():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with sgd.track(model, optimizer, F.cross_entropy, BATCHES, callbacks=[]) as tracker:
        loss = F.cross_entropy(model(BATCHES[0][0]), BATCHES[0][1])
        weights = list(model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient
        tracker.observe(loss)
        optimizer.step()
    assert tracker.run.watched[0]["steps/loss"] == pytest.approx(loss.item())


def test_rows_grow_with_the_logarithm_of_the_steps():
    assert sum(map(ends_window, range(1, 2**17 + 1))) == 64 + 8 * 32


class Spiking:
    """Five steps at a rate that is far too high, from step 61."""

    def __init__(self, **options):
        self.model = network()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.3)
        callbacks = [sgd.callbacks.HessianEigenvalues(k=1), sgd.callbacks.StepProbe()]
        options = {"callbacks": callbacks, **options}
        self.tracker = sgd.track(self.model, self.optimizer, F.cross_entropy, BATCHES, **options)
        self.parts, self.losses = (self.model, self.optimizer, self.tracker), {}

    def train_to(self, last):
        for step in range(self.tracker.step + 1, last + 1):
            self.optimizer.param_groups[0]["lr"] = 5.0 if 61 <= step <= 65 else 0.3
            x, y = BATCHES[step % 8]
            self.losses[step] = F.cross_entropy(self.model(x), y).item()
            train(self.model, self.optimizer, [(x, y)])
        return self


def test_the_verdict_names_the_step_at_which_the_loss_overflowed():
    torch.manual_seed(0)
    model, losses = nn.Linear(2, 1), []
    x, y = torch.randn(8, 2), torch.randn(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 30.0)
    with sgd.track(model, optimizer, F.mse_loss, [(x, y)], callbacks=[]) as tracker:
        for _ in range(24):
            losses.append(F.mse_loss(model(x), y).item())
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    step = 1 + sum(map(math.isfinite, losses))
    assert step % 8 > 1 and f"DIVERGED: at step {step} " in str(tracker.summary())


def test_a_spike_becomes_an_event_and_causes_a_measurement(tmp_path):
    job = Spiking(every=1000, log_dir=tmp_path).train_to(160)
    job.tracker.close()
    run = sgd.load_run(tmp_path)
    (spike,) = run.spikes
    assert spike.quantity == "loss" and 62 <= spike.step <= 64
    assert (spike.lr_before, spike.lr_peak, run.rates()) == (0.3, 5.0, (0.3, 5.0))
    assert spike.peak == pytest.approx(max(job.losses.values()))
    assert job.losses[spike.recovered] < 1.5 * spike.before < job.losses[66]
    assert len(run.records) == 3 and 63 <= run.records[1]["step"] <= 73
    assert "spike" in str(run.summary()).lower()
    listed = Spiking(every=[100]).train_to(120).tracker
    assert steps(listed) == [0, 100] and len(listed.run.spikes) == 1


@pytest.mark.parametrize("saved_at", [25, 64, 67])
def test_watching_resumes_exactly(saved_at):
    unbroken, file = Spiking().train_to(100).tracker, io.BytesIO()
    torch.save([part.state_dict() for part in Spiking().train_to(saved_at).parts], file)
    resumed = Spiking()
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for part, state in zip(resumed.parts, states, strict=True):
        part.load_state_dict(state)
    assert resumed.train_to(100).tracker.run == unbroken.run


@pytest.mark.parametrize(("n", "found"), [(241, 0), (248, 1)])
def test_an_odd_example_is_no_spike_in_an_epochs_short_last_batch(n, found):
    x, y = DATA.tensors[0][:n], torch.ones(n, 1)
    y[240:] = 30
    model, batches = nn.Linear(4, 1), DataLoader(TensorDataset(x, y), 8)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with sgd.track(model, optimizer, F.mse_loss, batches, callbacks=[]) as tracker:
        train(model, optimizer, batches, loss_fn=F.mse_loss)
    assert len(tracker.run.spikes) == found


def spikes_in(losses):
    """None stands for an epoch's short last batch, which the finder is not shown."""
    finder, spikes = SpikeFinder(), []
    for step, loss in enumerate(losses, 1):
        if loss is not None:
            finder.see(Step(step, 0.1, loss, math.nan, 1.0), spikes)
    return spikes


@given(st.integers(0, 1000), st.floats(0.01, 0.5))
def test_the_scatter_of_a_falling_loss_is_no_spike(seed, scatter):
    noise = torch.randn(300, generator=torch.Generator().manual_seed(seed))
    losses = (0.2 + 2 * torch.linspace(0, -6, 300).exp()) * (scatter * noise).exp()
    assert spikes_in(losses.tolist()) == []


def test_a_few_low_batches_in_a_long_rise_are_no_recovery():
    usual = [0.3 + 0.15 * (-1) ** step for step in range(100)]
    after = [0.55 if 60 <= step < 64 else 0.9 for step in range(100)]
    (spike,) = spikes_in([*usual, 200, *after])
    assert spike.recovered is None


def test_a_spike_in_a_fast_fall_is_measured_from_just_before_it():
    falling = [3 - 0.05 * step for step in range(40)]
    (spike,) = spikes_in([*falling, 9, 5, *[1.6] * 8, *[1.0] * 8])
    assert spike.before == pytest.approx(1.1) and spike.recovered == 51


def test_one_high_loss_is_a_spike_just_after_a_short_batch_even_if_it_recurs():
    calm = [0.2, 0.26] * 4
    epochs = [[*calm, None], [0.5, *calm, None], *[[*calm, None]] * 3, [0.7, *calm]]
    losses = [loss for epoch in epochs for loss in epoch]
    assert [spike.step for spike in spikes_in(losses)] == [losses.index(0.7) + 1]
    assert not spikes_in([loss or 0.2 for loss in losses])


@pytest.mark.parametrize(("rate", "found"), [(0.1, []), (4.0, [50])])
def test_one_high_loss_is_a_spike_just_after_a_leap_in_the_rate(rate, found):
    finder, spikes = SpikeFinder(), []
    for step in range(1, 70):
        loss = 4.3 if step == 50 else 2.5 + 0.5 * (step % 2)
        finder.see(Step(step, rate if 47 <= step < 52 else 0.1, loss, math.nan, 1.0), spikes)
    assert [spike.step for spike in spikes] == found


def test_a_steady_warm_up_does_not_look_like_a_leap_across_an_earlier_spike():
    finder, spikes = SpikeFinder(), []
    for step, loss in enumerate([1] * 40 + [9] * 16 + [1] * 6 + [9] * 2, 1):
        finder.see(Step(step, step / 100, loss, math.nan, 1.0), spikes)
    assert [spike.step for spike in spikes] == [41, 63]
    assert spikes[1].lr_before > 0.5


def test_a_steep_first_fall_hides_no_later_spike():
    (spike,) = spikes_in([0.126, *(0.09 - 0.001 * step for step in range(32)), 0.138, *[0.05] * 8])
    assert (spike.step, spike.recovered) == (34, 35)


def test_a_gradients_spike_in_which_a_scattered_loss_doubles_is_the_losss():
    finder, spikes = SpikeFinder(), []
    for step in range(1, 100):
        loss = {60: 1.0, 61: 4.0}.get(step, 1 + 0.5 * (step % 2))
        finder.see(Step(step, 0.1, loss, 30.0 if step in (60, 61) else 1.0, 1.0), spikes)
    assert [(one.quantity, one.peak, one.recovered) for one in spikes] == [("loss", 4.0, 62)]


def test_a_rise_that_lasts_has_not_recovered_and_one_bad_batch_has():
    wiggle = [1 + 0.01 * (step % 3) for step in range(400)]
    (lasting,) = spikes_in([loss + 2 * (step >= 100) for step, loss in enumerate(wiggle, 1)])
    assert (lasting.step, lasting.peak, lasting.recovered) == (100, 3.02, None)
    (single,) = spikes_in([loss + 2 * (step == 100) for step, loss in enumerate(wiggle, 1)])
    assert (single.step, single.recovered) == (100, 101)


@pytest.mark.parametrize(("loss", "rise", "found"), [(1, 5, 0), (1, 20, 1), (math.nan, 5, 1)])
def test_the_gradient_norm_alone_must_rise_further_if_the_loss_is_calm(loss, rise, found):
    finder, spikes = SpikeFinder(), []
    for step in range(1, 80):
        norm = (1 + 0.1 * (step % 3)) * (rise if step in (50, 51) else 1)
        finder.see(Step(step, 0.1, loss, norm, 1.0), spikes)
    assert [(spike.step, spike.quantity) for spike in spikes] == [(50, "gradient norm")] * found


def clusters(n=1280):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(n) * 5 // n
    centres = torch.randn(5, 12, generator=generator)
    return TensorDataset(centres[labels] + 2 * torch.randn(n, 12, generator=generator), labels)


class Unannounced(Sampler):
    """A full shuffle that the tracker cannot tell by its sampler."""

    def __init__(self, n):
        self.n = n

    def __len__(self):
        return self.n

    def __iter__(self):
        return iter(torch.randperm(self.n).tolist())


@pytest.mark.parametrize(
    ("shuffle", "lr", "momentum"),
    [(False, 0.05, 0), (False, 0.01, 0.9), (True, 0.01, 0), (True, 0.05, 0.9), (True, 3.0, 0)],
)
def test_only_a_sorted_order_is_called_badly_mixed(shuffle, lr, momentum):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 5))
    batches = DataLoader(clusters(), 32, sampler=Unannounced(1280) if shuffle else None)
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum)
    with sgd.track(model, optimizer, F.cross_entropy, batches, callbacks=[]) as tracker:
        train(model, optimizer, batches, epochs=4)
    assert ("audit_order" in str(tracker.summary())) == (not shuffle)


def test_digits_sorted_by_class_are_noticed_with_the_default_options():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    data = TensorDataset((x - x.mean(0)).float()[y.argsort()] / 8, y[y.argsort()])
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(64, 24), nn.Tanh(), nn.Linear(24, 10))
    batches, optimizer = DataLoader(data, 64), torch.optim.SGD(model.parameters(), 0.1)
    with sgd.track(model, optimizer, F.cross_entropy, batches) as tracker:
        train(model, optimizer, batches, epochs=10)
    verdict = str(tracker.summary())
    assert verdict.startswith("BADLY MIXED") and "Nothing here needs action" not in verdict


def watched_order(batches, loss_fn=F.cross_entropy, change=lambda x: x, **options):
    """Five steps of a linear model that starts at zero."""
    model = nn.Linear(12, 5, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    callbacks = [sgd.callbacks.CovarianceSpectrum(k=1)]
    with sgd.track(model, optimizer, loss_fn, batches, callbacks=callbacks, **options) as tracker:
        five = ((change(x), y) for x, y in islice(batches, 5))
        train(model, optimizer, five, loss_fn=loss_fn)
    return tracker.run


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_one_batch_of_one_class_is_enough_and_its_ratio_has_the_closed_form(reduction):
    x, y = clusters(160).tensors
    x = x + 10 * F.one_hot(y, 12)  # The classes lie far apart.
    gradients = ((0.2 - F.one_hot(y))[:, :, None] * x[:, None]).flatten(1).double()
    centred = gradients - gradients.mean(0)
    expected = centred[:32].mean(0).square().sum() / (centred.square().sum(1).mean() / 32)
    run = watched_order(
        DataLoader(TensorDataset(x, y), 32), nn.CrossEntropyLoss(reduction=reduction)
    )
    # The measured gradient is allowed the noise of its own examples, 32/160 of a batch's.
    assert run.series("order/noise_ratio")[1] == pytest.approx([expected.item() / 1.2], 1e-3)
    assert "order" in run.alerts


def test_one_augmentation_for_a_whole_batch_is_no_bad_order():
    torch.manual_seed(0)
    batches = DataLoader(clusters(), 256, sampler=Unannounced(1280))
    run = watched_order(batches, change=lambda x: x * (torch.rand(12) < 0.5) * 1.5)
    assert run.series("order/noise_ratio")[1] and "order" not in run.alerts


def test_a_look_that_an_earlier_release_began_is_carried_on():
    job = Spiking().train_to(26)
    state = job.tracker.state_dict()
    kept = ("names", "sketches", "noise", "allowance", "next_step", "count", "total")
    state["watch"]["mixing"] = {key: state["watch"]["mixing"][key] for key in kept}
    del state["follow_ups"], state["check"]["pattern"]
    resumed = Spiking()
    resumed.model.load_state_dict(job.model.state_dict())
    resumed.tracker.load_state_dict(state)
    ratios = [one.train_to(40).tracker.run.series("order/noise_ratio") for one in (job, resumed)]
    assert ratios[0] == ratios[1] and ratios[0][0][-1] == 32


def test_folding_keeps_the_norm_of_a_few_rows_of_an_embedding():
    gradient = torch.zeros(5000, 64)
    gradient[[3, 1700, 4999]] = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    length = folded([torch.ones(7), gradient]).square().sum().item()
    assert length == pytest.approx(7 + gradient.square().sum().item(), rel=0.05)


@pytest.mark.parametrize(
    ("scheme", "remembers"), [(sgd.RandomReshuffle, True), (sgd.SingleShuffle, False)]
)
def test_the_staircase_is_memory_under_reshuffling_only(scheme, remembers):
    """Each example has a weight of its own, which a visit moves half way and the others decay."""
    torch.manual_seed(0)
    data = TensorDataset(torch.arange(800), torch.randn(800, 8).sign())
    model, batches = nn.Embedding(800, 8), DataLoader(data, 8, sampler=scheme(data))
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 16.0, weight_decay=0.001)
    running = []

    def loss_fn(output, target):
        running.append((loss := F.mse_loss(output, target)).item())
        return loss

    with sgd.track(model, optimizer, F.mse_loss, batches, callbacks=[]) as tracker:
        train(model, optimizer, batches, epochs=5, loss_fn=loss_fn)
    by_tenth = torch.tensor(running).view(5, 10, 10).mean(2)
    expected = (by_tenth[:-1, -1] - by_tenth[1:, 0]).mean().item()
    drop, memory = (
        tracker.run.series(f"staircase/{key}")[1][-1] for key in ("running_drop", "memory")
    )
    assert drop == pytest.approx(expected, rel=1e-4)
    # On all the examples the loss has no step, so the whole drop is memory.
    assert abs(memory - drop) < 2 * tracker.run.series("staircase/memory_stderr")[1][-1]
    assert ("memory of recently seen" in str(tracker.summary().verdict.details)) == remembers


@pytest.mark.parametrize(("k", "told"), [(29, False), (290, True)])
def test_a_staircase_needs_more_evidence_where_few_losses_show_the_scatter(k, told):
    sums = {"running_drop": [4.0, 4.0], "fixed_drop": [0.0, 0.0], "memory": [4.0, 4.0]}
    four_standard_errors = Staircase(count=4, sums=sums, noise=1.0)
    assert bool(four_standard_errors.alert(k)) == told
