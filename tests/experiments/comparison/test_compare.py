import copy
import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

import sgd_dynamics as sgd
from sgd_dynamics.experiments.comparison.trainer import Trainer

SMALL = {"lr": 0.2, "batch_size": 5, "epochs": 1, "seeds": 1, "progress": False}
ONE_SCHEME = {**SMALL, "schemes": "random-reshuffle"}


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2)).double()


@pytest.fixture
def data():
    return torch.randn(12, 3, dtype=torch.float64), torch.arange(12) % 2


def weights(context):
    return {"weights": parameters_to_vector(context.model.parameters()).detach()}


def final_weights(run):
    return torch.tensor(run.records[-1]["weights"], dtype=torch.float64)


def plain_training(model, data, batches, **options):
    model, (x, y) = copy.deepcopy(model), data
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, **options)
    for rows in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return parameters_to_vector(model.parameters()).detach()


def test_twins_end_where_plain_loops_do_and_share_steps_and_subset(model, data, caplog):
    before, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    options = {**SMALL, "epochs": 2, "seeds": [4], "every": 4, "examples": 5}
    comparison = sgd.compare(model, F.cross_entropy, data, **options, callbacks=[weights])

    assert "costs k = 3 times as much" in caplog.text
    assert torch.equal(torch.get_rng_state(), stream)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    batches = {"full-batch": [torch.arange(12)] * 6}
    shuffles = (sgd.RandomReshuffle, sgd.SingleShuffle, sgd.FlipFlopRandomReshuffle)
    for scheme in (*shuffles, sgd.FlipFlopSingleShuffle, sgd.WithReplacement):
        batches[scheme.name] = [b for e in range(2) for b in scheme(12, seed=4).order(e).split(5)]
    assert comparison.runs.keys() == batches.keys()
    for name, (run,) in comparison.runs.items():
        torch.testing.assert_close(final_weights(run), plain_training(model, data, batches[name]))
        assert [record["step"] for record in run.records] == [0, 6]
        assert run.setting.examples == 5
    (start,) = {round(run.records[0]["probe/loss"], 12) for (run,) in comparison.runs.values()}
    assert start != pytest.approx(F.cross_entropy(model(data[0]), data[1]).item())
    assert comparison.runs["full-batch"][0].summary().status["proposition_8"] == "not applicable"
    assert "one seed gives no spread" in str(comparison)


def test_a_users_loader_forward_and_optimizer_with_dropout_turned_off(model, data):
    noisy = nn.Sequential(model[0], nn.Dropout(0.5), *model[1:])
    loader = DataLoader([{"x": x, "y": y} for x, y in zip(*data, strict=True)], batch_size=4)
    comparison = sgd.compare(
        noisy,
        F.cross_entropy,
        loader,
        **{**SMALL, "schemes": sgd.Incremental, "seeds": 2},
        forward=lambda net, batch: (net(batch["x"]), batch["y"]),
        optimizer=partial(torch.optim.SGD, momentum=0.5),
        callbacks=[weights],
    )
    (run,) = comparison.runs["incremental"]
    expected = plain_training(model, data, torch.arange(12).split(5), momentum=0.5)
    torch.testing.assert_close(final_weights(run), expected)
    assert noisy[1].training
    assert "Dropout is off" in str(comparison)


def test_under_batch_norm_all_twins_measure_one_objective(data):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 2)).double()
    # probe/gradient_norm estimates that of the mean over all groupings, and GD descends one.
    own_norm = [lambda context: {"norm": context.objective.gradient().norm()}]
    options = {**ONE_SCHEME, "batch_size": 4, "lr": 1e-3, "callbacks": own_norm}
    comparison = sgd.compare(model, F.cross_entropy, TensorDataset(*data), **options)
    descent, shuffled = (run.records for (run,) in comparison.runs.values())
    assert descent[0]["probe/loss"] == pytest.approx(shuffled[0]["probe/loss"])
    # Three small steps of GD lower the loss that they descend by 3η‖g‖².
    fall = descent[0]["probe/loss"] - descent[1]["probe/loss"]
    assert fall == pytest.approx(3e-3 * descent[0]["norm"] ** 2, rel=0.02)
    assert model[1].num_batches_tracked == 0


def test_resuming_trains_only_what_is_missing_or_cut_off(model, data, tmp_path, monkeypatch):
    compare = partial(sgd.compare, model, F.cross_entropy, data, **ONE_SCHEME, log_dir=tmp_path)
    first = compare()
    header = tmp_path / "random-reshuffle/seed-0/run.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"outcome": "running"}))
    with pytest.raises(FileExistsError, match="already holds runs"):
        compare()
    with pytest.raises(ValueError, match=r"differs from this one in: .*lr"):
        compare(resume=True, lr=0.1)

    trained, train = [], Trainer._train

    def counted(self, loop, tracker):
        trained.append((tracker.run.config["twin"], tracker.run.config["seed"]))
        return train(self, loop, tracker)

    monkeypatch.setattr(Trainer, "_train", counted)
    second = compare(resume=True, seeds=2)
    assert trained == [("random-reshuffle", 0), ("random-reshuffle", 1)]
    assert second.runs["random-reshuffle"][0].records == first.runs["random-reshuffle"][0].records

    def cross_entropy(output, target):
        return 2 * F.cross_entropy(output, target)

    with pytest.raises(ValueError, match="measured another loss"):
        sgd.compare(model, cross_entropy, data, **ONE_SCHEME, log_dir=tmp_path, resume=True)
    nn.init.zeros_(model[0].bias)
    with pytest.raises(ValueError, match="starting weights or data"):
        compare(resume=True)


def test_a_twin_whose_loss_blows_up_but_stays_finite_has_diverged(model, data):
    options = {**ONE_SCHEME, "lr": 1e5, "epochs": 2, "seeds": 2}
    (run, _) = sgd.compare(model, F.cross_entropy, data, **options).runs["random-reshuffle"]
    assert run.outcome == "diverged" and run.records[-1]["probe/loss"] < torch.inf


def test_a_diverged_twin_is_reported_and_stops_no_other(model, data):
    x, y = data[0], 100 * data[0][:, :2]
    options = {**ONE_SCHEME, "lr": 1e30, "epochs": 4, "every": 12, "seeds": 2}
    comparison = sgd.compare(model, F.mse_loss, (x, y), **options)
    assert "random-reshuffle (2 of 2 diverged)" in str(comparison)
    assert comparison.observed_break_even["random-reshuffle"].reason == "a run diverged"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schemes": ["shuffle"]}, "Choose from: .*single-shuffle"),
        ({"controls": ["flow"]}, "Choose from: gradient-flow"),
        ({"schemes": []}, "nothing to compare"),
        ({"schemes": "with-replacement", "controls": "epoched-noise"}, "needs a shuffling scheme"),
        ({"controls": "regularizer", "optimizer": torch.optim.Adam}, "defined for SGD"),
        ({"controls": "fisher-penalty", "loss_fn": F.nll_loss}, "curved in the model's output"),
        ({"batch_size": 12}, "Lower the batch size"),
        ({"schemes": "block-shuffle", "controls": "epoched-noise"}, "uniformly random order"),
        ({"controls": "central-flow", "optimizer": torch.optim.Adam}, "defined for SGD"),
        ({"controls": "noise-flow", "lr": 100}, "about stable"),
        ({"examples": "auto"}, "share one subset"),
        ({"seeds": [1, 1]}, "all different"),
        ({"seeds": 10**12}, "from 1 to 1,000 seeds"),
        ({"lr": 0}, "positive"),
        ({"epochs": 0}, "epochs"),
        ({"label_noise": -1}, "0 or more"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, message, model, data, tmp_path):
    arguments = {"loss_fn": F.cross_entropy, **ONE_SCHEME, **options}
    with pytest.raises(ValueError, match=message):
        sgd.compare(model, data=data, log_dir=tmp_path, **arguments)
    assert not list(tmp_path.iterdir())


def test_the_samplers_that_are_not_uniform_train_in_their_own_orders(model, data):
    samplers = [
        sgd.ShuffleBuffer(12, buffer=3),
        sgd.BlockShuffle(12, 2, 2),
        sgd.Stratified(data[1]),
    ]
    schemes = [samplers[0], samplers[1].name, "stratified"]
    runs = sgd.compare(
        model, F.cross_entropy, data, **SMALL, schemes=schemes, callbacks=[weights]
    ).runs
    for sampler in samplers:
        (run,) = runs[sampler.name]
        expected = plain_training(model, data, sampler.order(0).split(5))
        torch.testing.assert_close(final_weights(run), expected)
        assert run.summary().status["proposition_8"] == "not applicable"
