"""What measuring adds to a whole run, from the command line and in a loop of one's own."""

import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import sgd_dynamics as sgd
from benchmarks.timing import once, race
from benchmarks.workloads import Sources
from sgd_dynamics.experiments.config import DataConfig
from sgd_dynamics.experiments.data import load_data
from sgd_dynamics.experiments.models import build_model

LR, BATCH_SIZE, STEPS = 0.05, 128, 5000
PROBE_GAP = 8


def _command(name: str, flags: list[str], sources: Sources) -> str:
    """Each in a process of its own, as a user would time it."""
    flags += ["--data-dir", str(sources.data_dir), "--device", sources.device]
    command = [sys.executable, "-m", "sgd_dynamics", "train", *flags]
    run = partial(subprocess.run, check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as out:
        never = once(lambda: run([*command, "--every", "never", "--out", f"{out}/a"])).seconds
        measured = once(lambda: run([*command, "--out", f"{out}/b"])).seconds
        count = len(sgd.load_run(f"{out}/b").records)
    ratio = measured / never
    return f"{name}: {measured:.1f} s with {count} measurements, {ratio:.2f}x {never:.1f} s without"


def _loop(kind: str, data: TensorDataset, device: str, tracked: bool, steps: int = STEPS) -> int:
    model = build_model(kind, (1, 28, 28), 10).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    loader = DataLoader(data, BATCH_SIZE, sampler=sgd.RandomReshuffle(data))
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    with sgd.track(model, optimizer, F.cross_entropy, loader) if tracked else nullcontext() as run:
        for x, y in itertools.islice(batches, steps):
            optimizer.zero_grad()
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
    return len(run.records) if tracked else 0


def _between_measurements(kind: str, data: TensorDataset, device: str) -> str:
    """What watching each step adds, and what one probe of a step costs."""
    x, y = (tensor[:BATCH_SIZE].to(device) for tensor in data.tensors)

    def steps(callbacks: list | None) -> Callable[[], None]:
        model = build_model(kind, (1, 28, 28), 10).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        if callbacks is not None:
            options = {"batch_size": BATCH_SIZE, "every": [], "examples": 4 * BATCH_SIZE}
            sgd.track(model, optimizer, F.cross_entropy, data, callbacks=callbacks, **options)

        def run() -> None:
            for _ in range(8 * PROBE_GAP):
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()

        run()
        return run

    kinds = {"plain": None, "watched": [], "probed": [sgd.callbacks.StepProbe(every=PROBE_GAP)]}
    times = race({name: steps(callbacks) for name, callbacks in kinds.items()}, share=2)
    plain, watched, probed = (timed.seconds for timed in times.values())
    probe = PROBE_GAP * (probed - watched) / plain
    return f"On the {kind}, watching adds {watched / plain - 1:.1%}; a probe is {probe:.1f} steps"


def lines(sources: Sources) -> Iterator[str]:
    readme = "--data mnist --sampler flip-flop-single-shuffle --batch-size 128 --epochs 10"
    yield _command("The README's MNIST command", readme.split(), sources)
    images = ["--data", sources.cifar10, "--model", "cnn", "--train-size", "2000"]
    yield _command("train --model cnn on 2,000 CIFAR-10 images", images, sources)
    data = TensorDataset(*load_data(DataConfig(data="mnist", data_dir=sources.data_dir)).train)
    for kind in ("mlp", "cnn"):
        _loop(kind, data, sources.device, tracked=False, steps=10)  # so that all is imported
        yield _between_measurements(kind, data, sources.device)
        plain, tracked = (once(partial(_loop, kind, data, sources.device, t)) for t in (0, 1))
        yield (
            f"track on the {kind}, {STEPS:,} steps: {tracked.result} measurements add "
            f"{tracked.seconds / plain.seconds - 1:.0%} to {plain.seconds:.1f} s"
        )
