import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn

import sgd_dynamics as sgd
from sgd_dynamics.callbacks import HessianEigenvalues
from sgd_dynamics.lightning import DynamicsCallback
from tests.tracker.training import board_steps, dataset, loader, network, steps

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
OPTIONS = {"every": 4, "callbacks": [HessianEigenvalues(k=1)]}


class Module(LightningModule):
    def __init__(self, *middle, loss_fn=F.cross_entropy):
        super().__init__()
        self.layers, self.loss_fn = network(*middle), loss_fn

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, index):
        return self.loss_fn(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(module, data, folder, *callbacks, checkpoint=None, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    options = {"max_epochs": 2, "enable_checkpointing": saves, "accelerator": "cpu", **options}
    trainer = Trainer(**{**quiet, **options}, default_root_dir=folder, callbacks=[*callbacks])
    trainer.fit(module, data, ckpt_path=checkpoint)
    return module


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_training_is_untouched_and_the_trainer_fills_in_the_rest(precision, device, tmp_path):
    callback, states = DynamicsCallback(F.cross_entropy, every=4), []
    for callbacks in ([callback], []):
        logger = TensorBoardLogger(tmp_path)
        module = Module(nn.BatchNorm1d(5), nn.Dropout(0.5))
        options = {"accumulate_grad_batches": 2, "precision": precision, "gradient_clip_val": 5}
        fit(module, loader(), tmp_path, *callbacks, logger=logger, accelerator=device, **options)
        states.append([module.state_dict(), torch.get_rng_state()])
    torch.testing.assert_close(*states, rtol=0, atol=0)
    run = sgd.load_run(tmp_path / "lightning_logs" / "version_0" / "dynamics")
    assert run.records == callback.tracker.records and steps(run) == [0, 4, 6]
    assert "n = 48, b = 16, k = 3, random-reshuffle" in str(run.summary())
    assert run.outcome == "finished" and "clips gradients at 5" in str(run.summary())


def test_batch_hooks_are_applied_and_a_summed_loss_is_divided_as_the_trainer_does(tmp_path):
    class Data(LightningDataModule):
        def train_dataloader(self):
            return loader()

        def on_before_batch_transfer(self, batch, index):
            return {"x": batch[0] + 1, "y": batch[1]}

        def on_after_batch_transfer(self, batch, index):
            return 2 * batch["x"], batch["y"]

    total = nn.CrossEntropyLoss(reduction="sum")
    callback = DynamicsCallback(total, **OPTIONS)
    module = fit(Module(loss_fn=total), Data(), tmp_path, callback, accumulate_grad_batches=2)
    x, y = dataset().tensors
    expected = 8 * F.cross_entropy(module(2 * (x + 1)), y).item()
    assert callback.tracker.records[-1]["probe/loss"] == pytest.approx(expected, rel=1e-5)


def test_a_loss_that_is_not_the_trainers_is_refused(tmp_path):
    module = Module(nn.Dropout(0.5), loss_fn=nn.CrossEntropyLoss(label_smoothing=0.1))
    with pytest.raises(ValueError, match="the trainer's loss is"):
        fit(module, loader(), tmp_path / "a", DynamicsCallback(F.cross_entropy, **OPTIONS))
    unchecked = DynamicsCallback(F.cross_entropy, check_loss=False, **OPTIONS)
    fit(module, loader(), tmp_path / "b", unchecked)
    assert steps(unchecked.tracker) == [0, 4, 8, 12]


@pytest.mark.parametrize("saved_at", [6, 9])
def test_a_resumed_fit_equals_an_unbroken_one(saved_at, tmp_path):
    class Crash(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 13:
                raise RuntimeError("crash")

    def attempt(folder, *callbacks, **options):
        callback = DynamicsCallback(F.cross_entropy, **OPTIONS)
        data = torch.utils.data.DataLoader(dataset(), 8, sampler=sgd.FlipFlopRandomReshuffle(48))
        module = fit(Module(), data, folder, callback, *callbacks, max_epochs=3, **options)
        return module.state_dict(), callback.tracker.records

    weights, records = attempt(tmp_path / "unbroken")
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    with pytest.raises(RuntimeError, match="crash"):
        attempt(tmp_path, saver, Crash())
    assert sgd.load_run(tmp_path / "dynamics").outcome == "failed"
    checkpoint = tmp_path / f"step={saved_at}.ckpt"
    assert torch.load(checkpoint, weights_only=True)["callbacks"]["DynamicsCallback"]
    resumed_weights, resumed_records = attempt(tmp_path, checkpoint=checkpoint)
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)
    assert resumed_records == records
    assert board_steps(tmp_path / "dynamics") == [0, 4, 8, 12, 16, 18]


def test_a_trial_run_leaves_no_folder_to_block_the_next(tmp_path):
    callback = DynamicsCallback(F.cross_entropy, callbacks=[])
    fit(Module(), loader(), tmp_path, callback, fast_dev_run=True)
    assert steps(callback.tracker) == [0, 1] and not list(tmp_path.iterdir())


def test_a_change_of_accumulation_shows_in_the_verdict(tmp_path):
    callback = DynamicsCallback(F.cross_entropy, callbacks=[])
    fit(Module(), loader(), tmp_path, GradientAccumulationScheduler({1: 3}), callback)
    assert "accumulated 3 batches a step, not 1" in str(callback.tracker.summary())


def test_a_module_without_forward_is_told_the_cure(tmp_path):
    module = type("Bare", (Module,), {"forward": LightningModule.forward})()
    with pytest.raises(ValueError, match="Bare has no forward method"):
        fit(module, loader(), tmp_path, DynamicsCallback(F.cross_entropy))


def test_mistakes_are_named_before_training():
    with pytest.raises(TypeError, match="Unknown option evry"):
        DynamicsCallback(F.cross_entropy, evry=5)
    trainer = type("Sharded", (), {"strategy": FSDPStrategy()})
    with pytest.raises(ValueError, match="FSDPStrategy"):
        DynamicsCallback(F.cross_entropy).setup(trainer, Module(), "fit")
