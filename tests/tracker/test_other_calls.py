"""Loops whose steps are not all on the tracker's loss and data, and loops that only look so."""

import itertools
import math
import random
import re
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

import sgd_dynamics as sgd
from sgd_dynamics.tracker.loop_check import examination
from tests.curvature.models import Net
from tests.tracker.dense import EIGENVALUE, top_eigenvalue
from tests.tracker.training import dataset, network, train

X, Y = dataset(256).tensors
OTHER_X, OTHER_Y = 2 * X.flip(1) + 1, Y.roll(1)
FEW = {"examples": 32}  # A batch of 16 then holds two of the measured examples.


def plain(model, x, y):
    return F.cross_entropy(model(x), y)


def run(body, steps=24, model=None, data=None, split=False, loss_fn=F.cross_entropy, **options):
    """`body(model, x, y, index)` makes the gradients, or returns "skip", or a function to call
    between two optimizers."""
    torch.manual_seed(0)
    random.seed(0)
    model = model or network()
    batches = DataLoader(data or TensorDataset(X, Y), 16, shuffle=True)
    weights = list(model.parameters())
    first, *second = [
        torch.optim.SGD(p, 0.05) for p in ([weights[:2], weights[2:]] * split or [weights])
    ]
    options = {"callbacks": [], "every": 8, **options}
    with sgd.track(model, [first, *second], loss_fn, batches, **options) as tracker:
        stream = (batch for _ in range(steps) for batch in batches)
        for index in range(steps):
            model.zero_grad()
            if (result := body(model, *next(stream), index)) != "skip":
                first.step()
                for optimizer in second:
                    result()
                    optimizer.step()
    return tracker


def marked(tracker):
    return [bool(record.get("loop/differs")) for record in tracker.records]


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


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.02 * torch.randn_like(x), y


START = network()


def stays_near_the_start(model, x, y, _):
    pairs = zip(model.parameters(), START.parameters(), strict=True)
    (plain(model, x, y) + 0.02 * sum((a - b.detach()).square().sum() for a, b in pairs)).backward()


def pooling():
    return Net(lambda m, x: m.body(x.sum(1)), body=network())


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


def logs_saliency(model, x, y, _):
    torch.autograd.grad(model(probe := x.clone().requires_grad_()).sum(), probe)
    plain(model, x, y).backward()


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


def replays(model, x, y, _):
    plain(model, x, y).backward()
    (0.5 * plain(model, OTHER_X[:16], OTHER_Y[:16])).backward()


def sums_tasks(model, x, y, _):
    sum(plain(model, *task) for task in [(x, y), (OTHER_X[:16], OTHER_Y[:16])]).backward()


def takes_the_hardest(model, x, y, _):
    with torch.no_grad():
        rows = F.cross_entropy(model(x), y, reduction="none").topk(8).indices
    x_hard, y_hard = x[rows], y[rows]
    plain(model, x_hard, y_hard).backward()


@pytest.mark.parametrize("options", [{}, FEW])
@pytest.mark.parametrize(
    ("body", "message"),
    [(replays, "replayed"), (sums_tasks, "replayed"), (takes_the_hardest, "some rows")],
)
def test_a_first_step_with_other_examples_is_refused(body, message, options):
    with pytest.raises(ValueError, match=message):
        run(body, 1, **options)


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


@pytest.mark.parametrize(("options", "steps"), [({}, 64), (FEW, 64), ({}, 30)])
def test_another_loader_is_marked(options, steps):
    other = itertools.cycle(DataLoader(TensorDataset(OTHER_X, OTHER_Y), 16))

    def moves_on(model, x, y, index):
        for old, new in zip((x, y), next(other), strict=True) if index >= 26 else ():
            old.copy_(new)  # The first loader's batch is in no variable any more.
        plain(model, x, y).backward()

    with pytest.warns(RuntimeWarning, match="not in the data that is measured"):
        marks = marked(run(moves_on, steps, **options))
    assert marks == [False] * 4 + [True] * (5 if steps == 64 else 1)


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


@pytest.mark.parametrize("kept", [250, 256])
def test_a_loader_over_a_little_less_data_is_marked(kept):
    model, data = network(), TensorDataset(X, Y)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracker = sgd.track(model, optimizer, F.cross_entropy, data, batch_size=25, callbacks=[])
    with warnings.catch_warnings(action="ignore"), tracker:
        train(model, optimizer, DataLoader(Subset(data, range(kept)), 25, shuffle=True))
    assert all(marked(tracker)) == any("over 250 examples" in d for d in tracker.run.doubts)
    assert any(marked(tracker)) == (kept < 256)


@pytest.mark.parametrize("normalized", [False, True])
def test_an_unshuffled_twin_of_the_loader_is_marked_where_batches_matter(normalized):
    model, data = network(*[torch.nn.BatchNorm1d(5)] * normalized), TensorDataset(X, Y)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracker = sgd.track(model, optimizer, F.cross_entropy, DataLoader(data, 32), callbacks=[])
    with warnings.catch_warnings(action="ignore"), tracker:
        train(model, optimizer, DataLoader(data, 32, shuffle=True))
    assert set(marked(tracker)) == {normalized}


def in_turns(data):
    parts = (DataLoader(Subset(data, rows), 8, True) for rows in (range(200), range(200, 256)))
    return (batch for pair in zip(*parts, strict=False) for batch in pair)


def weighted_draws(data):
    return DataLoader(data, 8, sampler=WeightedRandomSampler(torch.linspace(1, 2, 256), 64))


def some_twice(data):
    return (
        one for i, batch in enumerate(DataLoader(data, 8)) for one in [batch] * (1 + (i % 3 == 0))
    )


@pytest.mark.parametrize("batches_of", [in_turns, weighted_draws, some_twice])
def test_a_loop_that_draws_otherwise_than_was_passed_is_marked(batches_of):
    model, data = network(), TensorDataset(X, Y)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracker = sgd.track(model, optimizer, F.cross_entropy, data, batch_size=8, callbacks=[])
    with pytest.warns(RuntimeWarning), tracker:
        train(model, optimizer, batches_of(data))
    assert all(marked(tracker))


def test_a_row_that_is_dropped_once_between_checks_marks_the_run():
    def drops(model, x, y, index):
        plain(model, x[: 16 - (index == 57)], y[: 16 - (index == 57)]).backward()

    with pytest.warns(RuntimeWarning, match="drops some inputs"):
        assert all(marked(run(drops, 60, every=[])))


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


def test_a_chain_of_streams_without_lengths_is_read():
    class Part(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    batches = DataLoader(torch.utils.data.ChainDataset([Part(), Part()]), 64)
    with sgd.track(network(), None, F.cross_entropy, batches, callbacks=[]) as tracker:
        assert tracker.run.setting.n == 512


def test_inputs_that_are_permuted_later_are_marked():
    def permutes(model, x, y, index):
        plain(model, x.roll(int(index > 17), 1), y).backward()

    with pytest.warns(RuntimeWarning, match="now changes its inputs"):
        assert marked(run(permutes, 32)) == [False, False, False, True, True]


def test_missing_values_that_only_the_loop_fills_in_are_refused():
    data = TensorDataset(X.index_fill(0, torch.tensor(7), math.nan), Y)
    with pytest.raises(ValueError, match="missing values"):
        run(lambda m, x, y, _: plain(m, x.nan_to_num(), y).backward(), 1, data=data)


def test_steps_inside_backward_raise_no_alarm():
    model, batches = network(), DataLoader(TensorDataset(X, Y), 32)
    optimizers = {p: torch.optim.SGD([p], 0.1) for p in model.parameters()}
    for p in optimizers:
        p.register_post_accumulate_grad_hook(
            lambda p: optimizers[p].step() or optimizers[p].zero_grad()
        )
    with sgd.track(
        model, [*optimizers.values()], F.cross_entropy, batches, callbacks=[]
    ) as tracker:
        for batch in batches:
            plain(model, *batch).backward()
    assert tracker.step == 8 and not tracker.run.doubts


def test_noise_added_by_the_loop_is_said_to_be_left_out():
    tracker = run(lambda m, x, y, _: plain(m, x + 0.3 * torch.randn_like(x), y).backward())
    assert "seems to change its batches" in str(tracker.summary()) and not tracker.run.doubts


def test_a_change_of_the_inputs_that_forward_makes_too_is_none():
    def forward(model, batch):
        return model(batch[0].tanh()), batch[1]

    tracker = run(lambda m, x, y, _: plain(m, x.tanh(), y).backward(), forward=forward)
    assert tracker.run.notes == tracker.run.doubts == []


def test_gradients_that_are_set_by_hand_have_their_factor():
    tracker = run(by_hand(lambda gradient: 4 * gradient), 1, callbacks=EIGENVALUE, examples=None)
    expected = 4 * top_eigenvalue(network(), lambda m, batch: plain(m, *batch), [(X, Y)])
    assert tracker.records[0]["hessian/lambda_1"] == pytest.approx(expected, rel=2e-3)


def evaluates_carelessly(model, x, y, index):
    for start in (0, 16) if index % 5 == 4 else ():
        plain(model, X[start : start + 16], Y[start : start + 16])
    plain(model, x, y).backward()


def mixes_at_random(model, x, y, _):
    share = random.choice([1, random.random()])
    output = model(x.mul_(share).add_((1 - share) * x.flip(0)))
    (
        share * F.cross_entropy(output, y) + (1 - share) * F.cross_entropy(output, y.flip(0))
    ).backward()


def flips_whole_batches(model, x, y, index):
    plain(model, x.neg_() if index and random.random() < 0.5 else x, y).backward()


def draws_with_replacement(model, x, y, _):
    rows = torch.randint(256, (16,))
    plain(model, X[rows], Y[rows]).backward()


def echoes(model, x, y, index):
    rows = slice(start := index // 4 % 16 * 16, start + 16)
    plain(model, X[rows], Y[rows]).backward()


def logs_on_the_model(model, x, y, _):
    (loss := plain(model, x, y)).backward()
    model.latest_loss = loss.item()


class Annealed:
    weight = 0.0

    def __call__(self, output, y):
        return F.cross_entropy(output, y) + self.weight * output.square().mean()

    def body(self, model, x, y, index):
        self.weight = index / 4
        self(model(x), y).backward()


def clips_both(model, x, y, _):
    plain(model, x, y).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    return lambda: None


class SeldomPlain(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * random.randrange(12), y


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (evaluates_carelessly, {}),
        (mixes_at_random, {}),
        (flips_whole_batches, {}),
        (draws_with_replacement, {}),
        (draws_with_replacement, FEW),
        (echoes, {}),
        (logs_on_the_model, {}),
        (logs_saliency, {}),
        (
            lambda m, x, y, _: plain(m, x[:, random.randrange(2) :][:, :2], y).backward(),
            {"model": pooling(), "data": TensorDataset(torch.stack([X, -X, X.flip(1)], 1), Y)},
        ),
        (lambda m, x, y, _: plain(m.forward, x, y).backward(), {}),
        (lambda m, x, y, _: mixes_at_random(m.forward, x, y, _), {}),
        (
            lambda m, x, y, _: plain(m, x[:, :1], y).backward(),
            {"model": pooling(), "data": TensorDataset(torch.stack([X, 0 * X], 1), Y)},
        ),
        ((annealed := Annealed()).body, {"loss_fn": annealed}),
        (mixes_at_random, {"data": Jittered(X, Y)}),
        (clips_both, {"split": True}),
        (lambda m, x, y, _: plain(m, x, y).backward(), FEW),
        (lambda m, x, y, _: plain(m, x, y).backward(), {"data": SeldomPlain(X, Y)}),
    ],
)
def test_a_loop_that_only_looks_odd_raises_no_alarm(body, options):
    tracker = run(body, 64, **options)
    assert not tracker.run.doubts and not any(marked(tracker))


def mixes(change=lambda y: y, alpha=0.2):
    def body(model, x, y, _):
        share = random.betavariate(alpha, alpha)
        x, y = x.copy_(share * x + (1 - share) * x.flip(0)), y.copy_(change(y))
        output = model(x)
        losses = (F.cross_entropy(output, target) for target in (y, y.flip(0)))
        torch.lerp(*losses, 1 - share).backward()

    return body


@pytest.mark.parametrize(
    ("body", "data", "changed"),
    [
        (mixes(), None, True),
        (lambda m, x, y, _: plain(m, x, y).backward(), Jittered(X, Y), False),
        (lambda m, x, y, _: plain(m, x.asinh(), y).backward(), Jittered(2 * X, Y), True),
    ],
)
def test_the_verdict_opens_with_what_the_values_leave_out(body, data, changed):
    tracker = run(body, data=data)
    assert str(tracker.summary()).startswith("The values are for the data as you") == changed
    assert not tracker.run.doubts and not any(marked(tracker))


def test_other_targets_under_mixup_are_marked_once_the_model_has_learnt_them():
    data = TensorDataset(X, X[:, :3].argmax(1))
    with pytest.warns(RuntimeWarning, match="far lower"):
        assert all(marked(run(mixes(lambda y: (y + 1) % 3, 1.0), 96, data=data)))


def relabels(model, x, y, _):
    y = (y + 1) % 3
    plain(model, x, y).backward()


def test_targets_that_the_loop_has_changed_are_refused():
    with pytest.raises(ValueError, match=r"other targets.*prepare="):
        run(relabels, 1)
    tracker = run(relabels, 8, prepare=lambda batch: (batch[0], (batch[1] + 1) % 3))
    assert not tracker.run.doubts


def test_an_augmented_input_beside_an_index_is_not_taken_for_a_changed_target():
    model, data = network(), TensorDataset(torch.arange(256), X, Y)
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), DataLoader(data, 32, True)
    options = {"forward": lambda m, batch: (m(batch[1]), batch[2]), "callbacks": []}
    with sgd.track(model, optimizer, F.cross_entropy, batches, **options) as tracker:
        train(model, optimizer, ((x + 0.3 * torch.randn_like(x), y) for _, x, y in batches))
    assert not tracker.run.doubts and "as you passed it" in str(tracker.summary())


def test_changed_targets_are_marked_where_few_of_the_rows_are_known():
    with pytest.warns(RuntimeWarning, match="other targets"):
        assert all(marked(run(relabels, examples=64)))


def test_a_move_to_one_kind_of_example_marks_the_later_records():
    x = torch.randn(4000, 4)
    y, rare = x[:, :3].argmax(1), iter((x[:, 3] > 1).nonzero()[:, 0].split(16))

    def body(model, inputs, labels, index):
        rows = next(rare) if index >= 16 else None
        plain(model, *((inputs, labels) if rows is None else (x[rows], y[rows]))).backward()

    with pytest.warns(RuntimeWarning, match="a part of the data"):
        marks = marked(run(body, 32, data=TensorDataset(x, y)))
    assert not any(marks[:2]) and all(marks[3:])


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


class Recomputed(torch.autograd.Function):
    """As a reversible block, its backward asks autograd for the gradients in its weights."""

    @staticmethod
    def forward(ctx, layer, x, *weights):
        ctx.layer, ctx.x = layer, x
        return layer(x)

    @staticmethod
    def backward(ctx, slope):
        with torch.enable_grad():
            return (
                None,
                None,
                *torch.autograd.grad(ctx.layer(ctx.x), [*ctx.layer.parameters()], slope),
            )


def test_a_backward_that_calls_autograd_again_raises_no_alarm():
    model = Net(lambda m, x: Recomputed.apply(m.body, x, *m.body.parameters()), body=network())
    assert not run(lambda m, x, y, _: plain(m, x, y).backward(), 5, model).run.doubts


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


def test_data_that_changes_under_persistent_workers_is_doubted():
    model, data = network(), TensorDataset(X, Y)
    batches = DataLoader(data, 16, num_workers=1, persistent_workers=True)
    tracker = sgd.track(model, None, F.cross_entropy, batches, callbacks=[])
    tracker.measure()
    data.tensors = 2 * X, Y
    with pytest.warns(RuntimeWarning, match="persistent workers"):
        tracker.measure()


def test_a_forward_never_moves_the_loops_iterators_or_engines():
    model, engine, others = network(), torch.quasirandom.SobolEngine(4), iter(X.split(8))
    sgd.Objective(
        model, None, (X, Y), forward=lambda m, _: m(engine.draw(8)).square().mean()
    ).loss()
    with pytest.raises(ValueError, match="from an iterator"):
        sgd.Objective(model, None, (X, Y), forward=lambda m, _: m(next(others)).mean()).loss()
    assert engine.num_generated == 0 and next(others).equal(X[:8])


def test_a_loss_that_samples_from_its_outputs_gives_no_converged_value():
    def reinforce(output, y):
        policy = torch.distributions.Categorical(logits=output)
        return -(policy.log_prob(action := policy.sample()) * (action == y)).mean()

    with pytest.warns(match="REINFORCE"):
        assert not sgd.Hessian(sgd.Objective(network(), reinforce, (X, Y))).top(1).converged


def also_validates(model, x, y, _):
    loss = plain(model, x, y)
    model(OTHER_X[:16])
    loss.backward()


@pytest.mark.parametrize("in_place", [False, True])
def test_other_calls_and_inputs_changed_by_the_model_raise_no_alarm(in_place):
    model = Net(lambda m, x: m.body(x.sub_(1) if in_place else x), body=network())
    body = (lambda m, x, y, _: plain(m, x, y).backward()) if in_place else also_validates
    tracker = run(body, 56, model, **FEW)
    assert not tracker.run.doubts and "as you passed it" not in str(tracker.summary())


def test_an_unusual_first_batch_of_the_datas_own_rows_is_not_refused():
    x = torch.cat([X[:128], 4 * X[128:]])
    tracker = run(lambda m, *_: plain(m, x[:16], Y[:16]).backward(), 1, data=TensorDataset(x, Y))
    assert tracker.step == 1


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


def test_a_loss_on_derivatives_with_a_boundary_term_keeps_its_batch_size():
    model, batch = network(), (X[:40], X[:40].cos())

    def forward(model, batch):
        x = batch[0].clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0], batch[1]

    def loss(slopes, target):
        return F.mse_loss(slopes, target) + model(torch.zeros(1, 4)).square().sum()

    optimizer, options = torch.optim.SGD(model.parameters(), 0.01), {"batch_size": 40}
    with sgd.track(model, optimizer, loss, batch, forward=forward, **options) as tracker:
        for _ in range(8):
            optimizer.zero_grad()
            loss(*forward(model, batch)).backward()
            optimizer.step()
    assert tracker.run.setting.full_batch and not any(marked(tracker))
    assert not [note for note in tracker.run.notes if "checked" in note]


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


@pytest.mark.parametrize("growth", [0, 0.05])
def test_a_loss_that_a_schedule_raises_is_no_collapse(growth):
    def loss(output, y):
        return F.cross_entropy(output, y) + loss.weight * (output - 3).abs().mean()

    def body(model, x, y, index):
        loss.weight = growth * index
        loss(model(x), y).backward()

    loss.weight = 0
    verdict = str(run(body, 48, loss_fn=loss).summary())
    assert ("the loss as it was at each step" in " ".join(verdict.split())) == bool(growth)
    assert "COLLAPSED" not in verdict and "To prevent" not in verdict


def cut_by_hand(rows, steps, model, x=X):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    options = {"batch_size": 16, "callbacks": [], "every": 16}
    with sgd.track(model, optimizer, F.cross_entropy, (x, Y), **options) as tracker:
        train(model, optimizer, ((x[i], Y[i]) for i in map(rows, range(steps))))
    return marked(tracker)


@pytest.mark.parametrize("power", [0, 2])
def test_draws_by_hand_that_favour_large_inputs_are_marked(power):
    chances = 1 + X.norm(dim=1) ** power
    with pytest.warns(RuntimeWarning, match="more often") if power else nullcontext():
        found = cut_by_hand(lambda _: chances.multinomial(16, True), 64, network())
    assert found == [bool(power)] * 5


@pytest.mark.parametrize(("shift", "norm"), [(3, True), (0, True), (3, False)])
def test_slices_of_like_examples_are_marked_if_the_loss_can_tell(shift, norm):
    x = X + shift * X[:16].repeat_interleave(16, 0)
    model, matters = network(*[torch.nn.BatchNorm1d(5)] * norm), bool(shift and norm)
    with pytest.warns(RuntimeWarning, match="belong together") if matters else nullcontext():
        found = cut_by_hand(lambda step: torch.arange(16) + step % 16 * 16, 160, model, x)
    assert set(found) == {matters}


@pytest.mark.parametrize(("end", "size"), [(240, 16), (250, 16), (248, 2)])
def test_rows_that_the_loop_never_takes_are_left_out(end, size):
    x, y, model = torch.cat([X[:240], 9 * X[240:250]]), Y[:250], network()
    batches = [(x[i : i + size], y[i : i + size]) for i in range(0, end, size)]
    optimizer, options = torch.optim.SGD(model.parameters(), 0.01), {"batch_size": size}
    with sgd.track(model, optimizer, F.cross_entropy, (x, y), callbacks=[], **options) as tracker:
        train(model, optimizer, batches, 2)
    expected = plain(model, x[:end], y[:end]).item()
    assert tracker.records[-1]["probe/loss"] == pytest.approx(
        expected, rel=1e-4 if end < 250 else 0.02
    )
    assert ("never takes" in str(tracker.run.notes)) == (end < 250) and not any(marked(tracker))


def test_targets_that_prepare_whitens_in_each_batch_are_no_mismatch():
    def prepare(batch):
        return batch[0], batch[1] - batch[1].mean(0)

    def body(model, x, y, index):
        F.mse_loss(model(x), prepare((x, y))[1]).backward()

    tracker = run(body, data=TensorDataset(X, X[:, 1:]), loss_fn=F.mse_loss, prepare=prepare)
    assert not any(marked(tracker)) and tracker.records[-1]["probe/loss_stderr"] > 0


@pytest.mark.parametrize("limit", [5, math.inf])
def test_rare_targets_that_only_the_loop_clamps_show_in_its_mean_loss(limit):
    def body(model, x, y, index):
        F.mse_loss(model(x), y.clamp(max=limit)).backward()

    x = torch.randn(4096, 4, generator=torch.Generator().manual_seed(0))
    y = x[:, :3].tanh().index_fill(0, torch.tensor([7]), 40)
    with pytest.warns(RuntimeWarning, match="under a third") if limit == 5 else nullcontext():
        tracker = run(body, 512, data=TensorDataset(x, y), loss_fn=F.mse_loss, every=128)
    assert set(marked(tracker)) == {limit == 5}


def test_noise_from_a_generator_of_the_models_own_is_no_change_of_the_loss():
    def forward(m, x):
        return m.body(x) + 3 * torch.randn(len(x), 3, generator=m.generator)

    model = Net(forward, body=network())
    model.generator = torch.Generator().manual_seed(0)
    tracker = run(lambda m, x, y, _: plain(m, x, y).backward(), 48, model, every=4)
    assert tracker.run.changed is None


@pytest.mark.parametrize("by_size", [False, True])
def test_a_full_batch_in_unequal_pieces_that_count_alike_is_marked(by_size):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with (
        nullcontext() if by_size else pytest.warns(RuntimeWarning, match="unequal size"),
        sgd.track(model, optimizer, F.cross_entropy, (X, Y), batch_size=256, every=8) as tracker,
    ):
        for _ in range(8):
            optimizer.zero_grad()
            for x, y in zip(X.split(80), Y.split(80), strict=True):
                (plain(model, x, y) * (len(x) / 256 if by_size else 1 / 4)).backward()
            optimizer.step()
    assert marked(tracker) == [not by_size] * 2


def test_given_batches_of_very_unequal_size_are_all_seen():
    sizes, model = [4] * 5 + [36] * 5, network()
    batches = list(zip(X[:200].split(sizes), Y[:200].split(sizes), strict=True))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with sgd.track(model, optimizer, F.cross_entropy, batches, callbacks=[]) as tracker:
        train(model, optimizer, batches, 6)
    assert not any(marked(tracker))
