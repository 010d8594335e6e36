import copy
import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook
from torchvision.transforms import functional as TF

import sgd_dynamics as sgd
from sgd_dynamics.experiments.assembly import build_loop
from sgd_dynamics.experiments.augmentation import Augmentation
from sgd_dynamics.experiments.checkpoint import load_checkpoint
from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.data import load_data
from sgd_dynamics.experiments.models import half_squared_error
from sgd_dynamics.experiments.muon import MuonWithAdamW
from sgd_dynamics.experiments.recipe import measured_examples
from sgd_dynamics.experiments.train import train
from tests.experiments.runs import TINY, contents

SMALL = TrainConfig(**TINY, width=2)
RECIPE = replace(SMALL, augment="crop-flip", padding=1, label_smoothing=0.1, clip=0.5, warmup=1)


def variants(image, padding):
    """Every crop and flip of `image`, by torchvision."""
    padded, sides = TF.pad(image, [padding]), range(2 * padding + 1)
    crops = [TF.crop(padded, top, left, *image.shape[1:]) for top in sides for left in sides]
    return torch.stack([*crops, *map(TF.hflip, crops)])


def test_every_crop_and_flip_is_drawn_equally_often():
    n, image = 3600, torch.randn(2, 4, 5)
    augmentation, images = Augmentation(n, 1, True, seed=0), image.expand(n, -1, -1, -1)
    drawn = augmentation.at_step(images, torch.arange(n), 0, 0)
    matches = (drawn[:, None] == variants(image, 1)).flatten(2).all(2)
    assert (matches.sum(1) == 1).all()
    assert (matches.sum(0) - n / 18).abs().max() < 4 * math.sqrt(n / 18)
    for place in [(0, 1), (1, 0)]:
        same = (augmentation.at_step(images, torch.arange(n), *place) == drawn).flatten(1).all(1)
        assert same.float().mean() == pytest.approx(1 / 18, abs=0.02)


def test_the_loop_takes_the_steps_of_a_usual_script():
    config = replace(RECIPE, augment="none", schedule="cosine", optimizer="nesterov", lr=0.5)
    data = load_data(config)
    loop, (x, y) = build_loop(config, data), data.train
    model = copy.deepcopy(loop.model)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9, nesterov=True)
    batches = [rows for epoch in range(3) for rows in loop.sampler.order(epoch).split(8)]
    for step, rows in enumerate(batches):
        cosine = math.cos(math.pi * step / 24) ** 2
        optimizer.param_groups[0]["lr"] = 0.5 * min(1, (step + 1) / 4) * cosine
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows], label_smoothing=0.1).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    loop.advance(12)
    torch.testing.assert_close(loop.model.state_dict(), model.state_dict())


@pytest.mark.parametrize("schedule", ["constant", "cosine", "step", "power"])
def test_after_a_warm_up_the_rate_is_the_schedules(schedule):
    config, data = replace(SMALL, schedule=schedule), load_data(SMALL)
    loops = [build_loop(replace(config, warmup=warmup), data) for warmup in (0, 0.5)]
    plain, warmed = (
        [lp.scheduler and lp.scheduler.get_last_lr()[0] for _ in lp.run(11)] for lp in loops
    )
    assert warmed == pytest.approx([rate or 0.1 for rate in plain])


def test_smoothed_labels_under_the_squared_error():
    loss = half_squared_error(torch.zeros(1, 4), torch.tensor([2]), label_smoothing=0.2)
    assert loss.item() == pytest.approx((0.85**2 + 3 * 0.05**2) / 2)


def test_muon_agrees_with_pytorchs_on_flattened_kernels():
    ours = [torch.randn(shape) for shape in [(6, 2, 3, 3), (6,), (9, 4), (3, 9)]]
    theirs = [(p.flatten(1) if p.ndim > 1 else p).clone() for p in ours]
    start = [p.clone() for p in theirs]
    optimizers = [
        MuonWithAdamW(ours, lr=0.01, momentum=0.95, weight_decay=0.5),
        torch.optim.Muon(theirs[::2], 0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[1::2], 0.01, weight_decay=0.5),
    ]
    for _ in range(5):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.view_as(other).clone()
        for optimizer in optimizers:
            optimizer.step()
    # PyTorch orthogonalizes in bfloat16, which has under three digits.
    for one, other, before, error in zip(ours, theirs, start, [0.03, 1e-4] * 2, strict=True):
        assert (one.view_as(other) - other).norm() < error * (other - before).norm()


@pytest.mark.parametrize("batch_size", [8, "full"])
def test_the_tracker_measures_the_smoothed_loss_on_augmented_images(tmp_path, batch_size):
    config = replace(RECIPE, examples="all", batch_size=batch_size, out=tmp_path)
    data = load_data(config)
    train(config, callbacks=[sgd.callbacks.HessianEigenvalues(k=1)])
    images = torch.stack([image for image, _ in list(measured_examples(config, data))])
    pairs = zip(images, data.train[0], strict=True)
    found = [(variants(plain, 1) == image).flatten(1).all(1).nonzero()[0] for image, plain in pairs]
    assert len(torch.cat(found).unique()) > 10

    model = build_loop(config, data).model
    model.load_state_dict(load_checkpoint(tmp_path)["model"])
    weights = dict(model.named_parameters())

    def loss(theta):
        parts = zip(
            weights.items(), theta.split([p.numel() for p in weights.values()]), strict=True
        )
        named = {name: part.view_as(p) for (name, p), part in parts}
        outputs = torch.func.functional_call(model, named, images.double())
        return F.cross_entropy(outputs, data.train[1], label_smoothing=0.1)

    theta = nn.utils.parameters_to_vector(weights.values()).detach().double()
    top = torch.linalg.eigvalsh(torch.func.hessian(loss)(theta))[-1]
    record = sgd.load_run(tmp_path).records[-1]
    assert record["probe/loss"] == pytest.approx(loss(theta).item(), rel=1e-5)
    assert record["hessian/lambda_1"] == pytest.approx(top.item(), rel=1e-2)


def test_the_whole_recipe_resumes_exactly(tmp_path):
    config = replace(RECIPE, model="cnn", optimizer="muon", precision="bf16", schedule="step")
    config = replace(config, sampler="block-shuffle-2-shard-4", keep_checkpoints=True)
    whole = train(replace(config, out=tmp_path / "whole"), callbacks=[])
    steps = iter(range(1, 100))

    def press_ctrl_c(*_):
        if next(steps) == 7:
            raise KeyboardInterrupt

    with register_optimizer_step_post_hook(press_ctrl_c):
        assert train(replace(config, out=tmp_path / "cut"), callbacks=[]).status == "interrupted"
    resumed = train(replace(config, out=tmp_path / "cut", resume=True), callbacks=[])

    kept = sorted((resumed.out / "checkpoints").iterdir())
    assert [load_checkpoint(file)["step"] for file in kept] == list(range(13))
    weights = load_checkpoint(whole.out)["model"]
    torch.testing.assert_close(load_checkpoint(kept[-1])["model"], weights, rtol=0, atol=0)
    assert contents(resumed.out)["records.jsonl"] == contents(whole.out)["records.jsonl"]


def test_mixed_precision_computes_in_bfloat16_and_keeps_float32_weights():
    loop = build_loop(replace(SMALL, precision="bf16"), load_data(SMALL))
    seen = []
    loop.model.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    loop.advance(1)
    assert seen == [torch.bfloat16]
    assert {p.dtype for p in loop.model.parameters()} == {torch.float32}


def test_sorting_by_class_keeps_each_label_with_its_input():
    plain, stored = (load_data(replace(SMALL, sort_by_class=flag)).train for flag in (False, True))
    assert stored[1].tolist() == sorted(plain[1].tolist())
    for label in range(10):
        torch.testing.assert_close(stored[0][stored[1] == label], plain[0][plain[1] == label])
