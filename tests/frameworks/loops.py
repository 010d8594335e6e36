"""The same training under each framework, which can stop after any step and resume.

Each loop returns this rank's batches, as lists of indices, and its closed tracker.
"""

import itertools

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
import transformers as hf
from accelerate import Accelerator
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import sgd_dynamics as sgd
from sgd_dynamics import huggingface, lightning

N, BATCH, EPOCHS = 18, 2, 3
X = torch.randn(N, 3, generator=torch.Generator().manual_seed(0))
ROWS = [{"x": X[i], "index": i, "labels": int(X[i, 0] > 0)} for i in range(N)]
TRACK = {"every": 4, "examples": 8, "callbacks": []}


def sampler():
    return sgd.RandomReshuffle(N, seed=3)


def forward(model, batch):
    return model(batch["x"])["logits"], batch["labels"]


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.seen = nn.Linear(3, 2), []

    def forward(self, x, index=None, labels=None):
        logits = self.layer(x)
        if labels is None:
            return {"logits": logits}
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}

    def training_step(self, batch):
        self.seen.append(batch["index"].tolist())
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def by_hand(model, optimizer, loader, stop, saved, holder):
    """`holder` is the object whose state holds the place in the data."""
    tracker = sgd.track(model, optimizer, F.cross_entropy, loader, forward=forward, **TRACK)
    parts, seen = (model, holder, tracker), []
    for part, state in zip(parts, saved, strict=False):
        part.load_state_dict(state)
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        seen.append(batch["index"].tolist())
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
        if tracker.step == stop:
            saved[:] = [part.state_dict() for part in parts]
            break
    tracker.close()
    return seen, tracker


def accelerate(stop, saved, folder, ranks):
    model, order = Model(), sampler()
    parts = model, model.configure_optimizers(), DataLoader(ROWS, BATCH, sampler=order)
    return by_hand(*Accelerator(cpu=True).prepare(*parts), stop, saved, order)


def torchdata(stop, saved, folder, ranks):
    model, loader = Model(), StatefulDataLoader(ROWS, BATCH, sampler=sampler())
    wrapped = DistributedDataParallel(model) if ranks > 1 else model
    return by_hand(wrapped, model.configure_optimizers(), loader, stop, saved, loader)


def fit(model, loader, folder, ranks, callbacks, checkpoint=None, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    where = {"accelerator": "cpu", "devices": ranks, "strategy": "ddp" if ranks > 1 else "auto"}
    trainer = pl.Trainer(default_root_dir=folder, callbacks=callbacks, **quiet, **where, **options)
    trainer.fit(model, loader, ckpt_path=checkpoint)
    trainer.strategy.barrier()
    return trainer


def lightning_(stop, saved, folder, ranks):
    callback = lightning.DynamicsCallback(F.cross_entropy, forward=forward, **TRACK)
    model, loader = Model(), DataLoader(ROWS, BATCH, sampler=sampler())
    trainer = fit(model, loader, folder, ranks, [callback], *saved, max_steps=stop)
    saved[:] = [trainer.checkpoint_callback.best_model_path]
    return model.seen, callback.tracker


class Trainer(huggingface.SamplerMixin, hf.Trainer):
    def training_step(self, model, inputs, count):
        self.model.seen.append(inputs["index"].tolist())
        return super().training_step(model, inputs, count)


def trainer(stop, saved, folder, ranks):
    callback, model = huggingface.DynamicsCallback(**TRACK), Model()
    rates = {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant"}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_strategy": "no"}
    sizes = {"per_device_train_batch_size": BATCH, "max_steps": stop, "save_steps": stop}
    args = hf.TrainingArguments(folder, **rates, **quiet, **sizes)
    running = Trainer(model, args, train_dataset=ROWS, callbacks=[callback], sampler=sampler())
    running.train(*saved)
    running.accelerator.wait_for_everyone()
    saved[:] = [f"{folder}/checkpoint-{stop}"]
    return model.seen, callback.tracker


LOOPS = {
    "Accelerate": accelerate,
    "torchdata": torchdata,
    "Lightning": lightning_,
    "Trainer": trainer,
}
