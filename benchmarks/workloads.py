"""Checkpoints of real training runs, and the examples to measure them on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sgd_dynamics as sgd
from benchmarks import networks
from sgd_dynamics.experiments.config import DataConfig
from sgd_dynamics.experiments.data import load_data
from sgd_dynamics.experiments.loop import Loop, tensor_loss
from sgd_dynamics.experiments.models import build_model

BATCH_SIZE = 64
TRAIN_SIZE = 8192
CHECKPOINTS = (220, 240)  # the first only supplies a warm start


@dataclass(frozen=True)
class Recipe:
    data: str
    build: Callable[[], nn.Module]
    lr: float
    size: int


def _built_in(name: str) -> Callable[[], nn.Module]:
    return partial(build_model, name, (3, 32, 32), 10)


RECIPES = {
    "mlp": Recipe("cifar10", _built_in("mlp"), 0.02, 512),
    "cnn": Recipe("cifar10", _built_in("cnn"), 0.05, 128),
    "resnet20": Recipe("cifar10", _built_in("resnet20"), 0.05, 64),
    "transformer": Recipe("mnist", networks.Transformer, 0.05, 64),
    "vgg": Recipe("cifar10", networks.vgg, 0.02, 256),
    "lstm": Recipe("mnist", networks.RowReader, 0.5, 512),
    "mixer": Recipe("cifar10", networks.Mixer, 0.05, 128),
    "mobile": Recipe("cifar10", networks.mobile, 0.05, 256),
}


@dataclass(frozen=True)
class Sources:
    data_dir: Path = Path("data")
    """Where torchvision keeps MNIST and CIFAR-10."""
    cifar10: str = "cifar10"
    """The name, or an image folder that holds CIFAR-10."""
    cache: Path = Path("runs/benchmark")
    """Where checkpoints and references are kept between runs."""
    device: str = "cpu"

    def cached(self, name: str, compute: Callable[[], object]) -> object:
        path = self.cache / f"{name}.pt"
        if not path.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            torch.save(compute(), path)
        return torch.load(path, map_location=self.device, weights_only=True)

    def examples(self, data: str) -> tuple[Tensor, Tensor]:
        source = self.cifar10 if data == "cifar10" else data
        config = DataConfig(data=source, data_dir=self.data_dir, train_size=TRAIN_SIZE, test_size=1)

        def shuffled() -> list[Tensor]:
            order = sgd.SingleShuffle(TRAIN_SIZE).order(0)
            return [tensor[order] for tensor in load_data(config).train]

        return tuple(self.cached(data, shuffled))


@dataclass
class Workload:
    """`model` holds the last checkpoint until `load` is called. The loss is cross-entropy."""

    kind: str
    model: nn.Module
    x: Tensor
    y: Tensor
    checkpoints: list[dict[str, Tensor]]
    sources: Sources
    latest: sgd.Objective | None = None

    @property
    def name(self) -> str:
        return f"{self.kind}-{len(self.x)}"

    @property
    def has_batch_statistics(self) -> bool:
        return any(isinstance(m, nn.BatchNorm2d) and m.training for m in self.model.modules())

    @property
    def population(self) -> tuple[Tensor, Tensor]:
        """All the examples that the model was trained on."""
        return self.sources.examples(RECIPES[self.kind].data)

    def load(self, checkpoint: int) -> None:
        self.model.load_state_dict(self.checkpoints[checkpoint])

    def objective(self) -> sgd.Objective:
        """As along a run, it keeps the checks of the one before."""
        data, options = (self.x, self.y), {"batch_size": BATCH_SIZE, "like": self.latest}
        objective = sgd.Objective(self.model, F.cross_entropy, data, **options)
        self.latest = objective.rescaled(1.0)  # without its graphs
        return objective

    def batches(self, size: int) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.x.split(size), self.y.split(size), strict=True))

    def batch_sizes(self) -> list[int]:
        """Those that a peer may choose from without changing the matrix."""
        if self.has_batch_statistics:
            return [BATCH_SIZE]
        return sorted({size for size in (64, 256, 1280) if len(self.x) % size == 0} | {len(self.x)})

    def gradient(self, batch_size: int) -> None:
        """A plain gradient over the examples, the unit of cost."""
        for x, y in self.batches(batch_size):
            F.cross_entropy(self.model(x), y).backward()
        self.model.zero_grad()


def workload(kind: str, sources: Sources) -> Workload:
    recipe = RECIPES[kind]
    x, y = sources.examples(recipe.data)
    torch.manual_seed(0)
    model = recipe.build().to(sources.device)

    def train() -> list[dict[str, Tensor]]:
        optimizer = torch.optim.SGD(model.parameters(), lr=recipe.lr)
        loss = tensor_loss(model, F.cross_entropy, x, y)
        loop = Loop(model, optimizer, sgd.RandomReshuffle(len(x)), BATCH_SIZE, loss)
        states = []
        for step in CHECKPOINTS:
            loop.advance(step)
            states.append({name: value.clone() for name, value in model.state_dict().items()})
        return states

    checkpoints = sources.cached(kind, train)
    model.load_state_dict(checkpoints[-1])
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.track_running_stats = False  # curvlinops fails on a layer that updates them
    return Workload(kind, model, x[: recipe.size], y[: recipe.size], checkpoints, sources)
