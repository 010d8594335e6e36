"""Loops that are told by their loss's graph, where a step's gradient alone would mislead."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sgd_dynamics as sgd
from sgd_dynamics.tracker.loop_check import words
from tests.frameworks.alarms import false_alarms
from tests.tracker.dense import EIGENVALUE
from tests.tracker.loops import marked, plain, run
from tests.tracker.training import network, train


def zeros():
    model = nn.Linear(4, 3)
    for weight in model.parameters():
        nn.init.zeros_(weight)
    return model


IDLE = {
    "sum to zero": lambda model, output: model.weight.sum(0).square().sum(),
    "a far bound": lambda model, output: 100 * (output - 50).relu().square().mean(),
    "a factor of zero": lambda model, output: 0.0 * output.square().mean(),
    "and a second pass": lambda model, output: 0.0 * model(model.latest).square().mean(),
    "nothing": lambda model, output: 0,
}


@pytest.mark.parametrize("name", IDLE)
def test_a_term_without_a_gradient_opens_the_verdict(name):
    def body(model, x, y, _):
        model.latest = x
        (F.cross_entropy(output := model(x), y) + IDLE[name](model, output)).backward()

    tracker = run(body, steps=4, model=zeros())
    assert str(tracker.summary()).startswith(words.DORMANT[:80]) == (name != "nothing")


def test_two_backward_passes_over_one_call_are_one_batch():
    def body(model, x, y, _):
        output = model(x)
        (0.3 * F.cross_entropy(output, y)).backward(retain_graph=True)
        (0.7 * F.cross_entropy(output, y)).backward()

    assert false_alarms(run(body, steps=64, every=[])) == []


def contrastive(output, y):
    return F.cross_entropy(output @ output.T + (y[:, None] == y), torch.arange(len(y)))


@pytest.mark.parametrize("descended", [contrastive, F.cross_entropy])
def test_a_gradient_cache_is_checked_on_its_whole_batch(descended):
    def body(model, x, y, _):
        cached = model(x).detach().requires_grad_()
        descended(cached, y).backward()
        for piece, slopes in zip(x.split(4), cached.grad.split(4), strict=True):
            model(piece).backward(slopes)

    tracker = run(body, steps=12, loss_fn=contrastive)
    assert tracker.run.setting.batch_size == 16
    assert bool(tracker.run.doubts) == all(marked(tracker)) == (descended is not contrastive)


def test_a_scale_at_which_only_the_undivided_loss_overflows_is_repeated():
    model, scaler = network(), torch.amp.GradScaler("cpu", 2.0**20)
    x, y = torch.randn(8, 4), torch.arange(8) % 3
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with sgd.track(model, optimizer, F.cross_entropy, (x, y), callbacks=[]) as tracker:
        with torch.autocast("cpu", torch.float16):
            loss = plain(model, x, y) / 32
        scaler.scale(loss).backward()
        scaler.step(optimizer)
    assert false_alarms(tracker) == [
        "A step descends 0.03125 times the loss, and that is what was measured."
    ]


def other_kernels(change):
    """Compiles a network so that each argument of its graph first goes through `change`."""
    torch.compiler.reset()
    compile_plainly = torch._dynamo.lookup_backend("aot_eager")

    def backend(graph, inputs):
        compiled = compile_plainly(graph, inputs)
        return lambda *args: compiled(*map(change, args))

    return partial(torch.compile, backend=backend)


def deep():
    torch.manual_seed(0)
    blocks = [(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()) for _ in range(8)]
    return nn.Sequential(nn.Linear(4, 32), *sum(blocks, ()), nn.Linear(32, 3))


def rounds_otherwise():
    """In bfloat16, a change far below its rounding moves this network's gradient by a third."""
    return other_kernels(lambda t: t * (1 + 1e-4) if isinstance(t, nn.Parameter) else t)(deep())


def draws_otherwise():
    return other_kernels(lambda t: (torch.rand(1), t)[1])(network(nn.Dropout()))


@pytest.mark.parametrize("build", [rounds_otherwise, draws_otherwise])
def test_kernels_of_the_loops_own_are_no_other_loss_and_hide_none(build):
    def body(extra, model, x, y, _):
        with torch.autocast("cpu", enabled=build is rounds_otherwise):
            loss = F.cross_entropy(output := model(x), y) + extra * output.float().square().mean()
        (loss / 2).backward()

    (alarm,) = false_alarms(run(partial(body, 0), steps=3, model=build()))
    assert alarm.startswith("A step descends 0.5 times")
    with pytest.raises(ValueError, match="On the loop's own outputs"):
        run(partial(body, 1), steps=1, model=build())


def test_a_mean_over_a_batchs_rare_examples_has_the_error_of_its_grouping():
    """Over shuffles, it is their mean over all the data times the chance that a batch has one."""

    def hurdle(output, y):
        common = F.binary_cross_entropy_with_logits(output[:, 0], (y > 0).float())
        return common + F.mse_loss(output[y > 0, 1], y[y > 0]) if (y > 0).any() else common

    x, y = torch.randn(1024, 4), 1.0 * (torch.arange(1024) % 50 == 7)
    rare = F.pad(x[y > 0], (0, 1), value=1).double()
    chance = 1 - math.comb(1024 - len(rare), 32) / math.comb(1024, 32)
    expected = 2 * chance * torch.linalg.eigvalsh(rare.T @ rare / len(rare))[-1]
    model, batches = nn.Linear(4, 2), DataLoader(TensorDataset(x, y), 32, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with sgd.track(model, optimizer, hurdle, batches, callbacks=EIGENVALUE) as tracker:
        train(model, optimizer, [next(iter(batches))], loss_fn=hurdle)
    for record in tracker.records:
        assert abs(record["hessian/lambda_1"] - expected) < 3 * record["hessian/lambda_1_stderr"]
