"""Whole training runs, from the first steps until every training example is fitted."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

import sgd_dynamics as sgd
from benchmarks import networks
from benchmarks.workloads import BATCH_SIZE, Sources
from sgd_dynamics.experiments.models import build_model, half_squared_error

SIDE = 16  # of the CIFAR-10 images, so that solves on all the data take minutes and not hours
LENGTH, CHARACTERS = 16, 96
FIRST_STEPS, FITTED = 12, 0.999


@dataclass(frozen=True)
class Course:
    """Training stops once an epoch's accuracy is FITTED, or after `epochs`."""

    data: str
    n: int
    build: Callable[[], nn.Module]
    optimizer: Callable[..., Optimizer]
    epochs: int
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy


def _built_in(name: str, width: int | None = None) -> Callable[[], nn.Module]:
    return partial(build_model, name, (3, SIDE, SIDE), 10, width=width)


def _sgd(lr: float, momentum: float = 0.0) -> Callable[..., Optimizer]:
    return partial(SGD, lr=lr, momentum=momentum)


_CHARACTER_MODEL = partial(networks.CharacterModel, CHARACTERS, LENGTH, 32)
COURSES = {
    "mlp": Course("cifar10", 8192, _built_in("mlp"), _sgd(0.1), 150),
    "cnn": Course("cifar10", 8192, _built_in("cnn", 32), _sgd(0.02, 0.9), 80),
    "resnet20": Course("cifar10", 4096, _built_in("resnet20", 8), _sgd(0.02, 0.9), 50),
    "transformer": Course("mnist", 4096, partial(networks.Transformer, 32), _sgd(0.1), 60),
    "vgg": Course("cifar10", 4096, partial(networks.vgg, 16, SIDE), _sgd(0.1), 60),
    "lstm": Course("mnist", 4096, partial(networks.RowReader, 48), _sgd(1.0), 80),
    "mixer": Course("cifar10", 4096, partial(networks.Mixer, 32, SIDE), _sgd(0.02, 0.9), 60),
    "mobile": Course("cifar10", 4096, partial(networks.mobile, 16), _sgd(0.1), 60),
    "characters": Course("text", 4096, _CHARACTER_MODEL, partial(AdamW, lr=3e-3), 30),
    # Held out: first measured when all tuning was over.
    "lenet": Course("mnist", 8192, networks.lenet, _sgd(0.1), 60),
    "gated": Course(
        "cifar10", 8192, partial(networks.Gated, 3 * SIDE**2), _sgd(0.02), 100, half_squared_error
    ),
}


def _text(n: int) -> tuple[Tensor, Tensor]:
    """Pieces of the manual that comes with Python, and the same pieces one character later."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    codes = torch.tensor(list(text.encode("ascii", "ignore"))) - 32
    pieces = codes.unfold(0, LENGTH + 1, LENGTH + 1)
    pieces = pieces[sgd.SingleShuffle(len(pieces)).order(0)[:n]]
    return pieces[:, :-1].contiguous(), pieces[:, 1:].contiguous()


class Trained:
    """A course's model and optimizer, which `load` sets to each of its stages."""

    def __init__(self, name: str, sources: Sources) -> None:
        self.name, self.course, self.sources = name, COURSES[name], sources
        n = self.course.n
        x, y = _text(n) if self.course.data == "text" else sources.examples(self.course.data)
        x = F.adaptive_avg_pool2d(x, SIDE) if self.course.data == "cifar10" else x
        self.x, self.y = x[:n].to(sources.device), y[:n].to(sources.device)
        torch.manual_seed(0)
        self.model = self.course.build().to(sources.device)
        self.optimizer = self.course.optimizer(self.model.parameters())

    @cached_property
    def stages(self) -> list[dict]:
        """After the first steps, and at 1/8, 2/5 and the end of the run."""
        return self.sources.cached(f"run-{self.name}", self._train)

    @property
    def normalized(self) -> list[nn.Module]:
        """Its batch-norm layers."""
        return [module for module in self.model.modules() if isinstance(module, nn.BatchNorm2d)]

    def load(self, stage: int) -> None:
        state = self.stages[stage]
        self.model.load_state_dict(state["model"])
        # The optimizer would keep these very tensors, and its next step would change the stage.
        self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))

    def _train(self) -> list[dict]:
        states, step, sampler = [], 0, sgd.RandomReshuffle(len(self.x))

        def keep(accuracy: float) -> None:
            state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            states.append({**copy.deepcopy(state), "step": step, "accuracy": accuracy})

        for epoch in range(self.course.epochs):
            hits = []
            for indices in sampler.order(epoch).split(BATCH_SIZE):
                self.optimizer.zero_grad()
                output = self.model(self.x[indices])
                self.course.loss(output, self.y[indices]).backward()
                self.optimizer.step()
                hits.append(float((output.argmax(1) == self.y[indices]).float().mean()))
                if (step := step + 1) == FIRST_STEPS:
                    keep(hits[-1])
            keep(sum(hits) / len(hits))
            if states[-1]["accuracy"] >= FITTED:
                break
        last = len(states) - 1
        return [states[round(share * last)] for share in (0, 1 / 8, 2 / 5, 1)]
