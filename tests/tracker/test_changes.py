"""A loop may change its data, its batches and its loss after the first steps."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler, TensorDataset, WeightedRandomSampler

import sgd_dynamics as sgd
from sgd_dynamics.objective.data import streams
from tests.tracker.dense import EIGENVALUE, top_eigenvalue
from tests.tracker.training import dataset, loader, network, train

X, Y = dataset(64).tensors
SUM = nn.CrossEntropyLoss(reduction="sum")


def plain(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def tracker_of(model, source, loss_fn=F.cross_entropy, lr=0.02, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    options = {"callbacks": EIGENVALUE, "every": [], **options}

    def step(losses):
        optimizer.zero_grad()
        for loss in [losses] if isinstance(losses, torch.Tensor) else losses:
            loss.backward()
        optimizer.step()

    return sgd.track(model, optimizer, loss_fn, source, **options), step


def require_right(tracker, expected, key="hessian/lambda_1"):
    record = tracker.records[-1]
    assert record[key] == pytest.approx(expected, rel=2e-3, abs=3 * record.get(f"{key}_stderr", 0))
    assert "loop/differs" not in record


class Scaled(Dataset):
    def __init__(self):
        self.scale, self.length = 1.0, 64

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return X[index] * self.scale, Y[index]


def curriculum():
    data = Scaled()
    return DataLoader(data, 8), lambda: setattr(data, "scale", 3.0), (3 * X, Y), {}


def growing():
    data = Scaled()
    data.length = 16
    return DataLoader(data, 8, shuffle=True), lambda: setattr(data, "length", 64), (X, Y), {}


def one_row():
    x, after = X.clone(), torch.cat([X[:-1], 9 * X[-1:]])
    return DataLoader(TensorDataset(x, Y), 8), lambda: x.copy_(after), (after, Y), {}


def listed():
    batches = list(zip(X[:16].split(8), Y[:16].split(8), strict=True))
    rest = list(zip(X[16:].split(8), Y[16:].split(8), strict=True))
    return batches, lambda: batches.extend(rest), (X, Y), {}


def prepared():
    state = {"scale": 1.0}
    options = {"prepare": lambda batch: (batch[0] * state["scale"], batch[1])}
    return DataLoader(TensorDataset(X, Y), 8), lambda: state.update(scale=3.0), (3 * X, Y), options


@pytest.mark.parametrize("case", [curriculum, growing, one_row, listed, prepared])
def test_data_is_measured_as_it_is_now(case):
    model, (source, change, after, options) = network(), case()
    tracker, step = tracker_of(model, source, **options)
    with tracker:
        for epoch in range(3):
            if epoch == 1:
                change()
            for batch in source:
                step(plain(model, options.get("prepare", tuple)(batch)))
    require_right(tracker, top_eigenvalue(model, plain, [after]))
    require_right(tracker, plain(model, after).item(), "probe/loss")
    assert not tracker.run.doubts


@pytest.mark.parametrize("changes", [False, True])
def test_a_buffer_is_read_again_only_if_it_has_changed(changes, monkeypatch):
    monkeypatch.setattr(streams, "MOST_OF_UNKNOWN_LENGTH", 4096)
    model, buffer, generator = network(), {"x": X}, torch.Generator().manual_seed(0)

    def get_batch():
        rows = torch.randint(64, (64,), generator=generator)
        return buffer["x"][rows], Y[rows]

    tracker, step = tracker_of(model, get_batch, examples=2048)
    first = tracker.examples
    with tracker:
        for index in range(6):
            buffer["x"] = 2 * X + 1 if changes and index > 3 else X
            step(plain(model, get_batch()))
    require_right(tracker, top_eigenvalue(model, plain, [(buffer["x"], Y)]))
    assert (tracker.examples is not first) == changes


@pytest.mark.filterwarnings("ignore:By step")
@pytest.mark.parametrize(
    ("size", "count", "factor", "loss_fn", "layers"),
    [
        (4, 4, 1, F.cross_entropy, []),
        (16, 1, 1, SUM, []),
        (2, 1, 1, SUM, []),
        (4, 1, 0.85, F.cross_entropy, []),
        (64, 1, 1, F.cross_entropy, [nn.BatchNorm1d(5)]),
    ],
)
def test_other_batches_or_another_factor_are_followed(size, count, factor, loss_fn, layers):
    model, data = network(*layers), TensorDataset(X, Y)
    tracker, step = tracker_of(model, DataLoader(data, 4), loss_fn, lr=0.005)
    later = itertools.cycle(DataLoader(data, size))
    with tracker:
        for x, y in [*DataLoader(data, 4)] * 2:
            step(loss_fn(model(x), y))
        for _ in range(24):
            step(factor * loss_fn(model(x), y) for x, y in itertools.islice(later, count))

    def descended(model, batch):
        return count * factor * loss_fn(model(batch[0]), batch[1])

    require_right(tracker, top_eigenvalue(model, descended, list(DataLoader(data, size))))
    assert tracker.records[-1].get("loop/batch_size", 4) == size * count
    assert not tracker.run.spikes


def test_a_late_change_of_the_batches_reaches_the_closing_record():
    model, data = network(), TensorDataset(X, Y)
    tracker, step = tracker_of(model, DataLoader(data, 16), SUM, lr=1e-3)
    with tracker:
        for size in [16] * 47 + [8] * 2:
            for x, y in DataLoader(data, size):
                step(SUM(model(x), y))
    require_right(tracker, 8 * top_eigenvalue(model, plain, [(X, Y)]))


def test_batches_that_cannot_be_cut_anew_mark_the_records():
    model, data = network(), TensorDataset(X, Y)
    rows = torch.arange(64).view(16, 4).tolist()
    tracker, step = tracker_of(model, DataLoader(data, batch_sampler=rows), SUM, lr=1e-3)
    with pytest.warns(RuntimeWarning, match="16 examples.*cannot follow"), tracker:
        for size in (4, 16, 16, 16, 16):
            for x, y in DataLoader(data, size):
                step(SUM(model(x), y))
    assert tracker.run.series("loop/differs")[0] == [32]


def test_an_epochs_short_last_step_is_no_change():
    model, batches = network(), DataLoader(TensorDataset(X, Y), 6, shuffle=True)
    tracker, step = tracker_of(model, batches, every="epoch", callbacks=[])
    with tracker:
        for _ in range(8):
            epoch = list(batches)
            for start in range(0, 11, 3):
                step(plain(model, batch) for batch in epoch[start : start + 3])
    assert not any(key.startswith("loop/") for record in tracker.records for key in record)


@pytest.mark.filterwarnings("ignore:By step")
@pytest.mark.parametrize("stop", [16, 28])
def test_a_run_that_is_resumed_after_changes_matches(stop):
    def run(model, start, end, state=None):
        data = Scaled()
        tracker, step = tracker_of(model, DataLoader(data, 8), every=8)
        if state:
            tracker.load_state_dict(state)
        for index in range(start, end):
            data.scale = 1.0 + (index > 9)
            epoch, count = list(DataLoader(data, 8)), 1 + (index > 12)
            batches = epoch[index * count % 8 :][:count]
            step(plain(model, batch) for batch in batches)
        return tracker

    first = run(model := network(), 0, stop)
    resumed = run(copy.deepcopy(model), stop, 32, first.state_dict())
    assert resumed.records == run(network(), 0, 32).records
    assert resumed.records[-1]["loop/batch_size"] == 16


def test_examples_that_every_epoch_drops_are_not_measured():
    model, data = network(), TensorDataset(X, Y)
    batches = DataLoader(data, 24, sampler=sgd.SingleShuffle(data), drop_last=True)
    tracker, _ = tracker_of(model, batches)
    with tracker:
        tracker.measure()
    require_right(tracker, top_eigenvalue(model, plain, list(batches)))
    assert tracker.run.setting.n == 48


def test_rare_huge_rows_are_in_every_sample():
    x, y = dataset(20_000).tensors
    x[[7, 9_000, 19_000], 2] = -99
    model = nn.Linear(4, 3)
    for seed in range(3):
        tracker, _ = tracker_of(model, DataLoader(TensorDataset(x, y), 64, True), seed=seed)
        with tracker:
            tracker.measure()
        require_right(tracker, top_eigenvalue(model, plain, [(x, y)]))
        require_right(tracker, plain(model, (x, y)).item(), "probe/loss")


def test_one_draw_of_augmentation_has_an_error():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return X[index] + torch.randn(4), Y[index]

    model, generator = network(), torch.Generator().manual_seed(1)
    tracker, _ = tracker_of(model, DataLoader(Noisy(X, Y), 16, True))
    with tracker:
        record = tracker.measure()
    assert record["hessian/lambda_1_stderr"] > 0 and record["probe/loss_stderr"] > 0
    many = X.repeat(64, 1) + torch.randn(64 * 64, 4, generator=generator), Y.repeat(64)
    require_right(tracker, top_eigenvalue(model, plain, [many]))


class Shaken(nn.Module):
    """One coin for the whole batch."""

    def forward(self, x):
        return x * torch.randint(1, 3, ())


def test_noise_that_a_batch_shares_is_drawn_for_each_batch():
    model, (x, y) = nn.Sequential(Shaken(), network()), dataset(4096).tensors
    tracker, _ = tracker_of(model, DataLoader(TensorDataset(x, y), 16, True))
    with tracker:
        tracker.measure()
    require_right(tracker, top_eigenvalue(model[1], plain, [(x, y), (2 * x, y)]))
    assert sgd.Objective(model, F.cross_entropy, (x, y), batch_size=16, dropout=True).interacting


def test_a_mask_on_the_weights_is_drawn_for_each_batch():
    class DropConnect(nn.Linear):
        def forward(self, x):
            return F.linear(x, F.dropout(self.weight, 0.5))

    x, y = dataset(256).tensors
    model, target = DropConnect(4, 1, bias=False), y[:, None].float()
    tracker, _ = tracker_of(model, DataLoader(TensorDataset(x, target), 16, True), F.mse_loss)
    with tracker:
        tracker.measure()
    whole, _ = tracker_of(model, (x, target), F.mse_loss)
    with whole:
        whole.measure()
    moments = (x.T @ x).double() / 256  # The mask doubles the diagonal, on average.
    for one in (tracker, whole):
        require_right(one, 2 * torch.linalg.eigvalsh(moments + moments.diag().diag())[-1].item())
        assert not one.run.doubts


def test_a_factor_that_keeps_changing_is_followed():
    model, batches = network(), DataLoader(TensorDataset(X, Y), 32)
    tracker, step = tracker_of(model, batches)
    with warnings.catch_warnings(action="ignore"), tracker:
        for index, batch in enumerate([*batches] * 30):
            step(1.015**index * plain(model, batch))
    expected = 1.015**59 * top_eigenvalue(model, plain, [(X, Y)])
    assert tracker.records[-1]["hessian/lambda_1"] == pytest.approx(expected, rel=0.1)


def test_a_term_that_only_training_has_is_in_the_sampled_loss():
    def loss_fn(output, y):
        return F.cross_entropy(output, y) + 5 * torch.is_grad_enabled() * output.square().mean()

    model, (x, y) = network(), dataset(5000).tensors
    tracker, _ = tracker_of(model, DataLoader(TensorDataset(x, y), 32, True), loss_fn)
    with tracker:
        tracker.measure()
    require_right(tracker, loss_fn(model(x), y).item(), "probe/loss")


def test_batches_may_end_on_a_plain_tag():
    model, batches = network(), [(X[:32], Y[:32], 1), (X[32:], Y[32:], 2)]
    tracker, _ = tracker_of(model, batches, forward=lambda m, b: (m(b[2] * b[0]), b[1]))
    with tracker:
        tracker.measure()
    require_right(tracker, top_eigenvalue(model, plain, [(X[:32], Y[:32]), (2 * X[32:], Y[32:])]))


class Drawn(Sampler):
    def __init__(self, weights):
        self.weights = weights

    def __len__(self):
        return 64

    def __iter__(self):
        return iter(torch.multinomial(self.weights, 64, True).tolist())


@pytest.mark.parametrize("sampler", [lambda weights: WeightedRandomSampler(weights, 64), Drawn])
def test_a_short_epoch_of_draws_is_a_sample_of_the_weighted_data(sampler):
    model, (x, y) = network(), dataset(1000).tensors
    weights = x[:, 0].square().double()

    def weighted(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none") @ weights

    tracker, _ = tracker_of(model, DataLoader(TensorDataset(x, y), 16, sampler=sampler(weights)))
    with tracker:
        record = tracker.measure()
    expected = top_eigenvalue(model, weighted, [(x, y)]) / weights.sum().item()
    require_right(tracker, expected)
    assert 0 < record["hessian/lambda_1_stderr"] < 0.06 * expected
    setting = tracker.run.setting
    assert (setting.n, setting.steps_per_epoch, setting.replacement) == (1000, 4, True)


def attacked(model, batch):
    x = batch[0].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(x), batch[1]), x)
    return model(batch[0] + 0.3 * gradient.sign()), batch[1]


@pytest.mark.parametrize("forward", [None, attacked])
def test_adversarial_training_is_marked_unless_forward_attacks_too(forward):
    model, batches = network(), DataLoader(dataset(256), 32)
    with warnings.catch_warnings(record=True, action="always"):
        tracker, step = tracker_of(model, batches, forward=forward)
        with tracker:
            for batch in batches:
                step(F.cross_entropy(*attacked(model, batch)))
    if forward:
        expected = top_eigenvalue(model, lambda m, b: F.cross_entropy(*attacked(m, b)), batches)
        require_right(tracker, expected)
    else:
        assert "adversarial" in tracker.run.doubts[0]
        assert tracker.run.series("loop/differs")[0] == [0, 8]


class Maml(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x, y):
        weights = dict(self.net.named_parameters())
        inner = plain(self.net, (x[:8], y[:8]))
        gradients = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
        moved = {k: w - 0.1 * g for (k, w), g in zip(weights.items(), gradients, strict=True)}
        return F.cross_entropy(torch.func.functional_call(self.net, moved, x[8:]), y[8:])


def test_a_model_that_differentiates_itself_is_measured_and_probed():
    model, batches = Maml(), DataLoader(TensorDataset(X, Y), 16)
    tracker, step = tracker_of(model, batches, None, callbacks=None)
    with tracker:
        for batch in [*batches] * 4:
            step(model(*batch))
    require_right(tracker, top_eigenvalue(model, lambda m, batch: m(*batch), batches))
    assert "failed" not in str(tracker.summary())
    assert not any(key.startswith("error") for record in tracker.records for key in record)


class Dora(nn.Linear):
    def __init__(self):
        super().__init__(5, 5)
        self.length = nn.Parameter(torch.ones(5, 1))

    def forward(self, x):
        norms = self.weight.norm(dim=1, keepdim=True).detach()
        return F.linear(x, self.length * self.weight / norms, self.bias)


@pytest.mark.filterwarnings("ignore:The model or loss stops")
@pytest.mark.parametrize(
    "layer", [Dora, lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))]
)
def test_a_product_that_is_no_derivative_is_marked_and_gives_no_event(layer):
    torch.manual_seed(0)
    model = network(layer())
    tracker, step = tracker_of(model, (X, Y), lr=3.0, batch_size=64, callbacks=None, every=2)
    with tracker:
        for _ in range(6):
            step(plain(model, (X, Y)))
    assert tracker.run.series("hessian/converged")[1] == [0] * 4
    assert max(tracker.run.series("hessian/lambda_1")[1]) > 2 / 3.0
    assert ["alters gradients" in doubt for doubt in tracker.run.doubts] == [True]
    assert set(tracker.summary().events.values()) == {None}


def test_the_step_probe_avoids_an_epochs_short_last_step():
    class Noting(sgd.callbacks.StepProbe):
        def probe(self, loss, update, lr, groups, batches, own, state):
            sizes.extend(len(batch.data[0]) for batch in own)
            return {}

    model, batches, sizes = network(), DataLoader(TensorDataset(X, Y), 9), []
    tracker, step = tracker_of(model, batches, callbacks=[Noting()])
    with tracker:
        for batch in [*batches] * 3:
            tracker.observe(batch=batch)
            step(plain(model, batch))
    assert set(sizes) == {9}


def test_a_loader_with_another_batch_size_from_the_start_marks_the_first_record():
    model, data = network(), dataset(96)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with (
        pytest.warns(RuntimeWarning, match="16 examples"),
        sgd.track(model, optimizer, SUM, loader(data), every=12, callbacks=[]) as tracker,
    ):
        train(model, optimizer, loader(data, 16), 4, SUM)
    assert [bool(record.get("loop/differs")) for record in tracker.records] == [True, False, False]
    assert not tracker.run.changed


@pytest.mark.parametrize("kind", [torch.clone, torch.Tensor.tolist, lambda y: y.numpy().copy()])
def test_one_label_that_is_edited_in_a_data_set_of_ones_own_is_measured(kind):
    class Own(Dataset):
        def __init__(self):
            self.x, self.y = x, kind(y)

        def __len__(self):
            return len(self.x)

        def __getitem__(self, index):
            return self.x[index], int(self.y[index])

    (x, y), model = dataset(1024).tensors, network()
    batches = DataLoader(torch.utils.data.Subset(data := Own(), range(1024)), 32, shuffle=True)
    tracker = sgd.track(model, None, F.cross_entropy, batches, callbacks=[])
    for row in (5, 500, 1000):
        data.y[row] = y[row] = (int(y[row]) + 1) % 3
        expected = F.cross_entropy(model(x), y).item()
        assert tracker.measure()["probe/loss"] == pytest.approx(expected, rel=2e-6)
