"""How the runs beside this file were made: by release 0.1.0, with this folder as the current one.

Do not make them again with later code. They stand for what users have on their disks.
"""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import sgd_dynamics as sgd
from sgd_dynamics.cli import main

SAVED_AT, LAST = 12, 24
TRAIN = ["train", "--model=shallow", "--width=2", "--train-size=96", "--every=epoch", "--lr=2"]


class Job:
    """A script with dropout that measures a subset, and saves what the manual says to save."""

    def __init__(self, log_dir, **options):
        torch.manual_seed(0)
        x = torch.randn(96, 3)
        self.data = x, (x[:, 0] * x[:, 1] > 0).long()
        self.model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Tanh(), nn.Linear(4, 2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 3.0)
        options = {"every": 4, "batch_size": 8, "examples": 32, "config": {"width": 4}, **options}
        self.tracker = sgd.track(
            self.model, self.optimizer, F.cross_entropy, self.data, log_dir=log_dir, **options
        )
        self.parts = self.model, self.optimizer, self.tracker

    def train_to(self, last):
        for step in range(self.tracker.step, last):
            torch.manual_seed(step)
            x, y = (part.split(8)[step % 12] for part in self.data)
            self.optimizer.zero_grad()
            F.cross_entropy(self.model(x), y).backward()
            self.optimizer.step()


if __name__ == "__main__":
    job = Job("tracked")
    job.train_to(SAVED_AT)
    torch.save([part.state_dict() for part in job.parts], "tracked/state.pt")
    job.train_to(LAST)
    job.tracker.close()
    main([*TRAIN, "--epochs=2", "--out=trained"])
    main([*TRAIN, "--epochs=3", "--out=longer"])
    summaries = {name: sgd.load_run(name).summary() for name in ("tracked", "trained")}
    expected = {name: [one.events, one.status] for name, one in summaries.items()}
    expected["after a third epoch"] = sgd.load_run("longer").records[-1]
    Path("expected.json").write_text(json.dumps(expected) + "\n")
