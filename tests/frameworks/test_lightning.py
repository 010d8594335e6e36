import csv

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn

import sgd_dynamics as sgd
from sgd_dynamics.callbacks import HessianEigenvalues
from sgd_dynamics.lightning import DynamicsCallback
from tests.frameworks.alarms import false_alarms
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
    assert run.outcome == "finished" and not false_alarms(callback.tracker)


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
    with pytest.raises(ValueError, match="another loss term"):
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


@pytest.mark.parametrize("logger", ["none", "W&B"])
def test_every_run_gets_a_folder_of_its_own_and_a_resumed_one_keeps_it(logger, tmp_path):
    def attempt(*callbacks, **options):
        callback = DynamicsCallback(F.cross_entropy, callbacks=[])
        given = logger == "W&B" and WandbLogger(save_dir=tmp_path, mode="disabled")
        fit(Module(), loader(), tmp_path, callback, *callbacks, logger=given, **options)
        return callback.tracker.run.path.name

    saver = ModelCheckpoint(tmp_path)
    assert [attempt(max_epochs=1), attempt(saver, max_epochs=1)] == ["dynamics", "dynamics-2"]
    assert attempt(checkpoint=saver.best_model_path) == "dynamics-2"
    ends = [steps(sgd.load_run(tmp_path / name))[-1] for name in ("dynamics", "dynamics-2")]
    assert ends == [6, 12]


def test_a_remote_log_folder_is_not_taken_for_a_local_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    remote = "memory://bucket/runs"
    with pytest.raises(ValueError, match=f"URL {remote}.*log_dir="):
        fit(Module(), loader(), remote, DynamicsCallback(F.cross_entropy))
    with pytest.raises(ValueError, match="log_dir is the URL"):
        fit(Module(), loader(), tmp_path, DynamicsCallback(F.cross_entropy, log_dir=remote))
    fit(Module(), loader(), remote, DynamicsCallback(F.cross_entropy, log_dir="a", callbacks=[]))
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_values_reach_the_trainers_loggers_and_your_own(tmp_path):
    own, logger = [], CSVLogger(tmp_path)
    callback = DynamicsCallback(F.cross_entropy, loggers=[own.append], **OPTIONS)
    fit(Module(), loader(), tmp_path, callback, logger=logger)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = [(row["step"], row["dynamics/hessian/lambda_1"]) for row in csv.DictReader(file)]
    logged = [(int(step), float(value)) for step, value in rows if value]
    assert logged == list(zip(*callback.tracker.run.series("hessian/lambda_1"), strict=True))
    assert [record for record in own if "probe/loss" in record] == callback.tracker.records


class Recurrent(Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.GRU(4, 3, batch_first=True)

    def forward(self, x):
        return self.layers(x[:, None], torch.zeros(1, len(x), 3))[0][:, 0]


class LineSearch(Module):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)


class TwoOptimizers(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(loss := super().training_step(batch, index))
        for optimizer in self.optimizers():
            optimizer.step()
        return loss

    def configure_optimizers(self):
        return [torch.optim.SGD(self.layers[i].parameters(), 0.1) for i in (0, -1)]


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        (Recurrent, "64-true"),
        (Recurrent, "bf16-true"),
        (LineSearch, "32-true"),
        (TwoOptimizers, "32-true"),
    ],
)
def test_other_ways_to_train_are_measured_without_alarm(kind, precision, tmp_path):
    callback = DynamicsCallback(F.cross_entropy, **OPTIONS)
    module = fit(kind(), loader(), tmp_path, callback, precision=precision, max_epochs=1)
    x, y = dataset().tensors
    expected = F.cross_entropy(module.float()(x), y).item()
    assert steps(callback.tracker) == [0, 4, 6] and not false_alarms(callback.tracker)
    assert callback.tracker.records[-1]["probe/loss"] == pytest.approx(expected, rel=1e-3)


class Pooled(nn.SyncBatchNorm):
    """Acts as SyncBatchNorm does on a GPU, where another rank adds its batch to the statistics."""

    def forward(self, x):
        both = torch.cat([x, torch.linspace(-1, 1, x.numel()).view_as(x)])
        return F.batch_norm(both, None, None, self.weight, self.bias, training=True)[: len(x)]


class Mixup(Module):
    def training_step(self, batch, index):
        (x, y), share = batch, torch.rand(())
        output = self(share * x + (1 - share) * x.roll(1, 0))
        return share * self.loss_fn(output, y) + (1 - share) * self.loss_fn(output, y.roll(1))


@pytest.mark.parametrize("build", [lambda: Module(Pooled(5)), Mixup])
def test_synchronized_batch_norm_and_mixup_are_not_refused(build, tmp_path):
    callback = DynamicsCallback(F.cross_entropy, callbacks=[])
    fit(build(), loader(), tmp_path, callback, max_epochs=1)
    assert steps(callback.tracker) == [0, 6]
    expected = "as mixup or" if build is Mixup else "only on average"
    assert [expected in note for note in false_alarms(callback.tracker)] == [True]


def test_overfitting_is_measured_on_the_batches_that_it_repeats(tmp_path):
    callback = DynamicsCallback(F.cross_entropy, callbacks=[])
    module = fit(Module(), loader(), tmp_path, callback, overfit_batches=2)
    x, y = dataset()[:16]
    expected = F.cross_entropy(module(x), y).item()
    assert callback.tracker.run.setting.n == 16
    assert callback.tracker.records[-1]["probe/loss"] == pytest.approx(expected, rel=1e-5)


def test_a_trial_run_leaves_no_folder_to_block_the_next(tmp_path):
    callback = DynamicsCallback(F.cross_entropy, callbacks=[])
    fit(Module(), loader(), tmp_path, callback, fast_dev_run=True)
    assert steps(callback.tracker) == [0, 1] and not list(tmp_path.iterdir())


def test_a_change_of_accumulation_shows_in_the_verdict(tmp_path):
    callback = DynamicsCallback(F.cross_entropy, callbacks=[])
    fit(Module(), loader(), tmp_path, GradientAccumulationScheduler({1: 3}), callback)
    assert "accumulated 3 batches a step, not 1" in str(callback.tracker.summary())


class Accumulating(TwoOptimizers):
    def training_step(self, batch, index):
        self.manual_backward(Module.training_step(self, batch, index) / 3)
        if index % 3 == 2:
            self.optimizers().step()
            self.zero_grad()

    configure_optimizers = Module.configure_optimizers


@pytest.mark.parametrize("by_hand", [True, False])
def test_accumulation_by_hand_or_by_a_schedule_gives_b_and_k(by_hand, tmp_path):
    callback = DynamicsCallback(F.cross_entropy, callbacks=[])
    schedule = [] if by_hand else [GradientAccumulationScheduler({0: 3})]
    fit(Accumulating() if by_hand else Module(), loader(), tmp_path, callback, *schedule)
    run = callback.tracker.run
    assert (run.setting.batch_size, run.setting.steps_per_epoch) == (24, 2)
    assert not run.doubts and not any("Some epochs" in note for note in run.notes)


def test_a_batch_that_the_step_has_yet_to_prepare_gives_no_batch_ratio(tmp_path):
    class Scaling(Module):
        def training_step(self, batch, index):
            return super().training_step(scaled(batch), index)

    def scaled(batch):
        return 3 * batch[0], batch[1]

    for kind, options in (Module, {}), (Scaling, {"prepare": scaled}):
        probe = [sgd.callbacks.StepProbe()]
        callback = DynamicsCallback(F.cross_entropy, every=4, callbacks=probe, **options)
        fit(kind(), loader(), tmp_path, callback, max_epochs=1)
        assert ("update/batch_ratio" in callback.tracker.records[1]) == (kind is Module)


def test_a_new_loader_shows_in_the_verdict(tmp_path):
    class Growing(Module):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(dataset(), 8 + 8 * self.current_epoch)

    callback = DynamicsCallback(F.cross_entropy, callbacks=[])
    fit(Growing(), None, tmp_path, callback, reload_dataloaders_every_n_epochs=1)
    assert any("loader was replaced" in note for note in callback.tracker.run.notes)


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
