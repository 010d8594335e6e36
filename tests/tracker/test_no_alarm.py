"""Loops that look as if they left the tracker's loss or data, and do not."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import sgd_dynamics as sgd
from tests.curvature.models import Net
from tests.tracker.loops import FEW, OTHER_X, Jittered, X, Y, marked, plain, pooling, run
from tests.tracker.training import network, train


def logs_saliency(model, x, y, _):
    torch.autograd.grad(model(probe := x.clone().requires_grad_()).sum(), probe)
    plain(model, x, y).backward()


def test_a_chain_of_streams_without_lengths_is_read():
    class Part(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    batches = DataLoader(torch.utils.data.ChainDataset([Part(), Part()]), 64)
    with sgd.track(network(), None, F.cross_entropy, batches, callbacks=[]) as tracker:
        assert tracker.run.setting.n == 512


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


def test_a_change_of_the_inputs_that_forward_makes_too_is_none():
    def forward(model, batch):
        return model(batch[0].tanh()), batch[1]

    tracker = run(lambda m, x, y, _: plain(m, x.tanh(), y).backward(), forward=forward)
    assert tracker.run.notes == tracker.run.doubts == []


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


def test_an_augmented_input_beside_an_index_is_not_taken_for_a_changed_target():
    model, data = network(), TensorDataset(torch.arange(256), X, Y)
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), DataLoader(data, 32, True)
    options = {"forward": lambda m, batch: (m(batch[1]), batch[2]), "callbacks": []}
    with sgd.track(model, optimizer, F.cross_entropy, batches, **options) as tracker:
        train(model, optimizer, ((x + 0.3 * torch.randn_like(x), y) for _, x, y in batches))
    assert not tracker.run.doubts and "as you passed it" in str(tracker.summary())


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


def test_a_forward_never_moves_the_loops_iterators_or_engines():
    model, engine, others = network(), torch.quasirandom.SobolEngine(4), iter(X.split(8))
    sgd.Objective(
        model, None, (X, Y), forward=lambda m, _: m(engine.draw(8)).square().mean()
    ).loss()
    with pytest.raises(ValueError, match="from an iterator"):
        sgd.Objective(model, None, (X, Y), forward=lambda m, _: m(next(others)).mean()).loss()
    assert engine.num_generated == 0 and next(others).equal(X[:8])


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


def test_targets_that_prepare_whitens_in_each_batch_are_no_mismatch():
    def prepare(batch):
        return batch[0], batch[1] - batch[1].mean(0)

    def body(model, x, y, index):
        F.mse_loss(model(x), prepare((x, y))[1]).backward()

    tracker = run(body, data=TensorDataset(X, X[:, 1:]), loss_fn=F.mse_loss, prepare=prepare)
    assert not any(marked(tracker)) and tracker.records[-1]["probe/loss_stderr"] > 0


def test_noise_from_a_generator_of_the_models_own_is_no_change_of_the_loss():
    def forward(m, x):
        return m.body(x) + 3 * torch.randn(len(x), 3, generator=m.generator)

    model = Net(forward, body=network())
    model.generator = torch.Generator().manual_seed(0)
    tracker = run(lambda m, x, y, _: plain(m, x, y).backward(), 48, model, every=4)
    assert tracker.run.changed is None


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_summed_loss_that_grows_with_the_batch_is_no_collapse(reduction):
    model, loss_fn = network(), torch.nn.CrossEntropyLoss(reduction=reduction)
    optimizer, options = torch.optim.SGD(model.parameters(), 1e-3), {"callbacks": [], "every": 16}
    tracker = sgd.track(model, optimizer, loss_fn, (X, Y), batch_size=8, **options)
    with warnings.catch_warnings(action="ignore"), tracker:
        for size in [8, 32, 32, 32, 32, 32, 32]:
            batches = [(X[rows], Y[rows]) for rows in torch.randperm(256).split(size)]
            train(model, optimizer, batches, loss_fn=loss_fn)
    verdict = " ".join(str(tracker.summary()).split())
    assert tracker.records[-1]["loop/batch_size"] == 32 and "COLLAPSED" not in verdict
    assert ("the loss as it was at each step" in verdict) == (reduction == "sum")


@pytest.mark.parametrize("restored", [False, True])
def test_noise_that_follows_every_step_does_not_mark_the_closing_record(restored):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    tracker = sgd.track(model, optimizer, F.cross_entropy, [(X, Y)], callbacks=[], every=[])
    with warnings.catch_warnings(action="ignore"), tracker:
        for _ in range(8):
            train(model, optimizer, [(X, Y)])
            for weight in model.parameters():
                weight.data += 0.01 * torch.randn_like(weight)
        if restored:
            model[0].reset_parameters()
    assert marked(tracker) == [False, restored]


@pytest.mark.parametrize("seed", range(4))
def test_a_scale_that_forward_draws_for_each_batch_is_no_change_of_the_inputs(seed):
    def forward(model, batch):
        return model(batch[0] * random.choice([0.5, 1, 3])), batch[1]

    model, batches = network(), DataLoader(TensorDataset(X, Y), 128, shuffle=True)
    optimizer, options = torch.optim.SGD(model.parameters(), 0.02), {"forward": forward}
    random.seed(seed)
    with sgd.track(model, optimizer, F.cross_entropy, batches, callbacks=[], **options) as tracker:
        for batch in (batch for _ in range(12) for batch in batches):
            optimizer.zero_grad()
            F.cross_entropy(*forward(model, batch)).backward()
            optimizer.step()
    assert not tracker.run.doubts and "seems to change" not in str(tracker.summary())
