"""Loops as people write them for a GPU: tracked without a false alarm, and left as they were."""

import copy
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import sgd_dynamics as sgd
from tests.frameworks.alarms import false_alarms

FOLLOWED = ("The loop takes a step every 2 batches", "The loop clips")
N, BATCH, EPOCHS, SIDE = 128, 16, 3, 8
X = torch.randn(N, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0].sum(1) > 0).long() + (X[:, 1, 1] > 0.5).long()


def mlp(*middle):
    return nn.Sequential(nn.Flatten(), nn.Linear(SIDE**2, 16), *middle, nn.Tanh(), nn.Linear(16, 3))


def cnn(*middle):
    first = nn.Unflatten(1, (1, SIDE)), nn.Conv2d(1, 8, 3, padding=1), *middle, nn.Tanh()
    return nn.Sequential(*first, nn.Conv2d(8, 8, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(72, 3))


def resnet():
    enlarged = nn.Unflatten(1, (1, SIDE)), nn.Upsample(32), nn.Conv2d(1, 3, 1)
    return nn.Sequential(*enlarged, torchvision.models.resnet18(num_classes=3))


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn, self.head = kind(SIDE, 8, 2, batch_first=True, **options), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


def transformer(dropout=0.0):
    layer = nn.TransformerEncoderLayer(SIDE, 1, 16, dropout, "gelu", batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(SIDE**2, 3))


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


# Each way to feed a loop gives what `track` is told, and a function for one epoch's batches.


def from_loader(device, **options):
    loader = DataLoader(TensorDataset(X, Y), BATCH, shuffle=True, **options)
    moved = partial(torch.Tensor.to, device=device, non_blocking=True)
    return {"loader": loader}, lambda: (map(moved, batch) for batch in loader)


def from_tensors(device, kept=None):
    x, y = X.to(kept or device), Y.to(kept or device)

    def epoch():
        for rows in torch.randperm(N, device=x.device).split(BATCH):
            yield x[rows].to(device), y[rows].to(device)

    return {"loader": (x, y), "batch_size": BATCH}, epoch


def from_a_list(device):
    batches = list(zip(X.to(device).split(BATCH), Y.to(device).split(BATCH), strict=True))
    return {"loader": batches}, lambda: batches


def from_a_function(device):
    x, y = X.to(device), Y.to(device)

    def get_batch():
        rows = torch.randint(N, (BATCH,), device=device)
        return x[rows], y[rows]

    return {"loader": get_batch}, lambda: (get_batch() for _ in range(N // BATCH))


def normalized_there(device, noise=0.0):
    loader = DataLoader(TensorDataset(2 * X + 1, Y), BATCH, shuffle=True)
    mean, std = torch.ones(SIDE, device=device), torch.full((SIDE,), 2.0, device=device)

    def prepare(batch):
        x = (batch[0].to(device) - mean) / std
        return x + noise * torch.randn_like(x) if noise else x, batch[1].to(device)

    return {"loader": loader, "prepare": prepare}, lambda: map(prepare, loader)


MOMENTUM = partial(torch.optim.SGD, lr=0.1, momentum=0.9)


@dataclass
class Setup:
    """A `noisy` one draws numbers that no reference can follow."""

    build: Callable = mlp
    feed: Callable = from_loader
    optimizer: Callable = MOMENTUM
    wrap: Callable = lambda model: model
    autocast: torch.dtype | None = None
    matmul: str = "highest"
    clip: float | None = None
    accumulate: int = 1
    weights: tuple = (1.0, 1.0, 1.0)
    noisy: bool = False
    step_loss: Callable = lambda model, loss, x, y: loss(model(x), y)
    options: dict = field(default_factory=dict)


CHANNELS_LAST = partial(nn.Module.to, memory_format=torch.channels_last)
FUSED = partial(torch.optim.AdamW, lr=0.01, fused=True)
SETUPS = {
    "plain": Setup(),
    "pinned workers": Setup(feed=partial(from_loader, pin_memory=True, num_workers=2)),
    "tensors on the device": Setup(feed=from_tensors),
    "tensors on the host": Setup(feed=partial(from_tensors, kept="cpu")),
    "a list of batches": Setup(feed=from_a_list),
    "get_batch": Setup(feed=from_a_function),
    "prepare": Setup(feed=normalized_there),
    "augmentation": Setup(feed=partial(normalized_there, noise=0.1), noisy=True),
    "class weights": Setup(weights=(1.0, 1.2, 0.8)),
    "TF32": Setup(transformer, matmul="high"),
    "bfloat16": Setup(transformer, autocast=torch.bfloat16),
    "float16": Setup(cnn, autocast=torch.float16, clip=0.5, accumulate=2),
    "fused float16": Setup(optimizer=FUSED, autocast=torch.float16),
    "Adam": Setup(optimizer=partial(torch.optim.Adam, lr=0.01)),
    "capturable": Setup(optimizer=partial(torch.optim.Adam, lr=0.01, capturable=True)),
    "channels last": Setup(cnn, wrap=CHANNELS_LAST),
    "batch norm": Setup(lambda: cnn(nn.BatchNorm2d(8)), noisy=True),
    "dropout": Setup(lambda: mlp(nn.Dropout(0.2)), noisy=True),
    "attention dropout": Setup(partial(transformer, 0.1), autocast=torch.bfloat16, noisy=True),
    "LSTM": Setup(partial(Recurrent, nn.LSTM)),
    "GRU float16": Setup(partial(Recurrent, nn.GRU), autocast=torch.float16),
    "LSTM dropout": Setup(partial(Recurrent, nn.LSTM, dropout=0.3), noisy=True),
    "checkpointed": Setup(lambda: Checkpointed(*mlp(nn.Dropout(0.2))), noisy=True),
    "compiled": Setup(lambda: mlp(nn.Dropout(0.2)), wrap=torch.compile, noisy=True),
    "CUDA graphs": Setup(wrap=partial(torch.compile, mode="reduce-overhead")),
    "DataParallel": Setup(wrap=nn.DataParallel),
}


DEEP = {
    "plain": Setup(),
    "channels last": Setup(wrap=CHANNELS_LAST),
    "bfloat16": Setup(wrap=CHANNELS_LAST, autocast=torch.bfloat16),
}


def weighted_loss(weights, output, y):
    return F.cross_entropy(output, y, weights, reduction="none").mean()


def flat(parts):
    return torch.cat([part.flatten() for part in parts])


def train(setup, device, tracked):
    """The tracker, the model at its start and its end, and where the random streams stand."""
    torch.manual_seed(0)
    first = setup.build()
    plain = copy.deepcopy(first).to(device)
    model, (told, epoch) = setup.wrap(plain), setup.feed(device)
    optimizer = setup.optimizer(model.parameters())
    loss = partial(weighted_loss, torch.tensor(setup.weights, device=device))
    scaler = torch.amp.GradScaler(device, 2.0**18, enabled=setup.autocast == torch.float16)
    options = {"every": 8, **told, **setup.options}
    with sgd.track(model, optimizer, loss, **options) if tracked else nullcontext() as tracker:
        for count, (x, y) in enumerate((batch for _ in range(EPOCHS) for batch in epoch()), 1):
            with torch.autocast(device, setup.autocast, enabled=bool(setup.autocast)):
                value = setup.step_loss(model, loss, x, y) / setup.accumulate
            scaler.scale(value).backward()
            if count % setup.accumulate == 0:
                if setup.clip:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), setup.clip)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    return tracker, first, plain, (torch.rand(2), torch.rand(2, device=device))


def true_values(model, setup):
    """The loss and λ₁ on all the data, by ARPACK in float64 on the host."""
    model = copy.deepcopy(model).cpu().double()
    weights, classes = list(model.parameters()), torch.tensor(setup.weights).double()
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        loss = weighted_loss(classes, model(X.double()), Y)
    gradient = flat(torch.autograd.grad(loss, weights, create_graph=True))

    def product(vector):
        parts = torch.autograd.grad(gradient, weights, torch.tensor(vector), retain_graph=True)
        return flat(parts).numpy()

    hessian = LinearOperator((len(gradient),) * 2, product, dtype=float)
    return {"probe/loss": loss.item(), "hessian/lambda_1": eigsh(hessian, 1, which="LA")[0][0]}


@pytest.fixture(autouse=True)
def _repeatable_kernels(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    yield
    torch.set_float32_matmul_precision("highest")


def assert_tracked_well(setup, device, whole=lambda model: model):
    torch.set_float32_matmul_precision(setup.matmul)
    _, _, expected, streams = train(setup, device, tracked=False)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        tracker, first, last, after = train(setup, device, tracked=True)
    last, expected = whole(last), whole(expected)
    torch.testing.assert_close(
        (last.state_dict(), after), (expected.state_dict(), streams), rtol=0, atol=0
    )
    assert [alarm for alarm in false_alarms(tracker) if not alarm.startswith(FOLLOWED)] == []
    assert not any(record.get("loop/differs") for record in tracker.records)
    for record, model in [(tracker.records[0], first), (tracker.records[-1], last)]:
        for key, value in true_values(model, setup).items():
            room = 4 * record.get(f"{key}_stderr", 0) + (0.2 if setup.noisy else 0.01) * value
            assert record[key] == pytest.approx(value, abs=room), (record["step"], key)


@pytest.mark.parametrize("name", SETUPS)
def test_an_ordinary_loop(name, gpu):
    assert_tracked_well(SETUPS[name], gpu)


@pytest.mark.parametrize("name", DEEP)
def test_rounding_in_a_deep_network_is_no_other_loss(name, gpu, monkeypatch):
    """There TF32 moves the first layers' gradients by a tenth, and bfloat16 by a third."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    setup = replace(
        DEEP[name],
        build=resnet,
        optimizer=partial(MOMENTUM, lr=1e-3),
        options={"callbacks": [], "every": []},
    )
    assert false_alarms(train(setup, gpu, tracked=True)[0]) == []
    with pytest.raises(ValueError, match="another loss term"):
        train(replace(setup, step_loss=SLIPS["a missing term"]), gpu, tracked=True)


@pytest.fixture
def _one_rank(gpu):
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("_one_rank")
def test_ddp(gpu):
    assert_tracked_well(Setup(wrap=DistributedDataParallel), gpu)


@pytest.mark.usefixtures("_one_rank")
def test_fsdp(gpu):
    def whole(sharded):
        model = mlp()
        model.load_state_dict({name: p.full_tensor() for name, p in sharded.state_dict().items()})
        return model

    assert_tracked_well(Setup(wrap=fully_shard), gpu, whole)


SLIPS = {
    "scaled inputs": lambda model, loss, x, y: loss(model(2 * x), y),
    "a missing term": lambda model, loss, x, y: loss(z := model(x), y) + z.square().mean(),
    "other targets": lambda model, loss, x, y: loss(model(x), (y + 1) % 3),
}


@pytest.mark.parametrize(
    "name", ["plain", "bfloat16", "fused float16", "dropout", "LSTM dropout", "compiled"]
)
@pytest.mark.parametrize("slip", SLIPS)
def test_a_loop_that_descends_another_loss_is_refused(slip, name, gpu):
    with pytest.raises(ValueError, match=r"prepare=|loss_fn"):
        train(replace(SETUPS[name], step_loss=SLIPS[slip]), gpu, tracked=True)


def test_labels_that_the_loop_shifts_are_refused_and_the_device_stays_usable(gpu):
    model, data = mlp().to(gpu), (X.to(gpu), Y.to(gpu) + 1)
    optimizer = MOMENTUM(model.parameters())
    with (
        pytest.raises((ValueError, IndexError), match="out of bounds"),
        sgd.track(model, optimizer, F.cross_entropy, data, batch_size=BATCH),
    ):
        F.cross_entropy(model(data[0][:BATCH]), data[1][:BATCH] - 1).backward()
        optimizer.step()
    assert model(data[0]).isfinite().all()


def test_a_loop_that_holds_its_indices_is_tracked_and_the_device_stays_usable(gpu):
    """The check tries them as labels. Adam keeps its count of steps on the host."""
    model, x, y = nn.Linear(SIDE, 3).to(gpu), X[:32, 0].to(gpu), Y[:32].to(gpu)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with sgd.track(model, optimizer, F.cross_entropy, (x, y), batch_size=8, every=[]) as tracker:
        for rows in torch.randperm(32, device=gpu).repeat(2).split(8):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    assert false_alarms(tracker) == []
    loss = F.cross_entropy(model(x), y).item()
    assert tracker.records[-1]["probe/loss"] == pytest.approx(loss, rel=1e-5)
