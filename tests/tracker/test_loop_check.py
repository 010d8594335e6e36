"""The check against the loop: what it infers, what it refuses, and what it leaves alone."""

import copy
import itertools
import math
import pickle
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import sgd_dynamics as sgd
from tests.curvature.cases import CASES
from tests.tracker.dense import EIGENVALUE, top_eigenvalue
from tests.tracker.training import dataset, network, steps

DATA = dataset(96)
X, Y = DATA.tensors


def plain(model, x, y):
    return F.cross_entropy(model(x), y)


def mixup(model, x, y):
    share, order = torch.distributions.Beta(1.0, 1.0).sample(), torch.randperm(len(x))
    output = model(share * x + (1 - share) * x[order])
    return share * F.cross_entropy(output, y) + (1 - share) * F.cross_entropy(output, y[order])


def penalty(model):
    return 0.05 * sum(p.square().sum() for p in model.parameters())


def run(step_loss, every_batches=1, after=None, model=None, data=DATA, loss_fn=None, **options):
    """Four steps of a loop that descends `step_loss`, tracked as if it were the plain loss."""
    model = network() if model is None else model
    batches = DataLoader(data, 8, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    count = options.pop("count", 4)
    source, loss_fn = options.pop("source", batches), loss_fn or F.cross_entropy
    options = {"callbacks": EIGENVALUE, "examples": None, **options}
    with sgd.track(model, optimizer, loss_fn, source, **options) as tracker:
        stream = (batch for _ in range(4) for batch in batches)
        for index, (x, y) in enumerate(itertools.islice(stream, count * every_batches), 1):
            step_loss(model, x, y).backward()
            if index % every_batches == 0:
                if after:
                    after(list(model.parameters()))
                optimizer.step()
                optimizer.zero_grad(set_to_none=index % 2)
    return tracker


def sharpness(tracker):
    return tracker.records[0]["hessian/lambda_1"]


TRUE = top_eigenvalue(network(), lambda m, batch: plain(m, *batch), [(X, Y)])


def divided(weights):
    for weight in weights:
        weight.grad /= 4


def twice(model, x, y):
    plain(model, x, y).backward()
    return plain(model, x, y)


def after_an_evaluation(model, x, y):
    model(X)  # A careless one, with gradients on.
    with torch.no_grad():
        model(X)
    return plain(model, x, y) / 4


@pytest.mark.parametrize(
    ("step_loss", "batches", "options", "factor"),
    [
        (plain, 1, {}, 1),
        (lambda *args: 0.5 * plain(*args), 1, {}, 0.5),
        (lambda *args: plain(*args) / math.log(2), 1, {}, 1 / math.log(2)),
        (lambda *args: 3 + 2 * plain(*args), 1, {}, 2),
        (lambda *args: plain(*args) / 8, 8, {}, 1),
        (lambda *args: plain(*args) / 8, 4, {"accumulate": 2}, 0.5),
        (lambda *args: plain(*args) / 2, 2, {"accumulate": 4}, 1),
        (plain, 4, {}, 4),
        (plain, 4, {"after": divided}, 1),
        (mixup, 4, {}, 4),
        (lambda *args: mixup(*args) / 4, 4, {}, 1),
        (lambda m, x, y: 5 * plain(m, x.flip(0), y.flip(0)) * 0.2, 1, {}, 1),
        (lambda m, x, y: 3 * plain(m, x + 0.2 * torch.randn_like(x), y), 1, {}, 3),
        (lambda *args: plain(*args) + plain(*args), 1, {}, 2),
        (twice, 1, {}, 2),
        (after_an_evaluation, 4, {}, 1),
        (plain, 1, {"source": (X, Y)}, 1),
        (plain, 1, {"source": DATA, "batch_size": 4}, 1),
    ],
)
def test_accumulation_and_a_factor_are_inferred(step_loss, batches, options, factor, tmp_path):
    torch.manual_seed(0)
    tracker = run(step_loss, batches, log_dir=tmp_path, **options)
    assert sharpness(tracker) == pytest.approx(factor * TRUE, rel=2e-3)
    stored = sgd.load_run(tmp_path)
    assert stored.setting.batch_size == 8 * batches
    assert stored.setting.steps_per_epoch == math.ceil(12 / batches)
    assert steps(stored) == [0, 4]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_batch_that_is_cut_into_pieces_is_one_batch(reduction):
    loss_fn = nn.CrossEntropyLoss(reduction=reduction)

    def in_pieces(model, x, y):
        for inputs, labels in zip(x.split(2), y.split(2), strict=True):
            (loss_fn(model(inputs), labels) / (4 if reduction == "mean" else 1)).backward()
        return torch.zeros((), requires_grad=True)

    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracker = sgd.track(model, optimizer, loss_fn, DataLoader(DATA, 8), callbacks=EIGENVALUE)
    in_pieces(model, X[:8], Y[:8])
    optimizer.step()
    assert tracker.run.setting.batch_size == 8
    assert sharpness(tracker) == pytest.approx(TRUE * (8 if reduction == "sum" else 1), rel=2e-3)


def test_batches_that_are_weighed_by_their_tokens_have_no_factor():
    model, labels = network(), Y.clone()
    labels[10:16] = -100
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = DataLoader(TensorDataset(X, labels), 8)
    expected = top_eigenvalue(model, lambda m, batch: plain(m, *batch), list(batches))
    tracker = sgd.track(model, optimizer, F.cross_entropy, batches, callbacks=EIGENVALUE)
    for x, y in zip(X[:16].split(8), labels[:16].split(8), strict=True):
        (F.cross_entropy(model(x), y, reduction="sum") / 10).backward()
    optimizer.step()
    assert sharpness(tracker) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("told", [None, 4])
def test_a_first_step_after_one_batch_leaves_no_wrong_record(told, tmp_path):
    model, logged = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    batches = DataLoader(DATA, 4, shuffle=True)
    options = {"callbacks": EIGENVALUE, "log_dir": tmp_path, "loggers": [logged.append]}
    with sgd.track(model, optimizer, F.cross_entropy, batches, accumulate=told, **options):
        for index, (x, y) in enumerate(batches):
            (plain(model, x, y) / 4).backward()
            if index % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
    stored = sgd.load_run(tmp_path)
    assert stored.setting.batch_size == 16 and logged == stored.records
    assert steps(stored) == ([0, 6] if told else [2, 6])
    assert stored.series("hessian/lambda_1")[1] == pytest.approx([TRUE] * 2, rel=2e-3)
    assert not any("0.25 times" in note for note in stored.notes)


class Jittered(Dataset):
    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        return X[index] + 0.1 * torch.randn(4), Y[index]


def rebinding(model, x, y):
    x = x / 255
    return plain(model, x, y)


PIXELS = TensorDataset((X + 3) * 40, Y)


@pytest.mark.parametrize(
    ("step_loss", "options", "message"),
    [
        (lambda m, x, y: plain(m, x / 255, y), {"data": PIXELS}, "prepare="),
        (rebinding, {"data": PIXELS}, "prepare="),
        (lambda m, x, y: plain(m, x - 120, y), {"data": PIXELS}, "prepare="),
        (lambda m, x, y: plain(m, 4 * x, y), {}, "prepare="),
        (
            lambda m, x, y: plain(m, x.flatten(1), y),
            {"data": TensorDataset(X.view(-1, 2, 2), Y)},
            r"shape \(2, 2\), on which it fails.*prepare=",
        ),
        (lambda m, x, y: plain(m, x, y) + penalty(m), {}, "another loss term"),
        (lambda m, x, y: F.cross_entropy(m(x), y, label_smoothing=0.1), {}, "another loss term"),
        (lambda m, x, y: F.cross_entropy(m(x), (y + 1) % 3), {}, "prepares its batches"),
        (lambda m, x, y: plain(m, x, y) + penalty(m), {"examples": 32}, "loss term|loss_fn lacks"),
        (lambda m, x, y: plain(m, x, y) + penalty(m), {"data": Jittered()}, "loss_fn lacks"),
        (lambda m, x, y: mixup(m, x, y) + penalty(m), {}, "loss_fn lacks"),
        (lambda *args: 30 * mixup(*args), {}, "scale_loss"),
        (
            lambda m, x, y: F.cross_entropy(m.forward(x / 255), y),  # No hook sees this call.
            {"data": PIXELS, "model": nn.Linear(4, 3)},
            "prepare=",
        ),
    ],
)
def test_another_function_is_refused_and_leaves_no_run(step_loss, options, message, tmp_path):
    torch.manual_seed(0)
    with pytest.raises(ValueError, match=message):
        run(step_loss, log_dir=tmp_path, **options)
    assert not (tmp_path / "records.jsonl").exists()


@pytest.mark.parametrize("scale", [1.2, torch.tensor([1.0, 0.8, 1.3, 1.1])])
@pytest.mark.parametrize("rebound", [False, True])
def test_a_mild_but_fixed_change_of_the_inputs_is_refused(scale, rebound, tmp_path):
    def normalized(model, x, y):
        if rebound and isinstance(scale, float):  # The raw batch is then nowhere to be seen.
            return plain(model, x.sub_(0.1).div_(scale), y)
        return plain(model, (x - 0.1) / scale, y)

    logged = []
    with pytest.raises(ValueError, match=r"multiplies the data's inputs.*prepare="):
        run(normalized, log_dir=tmp_path, loggers=[logged.append])
    assert sgd.load_run(tmp_path).records == logged == []


@pytest.mark.parametrize("extra", [None, penalty, mixup])
def test_a_batch_that_is_handed_over_decides_where_no_hook_sees_the_model(extra):
    model, (x, y) = network(nn.Dropout(0.3)), DATA[:8]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracker = sgd.track(model, optimizer, F.cross_entropy, DataLoader(DATA, 8), callbacks=[])
    tracker.observe(batch=(x, y))
    loss = (mixup if extra is mixup else plain)(model.forward, x, y)
    (loss + (penalty(model) if extra is penalty else 0)).backward()
    with pytest.raises(ValueError, match="another loss") if extra is penalty else nullcontext():
        optimizer.step()
    assert any("only on average" in note for note in tracker.run.notes) == (extra is mixup)


def longer_run(step_loss, model, after=None, **options):
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), DataLoader(DATA, 8)
    with sgd.track(
        model, optimizer, F.cross_entropy, batches, every=[12, 24, 36, 48], **options
    ) as tracker:
        for epoch in range(4):
            for x, y in batches:
                optimizer.zero_grad()
                step_loss(model, x, y, epoch).backward()
                if after:
                    after()
                optimizer.step()
    return tracker


def test_a_loss_that_changes_later_marks_the_records_while_it_lasts():
    def step_loss(model, x, y, epoch):
        return F.cross_entropy(f := model(x), y) + (0 < epoch < 3) * f.square().mean()

    with pytest.warns(RuntimeWarning, match="the loop has changed"):
        tracker = longer_run(step_loss, network(), callbacks=EIGENVALUE)
    assert tracker.run.series("loop/differs")[0] == [24, 36]
    assert tracker.run.series("hessian/converged")[1] == [1, 1, 0, 0, 1]
    assert len(tracker.run.doubts) == 1


@pytest.mark.parametrize("by_hook", [False, True])
def test_a_mask_on_the_gradient_is_a_doubt_and_gives_no_event(by_hook):
    model, mask = network(), torch.arange(4) % 2
    if by_hook:
        model[0].weight.register_hook(lambda gradient: gradient * mask)
    after = None if by_hook else lambda: model[0].weight.grad.mul_(mask)
    with pytest.warns(RuntimeWarning, match="mask"):
        tracker = longer_run(lambda m, x, y, _: plain(m, x, y), model, after)
    assert tracker.run.series("stability/converged")[1] == [0] * 5


def test_the_cures_work():
    model = network()
    prepared = run(rebinding, data=PIXELS, prepare=lambda batch: (batch[0] / 255, batch[1]))
    expected = top_eigenvalue(model, lambda m, batch: rebinding(m, *batch), [PIXELS.tensors])
    assert sharpness(prepared) == pytest.approx(expected, rel=2e-3)
    whole = run(
        lambda m, x, y: plain(m, x, y) + penalty(m),
        model=model,
        loss_fn=lambda output, y: F.cross_entropy(output, y) + penalty(model),
    )
    assert sharpness(whole) == pytest.approx(TRUE + 0.1, rel=2e-3)
    assert steps(run(rebinding, data=PIXELS, check_loop=False)) == [0, 4]


def test_a_record_from_before_the_first_step_is_withdrawn(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = DataLoader(PIXELS, 8)
    tracker = sgd.track(model, optimizer, F.cross_entropy, batches, log_dir=tmp_path, callbacks=[])
    tracker.measure()
    rebinding(model, *next(iter(batches))).backward()
    with pytest.raises(ValueError, match="prepare="):
        optimizer.step()
    assert tracker.records == sgd.load_run(tmp_path).records == []
    torch.testing.assert_close(model.state_dict(), network().state_dict())


def masked(model, x, y):
    return plain(model, x * (torch.rand_like(x) > 0.3), y)


def in_place(model, x, y):
    output = model(x.mul_(0.8 + 0.4 * torch.rand(())))
    output *= 1.0
    return F.cross_entropy(output, y)


@pytest.mark.parametrize("step_loss", [mixup, masked, in_place])
def test_augmentation_raises_no_alarm(step_loss):
    for seed in range(2):
        model = network(nn.Dropout(0.2), nn.BatchNorm1d(5))
        torch.manual_seed(seed)
        tracker = longer_run(lambda m, x, y, _: step_loss(m, x, y), model, callbacks=[])
        assert (tracker.run.setting.batch_size, tracker.run.doubts) == (8, [])
        assert not any("descends" in note for note in tracker.run.notes)


def test_erasing_with_large_values_raises_no_alarm():
    def erased(model, x, y):
        return plain(model, torch.where(torch.arange(200) < 50, 3 * torch.randn_like(x), x), y)

    data = TensorDataset(torch.rand(96, 200), Y)
    result = run(erased, model=nn.Linear(200, 3), data=data, callbacks=[]).run
    assert not result.doubts and ["change its batches" in note for note in result.notes] == [True]


@pytest.mark.parametrize("name", CASES)
def test_the_loop_of_every_case_is_recognized(name):
    torch.manual_seed(0)
    case = CASES[name]()
    forward = case.options.get("forward", lambda model, batch: (model(batch[0].clone()), batch[1]))
    size = case.options.get("batch_size")
    batch = case.data[0] if isinstance(case.data, list) else [t[:size] for t in case.data]
    optimizer = torch.optim.SGD(case.model.parameters(), 0.01)
    tracker = sgd.track(
        case.model, optimizer, case.loss_fn, case.data, callbacks=[], **case.options
    )
    before = tracker.run.setting.batch_size
    (2 * case.loss_fn(*forward(case.model, batch))).backward()
    optimizer.step()
    assert tracker.run.setting.batch_size == before
    found = [note for note in tracker.run.notes if "descends" in note or "loop's" in note]
    assert [note[:23] for note in found if "If b or k" not in note] == ["A step descends 2 times"]


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler_and_its_skipped_steps_are_no_factor(fused):
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    tracker = sgd.track(
        model, optimizer, F.cross_entropy, DataLoader(DATA, 8), callbacks=EIGENVALUE
    )
    losses = []
    for factor, (x, y) in zip([math.inf, math.inf, 1, 1, 1], DataLoader(DATA, 8), strict=False):
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast("cpu"):
            loss = factor * plain(model, x, y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    tracker.close()
    assert tracker.run.notes == [] and sharpness(tracker) == pytest.approx(TRUE, rel=2e-3)
    assert tracker.run.watched[0]["steps/clipped"] == 0


def test_a_closure_is_checked_on_its_first_call():
    model = network()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = 2 * plain(model, X, Y)
        loss.backward()
        return loss

    with sgd.track(model, optimizer, F.cross_entropy, (X, Y), callbacks=EIGENVALUE) as tracker:
        first = [optimizer.step(closure).item() for _ in range(4)]
    assert sharpness(tracker) == pytest.approx(2 * TRUE, rel=2e-3)
    assert tracker.run.watched[0]["steps/loss"] == pytest.approx(sum(first) / 4, rel=1e-5)


@pytest.mark.parametrize("given", ["wrapper", "inner"])
def test_a_compiled_model_is_checked_and_compiled_once(given):
    graphs, inner = [], network()
    torch.compiler.reset()
    compiled = torch.compile(inner, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    model = compiled if given == "wrapper" else inner
    tracker = run(lambda _, x, y: plain(compiled, x, y) / 4, 2, model=model, count=18)
    assert sharpness(tracker) == pytest.approx(TRUE / 2, rel=2e-3)
    assert tracker.run.setting.batch_size == 16 and len(graphs) == 1


def test_the_model_can_be_copied_and_pickled_meanwhile_and_keeps_no_hook():
    def copying(model, x, y):
        assert torch.equal(pickle.loads(pickle.dumps(model))(x), copy.deepcopy(model)(x))
        return plain(model, x, y)

    model = network()
    assert run(copying, model=model).run.notes == []
    assert not (model._forward_hooks or model._forward_pre_hooks)
    assert not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())


def test_a_resumed_run_keeps_what_was_inferred():
    state = run(plain, 4).state_dict()
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = DataLoader(DATA, 8, shuffle=True)
    tracker = sgd.track(model, optimizer, F.cross_entropy, batches, callbacks=EIGENVALUE)
    tracker.load_state_dict(state)
    assert tracker.run.setting.batch_size == 32
    assert tracker.measure()["hessian/lambda_1"] == pytest.approx(4 * TRUE, rel=2e-3)


def test_a_raw_batch_in_a_variable_is_not_taken_for_the_prepared_one():
    """Under batch norm both have almost the same gradient."""

    def prepare(batch):
        return batch[0] + 10, batch[1]

    model = nn.Sequential(nn.BatchNorm1d(X.shape[1]), network())
    loader, optimizer = DataLoader(DATA, 32, shuffle=True), torch.optim.SGD(model.parameters(), 0.1)
    options = {"prepare": prepare, "callbacks": EIGENVALUE}
    with sgd.track(model, optimizer, F.cross_entropy, loader, **options) as tracker:
        for batch in loader:
            optimizer.zero_grad()
            plain(model, *prepare(batch)).backward()
            optimizer.step()
    assert steps(tracker) == [0, 3]
    assert not tracker.run.doubts and not tracker.run.notes
