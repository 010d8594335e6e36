"""With or without a tracker, a script ends on the same bits."""

import gc
import random
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import sgd_dynamics as sgd
from tests.tracker.training import dataset, loader, network


class Augmented(Dataset):
    """Draws from all three global random streams."""

    data = dataset(32)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + 0.1 * (torch.randn(4) + random.random() + np.random.rand()), y


def noisy_callback(context):
    draws = torch.rand((), device=context.objective.device) + torch.rand(())
    return {"noise": draws + random.random() + np.random.rand()}


def script(log_dir, device, workers=0, autocast=False, accumulate=1, compiled=False, adam=False):
    """Everything that a run leaves behind. It is tracked if there is a `log_dir`."""
    random.seed(0)
    np.random.seed(0)
    plain = network(nn.BatchNorm1d(5), nn.ReLU(inplace=True), nn.Dropout(0.3)).to(device)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    if compiled:
        torch.compiler.reset()
    model = torch.compile(plain, backend=backend) if compiled else plain
    batches = DataLoader(Augmented(), 8, shuffle=True, num_workers=workers)
    kind, options = (torch.optim.AdamW, {}) if adam else (torch.optim.SGD, {"momentum": 0.9})
    optimizer = kind(model.parameters(), 0.3, **options)
    scaler = torch.amp.GradScaler(device, enabled=autocast)
    tracker = log_dir and sgd.track(
        model,
        optimizer,
        F.cross_entropy,
        batches,
        every=4 // accumulate + 1,
        log_dir=log_dir,
        examples=16,
        accumulate=accumulate,
        callbacks=[*sgd.callbacks.defaults(), noisy_callback],
    )
    seen = []
    with tracker or nullcontext():
        for _ in range(2):
            for index, (x, y) in enumerate(batches):
                if index % accumulate == 0:
                    optimizer.zero_grad()
                seen.append(x)
                x, y = x.to(device), y.to(device)
                with torch.autocast(device, enabled=autocast):
                    scaler.scale(F.cross_entropy(model(x), y) / accumulate).backward()
                    if (index + 1) % accumulate == 0:
                        scaler.step(optimizer)
                        scaler.update()
        model.eval()
    if tracker:
        assert not any(key.startswith("error/") for record in tracker.records for key in record)
        assert len(tracker.records) >= 3
    return {
        "model": plain.state_dict(),
        "gradients": [p.grad for p in model.parameters()],
        "optimizer": optimizer.state_dict()["state"],
        "modes": [module.training for module in plain.modules()],
        "data": seen,
        "streams": [
            torch.get_rng_state(),
            torch.rand(2, device=device),
            random.random(),
            np.random.rand(),
        ],
        "compilations": len(graphs),
    }


@pytest.mark.parametrize(
    "options",
    [{}, {"workers": 1}, {"autocast": True}, {"accumulate": 2, "adam": True}, {"compiled": True}],
    ids=str,
)
def test_training_is_the_same_bit_for_bit(options, device, tmp_path):
    with_tracker, without = script(tmp_path, device, **options), script(None, device, **options)
    torch.testing.assert_close(with_tracker, without, rtol=0, atol=0)


def test_a_step_under_inference_mode_is_measured():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracker = sgd.track(model, optimizer, F.cross_entropy, loader(), every=1)
    with torch.inference_mode():
        optimizer.step()
    first, second = tracker.records
    assert second["hessian/lambda_1"] == pytest.approx(first["hessian/lambda_1"], rel=2e-3)


def test_measurements_leave_no_tensors_behind_even_without_the_garbage_collector():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracker = sgd.track(model, optimizer, F.cross_entropy, loader(), every=1, examples=16)

    def tensors_after(count):
        for _ in range(count):
            optimizer.step()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    gc.disable()
    try:
        assert tensors_after(8) == tensors_after(8)
    finally:
        gc.enable()
    assert len(tracker.records) == 17


def test_loading_a_public_name_draws_nothing():
    script = """
import random, numpy, torch
def draws(code):
    random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
    exec(code, {})
    return random.random(), numpy.random.rand(), torch.rand(()).item()
assert draws("from sgd_dynamics import *") == draws("")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
