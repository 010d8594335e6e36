"""distilgpt2 with AdamW under the Transformers Trainer, tracked.

python -m benchmarks.language_model
"""

import resource
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pydoc_data.topics import topics

import torch
import tyro
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from sgd_dynamics import callbacks
from sgd_dynamics.huggingface import DynamicsCallback

NAME = "distilbert/distilgpt2"


def peak() -> float:
    """In GiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


class Clock(TrainerCallback):
    """The process time at the start, after each step and at the end."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.times.append(time.process_time())

    on_step_end = on_train_end = on_train_begin


def main(
    sequences: int = 256,
    tokens: int = 4,
    batch_size: int = 32,
    steps: int = 12,
    accuracy: float = 0.15,
    k: int = 1,
    track: bool = True,
) -> None:
    """The text is Python's own help. The first step and the last are measured.

    The sizes, the accuracy and the `k` eigenvalues are cut down for one CPU core.
    `--accuracy 0.05 --k 5` gives the defaults.
    """
    ids = AutoTokenizer.from_pretrained(NAME)(" ".join(" ".join(topics.values()).split())).input_ids
    rows = torch.tensor(ids[: sequences * tokens]).view(sequences, tokens)
    chosen = [replace(one, k=k) if hasattr(one, "k") else one for one in callbacks.defaults()]
    clock, dynamics = Clock(), DynamicsCallback(accuracy=accuracy, callbacks=chosen)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=batch_size,
            max_steps=steps,
            lr_scheduler_type="constant",
            save_strategy="no",
        )
        Trainer(
            AutoModelForCausalLM.from_pretrained(NAME),
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            callbacks=[dynamics] * track + [clock],
        ).train()
    first, *others, closing = (b - a for a, b in pairwise(clock.times))
    step = sorted(others)[len(others) // 2]
    print(f"A step: {step:.2f} s. Peak memory: {peak():.1f} GiB.")
    if dynamics.tracker:
        print(f"First measurement, with the check: {first - step:.0f} s. Last: {closing:.0f} s.")
        print(*dynamics.tracker.records, dynamics.tracker.summary(), sep="\n")


if __name__ == "__main__":
    tyro.cli(main)
