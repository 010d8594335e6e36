"""Loops whose steps are not all on the tracker's loss, or not at the weights that it sees."""

import random
import re
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import sgd_dynamics as sgd
from sgd_dynamics.tracker.loop_check import examination
from tests.curvature.models import Net
from tests.tracker.dense import EIGENVALUE, top_eigenvalue
from tests.tracker.loops import FEW, Jittered, X, Y, marked, plain, pooling, run
from tests.tracker.training import network, train


def skips(model, x, y, index):
    loss = plain(model, x, y)
    return "skip" if index % 11 == 10 else loss.backward()


def skips_after_backward(model, x, y, index):
    plain(model, x, y).backward()
    return "skip" if index % 11 == 10 else None


def zeroes_a_late_gradient(model, x, y, index):
    plain(model, x, y).backward()
    if index == 29:
        model.zero_grad(set_to_none=False)


def penalizes_now_and_then(model, x, y, index):
    output = model(x)
    (F.cross_entropy(output, y) + (output.square().mean() if index % 10 == 9 else 0)).backward()


def takes_turns(model, x, y, index):
    (plain(model, x, y) * (1, 3)[index % 2]).backward()


def sam(model, x, y, _):
    plain(model, x, y).backward()
    saved = [p.detach().clone() for p in model.parameters()]
    for p in model.parameters():
        p.data += 0.5 * p.grad
    model.zero_grad()
    plain(model, x, y).backward()
    for p, value in zip(model.parameters(), saved, strict=True):
        p.data.copy_(value)


def by_hand(change):
    def body(model, x, y, _):
        gradients = torch.autograd.grad(plain(model, x, y), list(model.parameters()))
        for p, gradient in zip(model.parameters(), gradients, strict=True):
            p.grad = change(gradient)

    return body


def afterwards(change):
    def body(model, x, y, _):
        plain(model, x, y).backward()
        change(model[0].weight)

    return body


def keeps_to_a_part(model, x, y, _):
    rows = torch.randperm(128)[:16]
    F.cross_entropy(model(X[rows]), Y[rows]).backward()


def never_clears(model, x, y, _):
    for p in model.parameters():
        p.grad = getattr(p, "kept", None)
    plain(model, x, y).backward()
    for p in model.parameters():
        p.kept = p.grad


def picks_a_path(model, x, y, _):
    model.path = random.randrange(3)
    plain(model, x, y).backward()


class Weighted:
    """It weighs the examples of whichever batch the loop has last told it of."""

    weights = torch.ones(16)

    def __call__(self, output, y):
        return F.cross_entropy(output, y, reduction="none") @ self.weights / 16

    def body(self, model, x, y, _):
        self.weights = x[:, 0].exp()
        self(model(x), y).backward()


def with_paths():
    model = Net(lambda m, x: m.body((torch.tanh, F.silu, F.softplus)[m.path](x)), body=network())
    model.path = 0
    return model


START = network()


def stays_near_the_start(model, x, y, _):
    pairs = zip(model.parameters(), START.parameters(), strict=True)
    (plain(model, x, y) + 0.02 * sum((a - b.detach()).square().sum() for a, b in pairs)).backward()


def weighs_rare_examples(model, x, y, _):
    weights = 1 + 19 * (x[:, 0] == X[:, 0].max())
    (F.cross_entropy(model(x), y, reduction="none") * weights).mean().backward()


def clamps_outliers(model, x, y, _):
    plain(model, x.clamp(max=X.flatten().topk(2).values[1]), y).backward()


def normalizes(model, x, y, _):
    plain(model, x, y).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    for p in model.parameters():
        p.grad /= norm


def favours_some(model, x, y, _):
    rows = torch.multinomial(1 + 9.0 * (torch.arange(256) < 25), 16, True)
    plain(model, X[rows], Y[rows]).backward()


def smooths(model, x, y, _):
    F.cross_entropy(model(x), y, label_smoothing=0.1).backward()


def rescales_between(model, x, y, _):
    plain(model, x, y).backward()
    return lambda: [p.grad.mul_(100) for p in list(model.parameters())[2:]]


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        (skips, {}, "leaves them out"),
        (skips_after_backward, {}, "leaves them out"),
        (zeroes_a_late_gradient, {}, "leaves them out"),
        (penalizes_now_and_then, {}, "On some batches"),
        (takes_turns, {}, "Some steps differ"),
        (lambda m, x, y, i: takes_turns(m, x, y, i // 3), {}, "Some steps differ"),
        (keeps_to_a_part, {}, "a part of the data"),
        (never_clears, {}, "zero_grad"),
        (picks_a_path, {"model": with_paths()}, "anew for each batch"),
        ((weighted := Weighted()).body, {"loss_fn": weighted}, "anew for each batch"),
        (stays_near_the_start, {}, "starts from zero"),
        (
            lambda m, x, y, _: plain(m, x[:, :2], y).backward(),
            {"model": pooling(), "data": TensorDataset(torch.stack([X, -X, X.flip(1)], 1), Y)},
            r"rows of shape \(2, 4\)",
        ),
        (
            lambda m, x, y, _: plain(m, x.clamp(-1.5, 1.5) + x.sin() / 9, y).backward(),
            {},
            "nothing random",
        ),
        (
            lambda m, x, y, _: (plain(m.forward, x, y) + m[0](x).abs().mean()).backward(),
            {},
            "nothing random",
        ),
        (weighs_rare_examples, {}, "On some batches"),
        (clamps_outliers, {}, "some inputs"),
        (normalizes, {}, "a factor that varies"),
        (favours_some, {}, "a part of the data"),
        (smooths, {"data": Jittered(X, Y)}, "mixup does not explain"),
        (sam, {}, "other weights"),
        (by_hand(torch.sign), {}, "without backward"),
        (afterwards(lambda p: p.grad.neg_()), {}, "common factor"),
        (afterwards(lambda p: setattr(p, "grad", None)), {}, "common factor"),
        (rescales_between, {"split": True}, "common factor"),
    ],
)
def test_steps_on_something_else_mark_every_record(body, options, message):
    with pytest.warns(RuntimeWarning) as caught:
        assert all(marked(run(body, 36, **options)))
    assert any(re.search(message, str(warning.message)) for warning in caught)


def test_another_loss_is_refused_when_only_part_of_the_batch_can_be_looked_up(monkeypatch):
    monkeypatch.setattr(examination, "LOOKUP", 6)
    with pytest.raises(ValueError, match="another loss term"):
        run(smooths, 1, **FEW)


def test_a_later_loss_is_marked_though_the_batch_cannot_be_looked_up(monkeypatch):
    def smooths_later(model, x, y, index):
        F.cross_entropy(model(x), y, label_smoothing=0.2 * (index > 10)).backward()

    monkeypatch.setattr(examination, "LOOKUP", 1)
    with pytest.warns(RuntimeWarning, match="By step 1. the loop has changed"):
        assert marked(run(smooths_later, examples=64)) == [False, False, True, True]


def test_another_argument_is_marked():
    model = Net(lambda m, x, gain=1: gain * m.body(x), body=network())
    with pytest.warns(RuntimeWarning, match=r"other arguments \(1.3\)"):
        tracker = run(lambda m, x, y, _: F.cross_entropy(m(x, 1.3), y).backward(), model=model)
    assert all(marked(tracker))


@pytest.mark.parametrize("restored", [False, True])
def test_a_closing_record_of_other_weights_is_marked(restored):
    model, batches = network(), DataLoader(TensorDataset(X, Y), 64)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracker = sgd.track(model, optimizer, F.cross_entropy, batches, callbacks=[], every=[])
    with warnings.catch_warnings(action="ignore"), tracker:
        train(model, optimizer, batches, epochs=8)
        model.load_state_dict((network() if restored else model).state_dict())
    assert marked(tracker) == [False, restored]


def test_weights_are_measured_after_the_loop_has_projected_them():
    model, expected = network(), {}
    optimizer = torch.optim.SGD(model.parameters(), 2.0)
    options = {"callbacks": EIGENVALUE, "every": 4, "loggers": [(logged := []).append]}
    with sgd.track(model, optimizer, F.cross_entropy, (X, Y), **options) as tracker:
        for step in range(1, 13):
            train(model, optimizer, [(X, Y)])
            for p in model.parameters():
                p.data.clamp_(-0.5, 0.5)
            if step % 4 == 0:
                expected[step] = top_eigenvalue(model, lambda m, batch: plain(m, *batch), [(X, Y)])
    for records in (tracker.records, logged):
        found = {record["step"]: record["hessian/lambda_1"] for record in records if record["step"]}
        assert found == pytest.approx(expected, rel=2e-3)


def test_batch_norm_is_measured_on_the_pieces_that_the_loop_cuts():
    def in_pieces(model, x, y, _):
        for piece in zip(x.chunk(4), y.chunk(4), strict=True):
            (plain(model, *piece) / 4).backward()

    tracker = run(in_pieces, 4, network(torch.nn.BatchNorm1d(5)))
    assert (tracker.examples.batch_size, tracker.run.setting.batch_size) == (4, 16)
    assert not tracker.run.doubts


def test_steps_that_are_mostly_undone_give_no_ratio_to_rely_on():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    tracker = sgd.track(model, optimizer, F.cross_entropy, (X, Y), every=4)
    with pytest.warns(RuntimeWarning, match="undoes them"), tracker:
        for _ in range(10):
            before = [p.detach().clone() for p in model.parameters()]
            train(model, optimizer, [(X, Y)])
            for p, old in zip(model.parameters(), before, strict=True):
                p.data.lerp_(old, 0.75)
    assert tracker.run.series("stability/converged")[1] == [0] * 4


def test_weights_that_share_their_memory_are_refused():
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 4))
    model[1].weight.data = model[0].weight.data.t()
    with pytest.raises(ValueError, match="in the same memory"):
        run(None, 0, model)


def test_gradients_that_are_set_by_hand_have_their_factor():
    tracker = run(by_hand(lambda gradient: 4 * gradient), 1, callbacks=EIGENVALUE, examples=None)
    expected = 4 * top_eigenvalue(network(), lambda m, batch: plain(m, *batch), [(X, Y)])
    assert tracker.records[0]["hessian/lambda_1"] == pytest.approx(expected, rel=2e-3)


def stale():
    kept = []

    def body(model, x, y, _):
        kept.append(torch.autograd.grad(plain(model, x, y), list(model.parameters())))
        for p, gradient in zip(model.parameters(), kept[-2:][0], strict=True):
            p.grad = gradient.clone()

    return body


def test_gradients_that_are_set_a_step_late_are_marked():
    with pytest.warns(RuntimeWarning, match="without backward"):
        assert all(marked(run(stale(), 8)))


def sets_a_path_for_each_batch(model, x, y, _):
    for path in range(2):
        model.path, rows = path, torch.randperm(256)[:16]
        x, y = X[rows], Y[rows]
        (plain(model, x, y) / 2).backward()


def test_a_path_that_is_set_for_each_accumulated_batch_is_marked():
    with pytest.warns(RuntimeWarning, match="anew for each batch"):
        assert all(marked(run(sets_a_path_for_each_batch, 8, with_paths())))


def test_a_constant_in_the_loops_loss_is_said_to_be_left_out():
    tracker = run(lambda m, x, y, _: (plain(m, x, y) - 0.5).backward(), 4)
    assert "by a constant" in str(tracker.summary()).splitlines()[0] and not tracker.run.doubts


def test_a_refusal_that_the_loop_catches_is_told_on_closing():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracker = sgd.track(model, optimizer, F.cross_entropy, (X, Y), callbacks=[])
    with pytest.warns(RuntimeWarning, match="Nothing was measured.*prepare="), tracker:
        with pytest.raises(ValueError, match="prepare="):
            train(model, optimizer, [(9 * X, Y)])
        train(model, optimizer, [(9 * X, Y)])


@pytest.mark.parametrize("copied", [False, True])
def test_an_anchor_that_moves_with_the_weights_gives_no_converged_value(copied):
    model = network()
    anchor = model[0].weight.detach().clone() if copied else model[0].weight.detach()

    def loss_fn(output, y):
        return F.cross_entropy(output, y) + (model[0].weight - anchor).square().sum()

    with warnings.catch_warnings(action="ignore"):
        assert sgd.Hessian(sgd.Objective(model, loss_fn, (X, Y))).top(1).converged == copied


def test_a_loss_that_samples_from_its_outputs_gives_no_converged_value():
    def reinforce(output, y):
        policy = torch.distributions.Categorical(logits=output)
        return -(policy.log_prob(action := policy.sample()) * (action == y)).mean()

    with pytest.warns(match="REINFORCE"):
        assert not sgd.Hessian(sgd.Objective(network(), reinforce, (X, Y))).top(1).converged


def test_a_pull_towards_the_start_is_found_at_a_low_rate():
    model, batches = network(), DataLoader(TensorDataset(X, Y), 16, shuffle=True)
    start = [weight.detach().clone() for weight in model.parameters()]

    def loss(output, y):
        pairs = zip(model.parameters(), start, strict=True)
        return F.cross_entropy(output, y) + sum((a - b).square().sum() for a, b in pairs) / 4

    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    with (
        pytest.warns(RuntimeWarning, match="starts from zero"),
        sgd.track(model, optimizer, F.cross_entropy, batches, callbacks=[], every=16) as tracker,
    ):
        train(model, optimizer, batches, 3, loss)
    assert all(marked(tracker))


@pytest.mark.parametrize(("share", "shuffle"), [(1, False), (0.01, False), (1, True)])
def test_a_state_that_each_batch_leaves_to_the_next_is_marked(share, shuffle):
    def forward(m, x):
        hidden = m.body(x) + share * getattr(m, "state", 0)
        m.state = 0.8 * hidden.detach()
        return hidden

    model, batches = Net(forward, body=network()), DataLoader(TensorDataset(X, Y), 16, shuffle)
    optimizer, carried = torch.optim.SGD(model.parameters(), 0.05), share == 1 and not shuffle
    with (
        pytest.warns(RuntimeWarning, match="carries a state") if carried else nullcontext(),
        sgd.track(model, optimizer, F.cross_entropy, batches, callbacks=[], every=8) as tracker,
    ):
        train(model, optimizer, batches)
    assert marked(tracker) == [carried] * 3


def test_the_first_record_has_the_running_statistics_that_the_first_step_found():
    def forward(m, x):
        m.variance.lerp_(x.var(0), 0.1)
        return m.body(x / m.variance.sqrt())

    model, batch = Net(forward, body=network()), (5 * X[:64], Y[:64])
    model.register_buffer("variance", torch.ones(4))
    expected = top_eigenvalue(model, lambda m, b: plain(m, *b), [batch])
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with sgd.track(model, optimizer, F.cross_entropy, [batch], callbacks=EIGENVALUE) as tracker:
        train(model, optimizer, [batch])
    assert tracker.records[0]["hessian/lambda_1"] == pytest.approx(expected, rel=2e-3)
    assert torch.allclose(model.variance, 0.9 + 0.1 * batch[0].var(0))


def test_flooding_is_told_before_the_loss_has_reached_its_level():
    tracker = run(lambda m, x, y, _: ((plain(m, x, y) - 0.1).abs() + 0.1).backward(), 8)
    assert "further penalty or hinge" in " ".join(str(tracker.summary()).split())


def test_a_penalty_that_returns_after_several_epochs_marks_the_records_between():
    def body(model, x, y, index):
        penalty = model[0].weight.square().sum() if index % 64 == 63 else 0
        (plain(model, x, y) + penalty).backward()

    with pytest.warns(RuntimeWarning, match="another loss term"):
        assert marked(run(body, 240, every=[64, 120, 176]))[1:] == [True] * 4


class Penalized(torch.nn.Module):
    weight = 0.0

    def forward(self, output, y):
        return F.cross_entropy(output, y) + self.weight * output.square().mean()


def setting(loss_fn, value_at, name="weight"):
    def body(model, x, y, index):
        setattr(loss_fn, name, value_at(index))
        loss_fn(model(x), y).backward()

    return body


@pytest.mark.parametrize(
    "value_at",
    [
        lambda index: float(index % 16 == 14),
        lambda index: random.choice([0.0, 1.0, 2.0]) * (index > 32),
    ],
)
def test_a_switch_that_is_rare_or_starts_late_is_found(value_at):
    loss_fn = Penalized()
    with pytest.warns(RuntimeWarning, match="sets something anew"):
        tracker = run(setting(loss_fn, value_at), steps=64, loss_fn=loss_fn, every=16)
    assert all(marked(tracker))


@pytest.mark.parametrize(
    ("name", "value_at"),
    [
        ("weight", lambda index: min(index % 16 / 8, 1.0)),  # a schedule in cycles
        ("weight", lambda index: 1 - abs(index - 32) / 32),
        ("weight", lambda index: float(index == 20)),
        ("unused", lambda index: [index % 2] if index % 3 else np.float32(1)),
    ],
)
def test_a_setting_that_returns_slowly_or_to_no_effect_is_no_switch(name, value_at):
    loss_fn = Penalized()
    tracker = run(setting(loss_fn, value_at, name), steps=64, loss_fn=loss_fn, every=16)
    assert not any(marked(tracker))


class OwnNoise(torch.nn.Module):
    def __init__(self, with_mean):
        super().__init__()
        self.body, self.with_mean, self.generator = network(), with_mean, torch.Generator()

    def forward(self, x):
        mean = self.body(x)
        noisy = mean + torch.randn(mean.shape, generator=self.generator)
        return (noisy, mean) if self.with_mean else (noisy,)


@pytest.mark.parametrize("penalty", [0.0, 0.5])
@pytest.mark.parametrize("with_mean", [False, True])
def test_a_models_own_generator_does_not_hide_a_missing_term(with_mean, penalty):
    def loss_fn(outputs, y):
        return F.cross_entropy(outputs[0], y)

    def body(model, x, y, _):
        outputs = model(x)
        (loss_fn(outputs, y) + penalty * (outputs[-1] - 1).square().mean()).backward()

    options = {"steps": 8, "model": OwnNoise(with_mean), "loss_fn": loss_fn}
    if not penalty:
        assert not any(marked(run(body, **options)))
    elif with_mean:
        with pytest.warns(RuntimeWarning, match="with every term"):
            assert all(marked(run(body, **options)))
    else:
        with pytest.raises(ValueError, match="another loss term"):
            run(body, **options)


@pytest.mark.parametrize("forked", [False, True])
def test_an_evaluation_that_sets_the_seed_makes_the_loop_repeat_its_noise(forked):
    def body(model, x, y, index):
        plain(model, x, y).backward()
        if index % 16 == 15:
            with torch.random.fork_rng(enabled=forked):
                torch.manual_seed(1)

    with nullcontext() if forked else pytest.warns(RuntimeWarning, match="sets the seed"):
        tracker = run(body, steps=40, data=Jittered(X, Y))
    assert set(marked(tracker)) == {not forked}


@pytest.mark.parametrize("size", [8, 1])
def test_a_loop_with_several_calls_for_one_backward_is_told_that_little_was_checked(size):
    def body(model, x, y, _):
        F.cross_entropy(torch.cat([model(rows) for rows in x.split(size)]) / 1.5, y).backward()

    assert "several times for one backward()" in run(body, 4).run.notes[0]
