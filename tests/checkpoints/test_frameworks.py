"""Checkpoints that Lightning and the Trainer wrote, against dense preconditioned Hessians."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.func import functional_call

import sgd_dynamics as sgd
from sgd_dynamics.callbacks import BreakEvenDetector
from tests.tracker.training import dataset, loader, network, steps

EXACT = {"examples": None, "callbacks": [BreakEvenDetector()]}


def adam_ratio(model, optimizer, loss_of):
    """From the live optimizer at its latest step, without weight decay."""
    weights = dict(model.named_parameters())
    theta = torch.nn.utils.parameters_to_vector(weights.values()).detach()

    def loss(flat):
        pieces = zip(
            weights.items(), flat.split([p.numel() for p in weights.values()]), strict=True
        )
        values = {name: piece.view_as(p) for (name, p), piece in pieces}
        return loss_of(lambda *args: functional_call(model, values, args))

    states = [optimizer.state[p] for p in weights.values()]
    squares, t = torch.cat([s["exp_avg_sq"].flatten() for s in states]), float(states[0]["step"])
    scale = ((1 - 0.9**t) * ((squares / (1 - 0.999**t)).sqrt() + 1e-8)).rsqrt() * (squares > 0)
    hessian = scale[:, None] * torch.autograd.functional.hessian(loss, theta) * scale
    return float(torch.linalg.eigvalsh(hessian.double())[-1]) * optimizer.param_groups[0]["lr"] / 38


class Classifier(L.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.save_hyperparameters()
        self.net = network()

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def test_lightning(tmp_path):
    module = Classifier(tmp_path)
    keep = L.pytorch.callbacks.ModelCheckpoint(save_top_k=-1, save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(
        max_epochs=2, accelerator="cpu", callbacks=[keep], default_root_dir=tmp_path, **quiet
    )
    trainer.fit(module, loader())
    run = sgd.measure_checkpoints(network(), F.cross_entropy, loader(), tmp_path, **EXACT)
    x, y = dataset().tensors
    expected = adam_ratio(module.net, trainer.optimizers[0], lambda f: F.cross_entropy(f(x), y))
    assert steps(run) == [6, 12]
    assert run.records[-1]["stability/ratio"] == pytest.approx(expected, rel=3e-3)


def gpt():
    sizes = {"vocab_size": 7, "n_embd": 4, "n_inner": 4, "n_layer": 1, "n_head": 1}
    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "attn_implementation": "eager"}
    ends = {"n_positions": 5, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.5}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **quiet, **ends))


def next_token_loss(output, tokens):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def test_the_trainer(tmp_path):
    tokens, model = torch.randint(7, (12, 5)), gpt()
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_strategy": "no"}
    schedule = {"learning_rate": 0.01, "lr_scheduler_type": "constant", "max_steps": 10}
    args = hf.TrainingArguments(
        tmp_path, per_device_train_batch_size=4, save_steps=5, **schedule, **quiet
    )
    trainer = hf.Trainer(model, args, train_dataset=[{"input_ids": t, "labels": t} for t in tokens])
    trainer.train()
    problem = gpt(), next_token_loss, (tokens, tokens)
    run = sgd.measure_checkpoints(*problem, tmp_path, batch_size=4, **EXACT)
    expected = adam_ratio(model, trainer.optimizer, lambda f: next_token_loss(f(tokens), tokens))
    assert steps(run) == [5, 10]
    assert run.records[-1]["stability/ratio"] == pytest.approx(expected, rel=3e-3)

    model.save_pretrained(tmp_path / "shards", max_shard_size=200)
    sharded = sgd.measure_checkpoints(*problem, tmp_path / "shards", batch_size=4, **EXACT)
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    assert sharded.records[0]["probe/loss"] == pytest.approx(run.records[-1]["probe/loss"])
