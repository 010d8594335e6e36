"""The function that a config descends: its loss, on examples as training sees them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sgd_dynamics.experiments.augmentation import Augmentation, Augmented
from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.data import Data
from sgd_dynamics.experiments.models import LOSSES

LossFunction = Callable[[Tensor, Tensor], Tensor]


def loss_function(config: TrainConfig) -> LossFunction:
    """The mean loss of (outputs, labels), with any label smoothing."""
    loss_fn, smoothing = LOSSES[config.loss], config.label_smoothing
    return partial(loss_fn, label_smoothing=smoothing) if smoothing else loss_fn


def measured_examples(config: TrainConfig, data: Data) -> Any:
    """The training examples for a tracker, with one fixed draw of any augmentation."""
    augmentation = _augmentation(config, data)
    return data.train if augmentation is None else Augmented(*data.train, augmentation)


@dataclass
class BatchLoss:
    """The loss of a batch, from its indices, at the epoch and position that `place` returns.

    `batch` holds the inputs and labels of the latest call.
    """

    config: TrainConfig
    data: Data
    model: nn.Module
    place: Callable[[], tuple[int, int]]

    def __post_init__(self) -> None:
        self._loss_fn = loss_function(self.config)
        self._augmentation = _augmentation(self.config, self.data)
        self.batch: tuple[Tensor, Tensor] | None = None

    def __call__(self, indices: Tensor) -> Tensor:
        inputs, labels = (part.index_select(0, indices) for part in self.data.train)
        if self._augmentation is not None:
            inputs = self._augmentation.at_step(inputs, indices, *self.place())
        self.batch = inputs, labels
        if self.config.precision == "float32":
            return self._loss_fn(self.model(inputs), labels)
        with torch.autocast(inputs.device.type, torch.bfloat16):
            outputs = self.model(inputs)
        return self._loss_fn(outputs.float(), labels)


def _augmentation(config: TrainConfig, data: Data) -> Augmentation | None:
    if config.augment == "none":
        return None
    inputs, _ = data.train
    if inputs.ndim != 4:
        raise ValueError(f"{config.data} holds feature vectors, so leave out --augment.")
    padding = config.padding if "crop" in config.augment else 0
    if padding >= min(inputs.shape[2:]):
        raise ValueError(
            f"A shift by --padding {padding} would leave nothing of an image of "
            f"{inputs.shape[2]}×{inputs.shape[3]} pixels. Lower it."
        )
    return Augmentation(len(inputs), padding, "flip" in config.augment, config.seed)
