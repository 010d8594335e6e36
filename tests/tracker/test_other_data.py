"""Loops that train on other examples than the tracker was given, or on changed ones."""

import itertools
import math
import random
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

import sgd_dynamics as sgd
from tests.tracker.loops import FEW, OTHER_X, OTHER_Y, Jittered, X, Y, marked, plain, run
from tests.tracker.training import dataset, network, train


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


def test_inputs_that_are_permuted_later_are_marked():
    def permutes(model, x, y, index):
        plain(model, x.roll(int(index > 17), 1), y).backward()

    with pytest.warns(RuntimeWarning, match="now changes its inputs"):
        assert marked(run(permutes, 32)) == [False, False, False, True, True]


def test_missing_values_that_only_the_loop_fills_in_are_refused():
    data = TensorDataset(X.index_fill(0, torch.tensor(7), math.nan), Y)
    with pytest.raises(ValueError, match="missing values"):
        run(lambda m, x, y, _: plain(m, x.nan_to_num(), y).backward(), 1, data=data)


def test_noise_added_by_the_loop_is_said_to_be_left_out():
    tracker = run(lambda m, x, y, _: plain(m, x + 0.3 * torch.randn_like(x), y).backward())
    assert "seems to change its batches" in str(tracker.summary()) and not tracker.run.doubts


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


def test_data_that_changes_under_persistent_workers_is_doubted():
    model, data = network(), TensorDataset(X, Y)
    batches = DataLoader(data, 16, num_workers=1, persistent_workers=True)
    tracker = sgd.track(model, None, F.cross_entropy, batches, callbacks=[])
    tracker.measure()
    data.tensors = 2 * X, Y
    with pytest.warns(RuntimeWarning, match="persistent workers"):
        tracker.measure()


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


@pytest.mark.parametrize("limit", [5, math.inf])
def test_rare_targets_that_only_the_loop_clamps_show_in_its_mean_loss(limit):
    def body(model, x, y, index):
        F.mse_loss(model(x), y.clamp(max=limit)).backward()

    x = torch.randn(4096, 4, generator=torch.Generator().manual_seed(0))
    y = x[:, :3].tanh().index_fill(0, torch.tensor([7]), 40)
    with pytest.warns(RuntimeWarning, match="under a third") if limit == 5 else nullcontext():
        tracker = run(body, 512, data=TensorDataset(x, y), loss_fn=F.mse_loss, every=128)
    assert set(marked(tracker)) == {limit == 5}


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


class Rows(torch.utils.data.Dataset):
    """Its tensors cannot be seen from outside."""

    def __init__(self, x, y, jitter=0.0):
        self.rows, self.jitter = list(zip(x, y, strict=True)), jitter

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[index]
        return (x + self.jitter * torch.randn(4) if self.jitter else x), y


@pytest.mark.parametrize("mixes_in", [False, True])
@pytest.mark.parametrize(
    ("kind", "shift"), [(TensorDataset, 0), (Rows, 3), (lambda x, y: Rows(x, y, 0.1), 3)]
)
def test_a_few_batches_of_other_data_are_said_to_be_left_out(kind, shift, mixes_in):
    """Tensors in memory show any other rows. Otherwise those must be unlike the sample's."""

    def body(model, x, y, index):
        other = mixes_in and index in (57, 83)
        plain(model, torch.randn(16, 4) + shift if other else x, y).backward()

    tracker = run(body, 100, data=kind(*dataset(4000).tensors), examples=256, every=50)
    assert ("take some from other data" in str(tracker.summary())) == mixes_in
    assert not tracker.run.doubts


@pytest.mark.parametrize("share", [0.0, 0.2])
def test_other_labels_are_found_under_augmentation(share):
    torch.manual_seed(0)
    model, noisy = network(), torch.where(torch.rand(len(Y)) < share, Y.roll(1), Y)
    clean, own = (DataLoader(Jittered(X, y), 16, shuffle=True) for y in (Y, noisy))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    warns = pytest.warns(RuntimeWarning, match="other targets") if share else nullcontext()
    with warns, sgd.track(model, optimizer, F.cross_entropy, clean, callbacks=[]) as tracker:
        for batch in own:
            optimizer.zero_grad()
            plain(model, *batch).backward()
            optimizer.step()
    assert set(marked(tracker)) == {share > 0}


class Noisier(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn_like(x), y


SECOND_LOADERS = {
    "a like one": lambda: DataLoader(Jittered(X, Y), 16, shuffle=True),
    "whose examples differ": lambda: DataLoader(Noisier(X, Y), 16, shuffle=True),
    "over 192 examples": lambda: DataLoader(Subset(Jittered(X, Y), range(192)), 16, shuffle=True),
    "WeightedRandomSampler": lambda: DataLoader(
        Jittered(X, Y), 16, sampler=WeightedRandomSampler(1.0 + Y, len(Y))
    ),
}


@pytest.mark.parametrize("name", SECOND_LOADERS)
def test_a_second_loader_of_augmented_data_marks_the_records_from_then_on(name):
    torch.manual_seed(0)
    model, first = network(), DataLoader(Jittered(X, Y), 16, shuffle=True)
    optimizer, differs = torch.optim.SGD(model.parameters(), 0.05), name != "a like one"
    with (
        pytest.warns(RuntimeWarning, match=name) if differs else nullcontext(),
        sgd.track(model, optimizer, F.cross_entropy, first, callbacks=[], every=[40]) as tracker,
    ):
        for loader in [first] * 3 + [SECOND_LOADERS[name]()] * 2:
            for batch in loader:
                optimizer.zero_grad()
                plain(model, *batch).backward()
                optimizer.step()
    assert marked(tracker) == [False, False, differs]


@pytest.mark.parametrize("late_scale", [1.0, 1.5])
def test_a_batch_function_that_the_loop_later_calls_otherwise(late_scale):
    def draw(scale=1.0):
        x = scale * torch.randn(64, X.shape[1])
        return x, x[:, :3].argmax(1)

    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with sgd.track(model, optimizer, F.cross_entropy, draw, callbacks=[], every=64) as tracker:
        for step in range(128):
            optimizer.zero_grad()
            plain(model, *draw(late_scale if step > 80 else 1.0)).backward()
            optimizer.step()
    assert ("seems to change its batches" in str(tracker.summary())) == (late_scale != 1)


@pytest.mark.parametrize("taken", [8, 16])
def test_a_loop_that_breaks_off_a_fixed_order_of_augmented_data(taken):
    torch.manual_seed(0)
    model, loader = network(), DataLoader(Jittered(X, Y), 16)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    warns = pytest.warns(RuntimeWarning, match="part of the data") if taken < 16 else nullcontext()
    with warns, sgd.track(model, optimizer, F.cross_entropy, loader, callbacks=[]) as tracker:
        for _ in range(3):
            for batch in itertools.islice(loader, taken):
                optimizer.zero_grad()
                plain(model, *batch).backward()
                optimizer.step()
    assert set(marked(tracker)) == {taken < 16}


def test_a_saliency_map_that_is_cleared_before_the_step_is_no_other_data():
    def body(model, x, y, index):
        if index % 5 == 0:
            model((2 * X[:16] + 1).requires_grad_()).max(1).values.sum().backward()
            model.zero_grad()
        plain(model, x, y).backward()

    assert run(body, 64).run.notes == []


@pytest.mark.parametrize("level", [0.02, 0.3])
def test_a_loader_with_another_augmentation_opens_the_verdict_of_a_short_run(level):
    class Other(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + level * torch.randn_like(x), y

    optimizer = torch.optim.SGD((model := network()).parameters(), 0.05)
    passed, own = (DataLoader(kind(X, Y), 16, shuffle=True) for kind in (Jittered, Other))
    with sgd.track(model, optimizer, F.cross_entropy, passed, callbacks=[]) as tracker:
        for batch in own:
            optimizer.zero_grad()
            plain(model, *batch).backward()
            optimizer.step()
    opening = " ".join(str(tracker.summary()).split())[:200]
    assert ("another augmentation" in opening) == (level != 0.02)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("kind", [TensorDataset, Jittered])
def test_a_loop_that_stores_its_first_epoch_has_a_single_shuffle(kind, stored, accumulate):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.05)
    loader, frozen = DataLoader(kind(X, Y), 8, shuffle=True), stored and kind is Jittered
    batches = itertools.cycle(loader) if stored else itertools.chain(*[loader] * 5)
    warns = pytest.warns(RuntimeWarning, match="first epoch") if frozen else nullcontext()
    with warns, sgd.track(model, optimizer, F.cross_entropy, loader, callbacks=[]) as tracker:
        for _ in range(40):
            optimizer.zero_grad()
            for batch in itertools.islice(batches, accumulate):
                (plain(model, *batch) / accumulate).backward()
            optimizer.step()
    assert tracker.run.setting.scheme == ("single-shuffle" if stored else "random-reshuffle")
    assert set(marked(tracker)) == {frozen}


def test_a_resumed_run_that_reads_another_loader_is_marked_from_there_on():
    torch.manual_seed(0)
    optimizer, state = torch.optim.SGD((model := network()).parameters(), 0.05), None
    passed, other = (DataLoader(Jittered(X[:n], Y[:n]), 8, shuffle=True) for n in (256, 200))
    for loader in (passed, other):
        warns = pytest.warns(RuntimeWarning, match="over 200") if state else nullcontext()
        options = {"callbacks": [], "every": 16}
        with warns, sgd.track(model, optimizer, F.cross_entropy, passed, **options) as tracker:
            if state:
                tracker.load_state_dict(state)
            for batch in loader:
                optimizer.zero_grad()
                plain(model, *batch).backward()
                optimizer.step()
            state = tracker.state_dict()
    assert marked(tracker) == [False] * 3 + [True] * 2


def test_an_augmentation_that_is_switched_on_in_the_data_set_is_followed():
    class Switched(TensorDataset):
        level = 0.0

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + self.level * torch.randn_like(x), y

    def body(model, x, y, index):
        data.level = 0.1 * (index >= 15)
        plain(model, x, y).backward()

    tracker = run(body, 96, data=(data := Switched(X, Y)), every=32)
    assert not any(marked(tracker)) and not tracker.run.doubts


@pytest.mark.parametrize("blur", [0, 1])
def test_a_curriculum_in_the_function_that_was_passed_is_no_change_by_the_loop(blur):
    def batch():
        x = scale * torch.randn(64, 4)
        return x, (x[:, 0] > 0).long()

    torch.manual_seed(0)
    optimizer, scale = torch.optim.SGD((model := network()).parameters(), 0.05), 1.0
    with sgd.track(model, optimizer, F.cross_entropy, batch, callbacks=[], every=[]) as tracker:
        for step in range(100):
            scale = 1 + step / 100
            x, y = batch()
            optimizer.zero_grad()
            plain(model, x + blur * torch.randn_like(x) * (step > 20), y).backward()
            optimizer.step()
    assert any("seems to change" in note for note in tracker.run.notes) == blur


@pytest.mark.parametrize("passed", ["train", "validation"])
def test_a_function_that_draws_from_another_split_opens_the_verdict(passed):
    torch.manual_seed(0)
    splits = {name: torch.randn(1000, 4) for name in ("train", "validation")}

    def batch(split):
        x = splits[split][torch.randint(1000, (64,))]
        return x, (x[:, 0] > 0).long()

    optimizer, data = (
        torch.optim.SGD((model := network()).parameters(), 0.05),
        lambda: batch(passed),
    )
    with sgd.track(model, optimizer, F.cross_entropy, data, callbacks=[]) as tracker:
        for _ in range(20):
            x, y = batch("train")
            optimizer.zero_grad()
            plain(model, x, y).backward()
            optimizer.step()
    assert ("from other data" in " ".join(tracker.run.notes)) == (passed != "train")


def test_another_loader_is_found_where_inputs_repeat():
    x, optimizer = (X > 0).float(), torch.optim.SGD((model := network()).parameters(), 0.05)
    passed, own = (DataLoader(TensorDataset(x, y), 16, shuffle=True) for y in (Y.roll(1), Y))
    with (
        pytest.warns(RuntimeWarning, match="other targets"),
        sgd.track(model, optimizer, F.cross_entropy, passed, callbacks=[]) as tracker,
    ):
        for batch in own:
            optimizer.zero_grad()
            plain(model, *batch).backward()
            optimizer.step()
    assert all(marked(tracker))
