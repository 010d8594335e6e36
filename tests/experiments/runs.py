"""Tiny runs, and what they leave on disk."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import sgd_dynamics as sgd

# 3 epochs of 4 steps, the last of each with 6 examples. Every step is a milestone.
TINY = {"train_size": 30, "batch_size": 8, "epochs": 3, "every": 5, "examples": 16}
NOISY_MODEL = f"{__name__}:noisy_model"


def noisy_model(num_classes):
    """Its training depends on the random stream and on buffers, as well as on its weights."""
    hidden = [nn.Linear(64, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.3)]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(4, num_classes))


def steps_in_tensorboard(folder, tag="probe/loss"):
    return [event.step for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def recorded_steps(folder):
    return [record["step"] for record in sgd.load_run(folder).records]
