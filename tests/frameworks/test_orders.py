"""Our samplers are sharded once and resume exactly: every framework, on one process and on two."""

import itertools
import math
import os
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

import sgd_dynamics as sgd
from sgd_dynamics.lightning import DynamicsCallback, ResumeSamplers
from tests.frameworks.alarms import false_alarms
from tests.frameworks.loops import BATCH, EPOCHS, LOOPS, ROWS, Model, N, X, fit, forward, sampler
from tests.ranks import on_two_ranks

pytestmark = pytest.mark.filterwarnings("ignore", "error:set_epoch")
STOPS = {
    "unbroken": lambda k: [],
    "resumed in mid-epoch": lambda k: [k + 2],
    "resumed after an epoch's last step": lambda k: [k],
    "resumed before an epoch's last step, and again": lambda k: [k - 1, 2 * k + 1],
}
CONFIGURATIONS = {
    "plain": {},
    "split": {"split_batches": True},
    "dispatched": {"dispatch_batches": True},
    "seedable": {"use_seedable_sampler": True},
    "stateful": {"use_stateful_dataloader": True},
}


def steps_an_epoch(ranks):
    return math.ceil(N / (BATCH * ranks))


def table(folder, ranks):
    results, k = {}, steps_an_epoch(ranks)
    for name, loop in LOOPS.items():
        for index, (how, stops) in enumerate(STOPS.items()):
            saved, seen = [], []
            for stop in (*stops(k), EPOCHS * k):
                batches, tracker = loop(stop, saved, folder / f"{name}-{index}", ranks)
                seen += batches
            assert not false_alarms(tracker)
            setting, records = tracker.run.setting, tracker.records
            sizes = setting.n, setting.batch_size, setting.steps_per_epoch, setting.scheme
            results[name, how] = seen, sizes, {r["step"]: r["probe/loss"] for r in records}
    return results | accelerate_options(folder) | (other_data(folder) if ranks > 1 else {})


def forget_accelerators():
    AcceleratorState._reset_state()
    GradientState._reset_state()


def prepared(options, workers=0, **more):
    forget_accelerators()
    configuration = DataLoaderConfiguration(**options)
    accelerator = Accelerator(cpu=True, dataloader_config=configuration, **more)
    order = sampler()
    accelerator.register_for_checkpointing(order)
    return accelerator, accelerator.prepare(
        DataLoader(ROWS, BATCH, sampler=order, num_workers=workers)
    )


def indices(loader):
    return [batch["index"].tolist() for batch in loader]


def accelerate_options(folder):
    """Two epochs, of which the second is resumed after two batches in either of the usual ways."""

    results = {}
    for name, options in CONFIGURATIONS.items():
        accelerator, loader = prepared(options)
        first, second = indices(loader), []
        for batch in loader:
            second.append(batch["index"].tolist())
            if len(second) == 2:
                accelerator.save_state(folder / name)
        accelerator.wait_for_everyone()
        accelerator, loader = prepared(options)
        accelerator.load_state(folder / name)
        loaded = indices(loader)
        accelerator, loader = prepared(options, gradient_accumulation_steps=2)
        rest = accelerator.skip_first_batches(loader, 2)
        rest.set_epoch(1)
        model = Model()
        tracker = sgd.track(model, model.configure_optimizers(), F.cross_entropy, loader)
        sizes = tracker.run.setting.batch_size, tracker.run.setting.steps_per_epoch
        results[name] = first, second, loaded, indices(rest), sizes
    forget_accelerators()
    return results


class Shard(IterableDataset):
    def __iter__(self):
        return iter(ROWS[dist.get_rank() * 9 :][:9])


class OwnShard(torch.utils.data.Sampler):
    num_replicas = 2

    def __len__(self):
        return 9

    def __iter__(self):
        return iter(range(dist.get_rank(), N, 2))


def other_data(folder):
    model, results = Model(), {}
    options = {"forward": forward, "callbacks": []}
    optimizer, results["shards"] = model.configure_optimizers(), []
    for loader in DataLoader(Shard(), 3), DataLoader(ROWS, 3, sampler=OwnShard()):
        tracker = sgd.track(model, optimizer, F.cross_entropy, loader, **options)
        results["shards"].append((tracker.run.setting.n, tracker.measure()["probe/loss"]))
    hidden = DataLoader(ROWS, batch_sampler=BatchSampler(sampler(), BATCH, False))
    with pytest.raises(ValueError, match="use_distributed_sampler=False"):
        fit(Model(), hidden, folder, 2, [ResumeSamplers()], max_steps=1)
    callback = DynamicsCallback(F.cross_entropy, **options)
    fit(Model(), DataLoader(ROWS, BATCH), folder, 2, [callback], max_epochs=1, overfit_batches=2)
    results["overfit"] = [
        group.data["index"].tolist() for group in callback.tracker.examples.groups()
    ]
    return results


def rank_main(rank, folder):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
    os.environ.update({key: str(value) for key, value in (place | loopback).items()})
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "set_epoch")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(table(folder, 2), folder / f"rank-{rank}.pt")
    dist.barrier()
    os._exit(0)  # The frameworks keep the process group, whose threads would hold up the exit.


@pytest.fixture(scope="module", params=[1, 2])
def results(request, tmp_path_factory):
    """Each rank's results. All runs on two ranks share one launch."""
    folder = tmp_path_factory.mktemp("table")
    if request.param == 1:
        return [table(folder, 1)]
    if not os.path.exists("/sys/class/net/lo"):
        pytest.skip("names Linux's loopback")
    on_two_ranks(rank_main, folder)
    return [torch.load(folder / f"rank-{rank}.pt") for rank in range(2)]


def assert_epoch(batches_by_rank, epoch, size):
    """Each step takes the next `size` examples of the order. The last may be filled up."""
    steps = [sorted(itertools.chain(*batches)) for batches in zip(*batches_by_rank, strict=True)]
    *full, last = sampler().order(epoch).split(size)
    assert steps[:-1] == [sorted(part.tolist()) for part in full]
    assert set(steps[-1]) >= set(last.tolist())


@pytest.mark.parametrize("how", STOPS)
@pytest.mark.parametrize("framework", LOOPS)
def test_every_example_is_trained_on_once_an_epoch_in_our_order(results, framework, how):
    ranks, k = len(results), steps_an_epoch(len(results))
    for epoch in range(EPOCHS):
        batches = [rank[framework, how][0][epoch * k :][:k] for rank in results]
        assert_epoch(batches, epoch, BATCH * ranks)
    for rank in results:
        assert rank[framework, how] == rank[framework, "unbroken"]
        _, sizes, losses = rank[framework, how]
        assert sizes == (N, BATCH * ranks, k, "random-reshuffle")
        assert losses[0] == pytest.approx(results[0]["Accelerate", "unbroken"][2][0])


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_accelerate_shards_once_and_resumes_under_each_option(results, name):
    size = BATCH * (1 if name == "split" else len(results))
    for epoch in range(2):
        assert_epoch([rank[name][epoch] for rank in results], epoch, size)
    for _, second, loaded, skipped, sizes in (rank[name] for rank in results):
        if name == "dispatched":  # Accelerate's own filling and skipping differ there.
            assert loaded[:-1] == second[2:-1]
        else:
            assert loaded == skipped == second[2:]
        assert sizes == (2 * size, math.ceil(len(second) / 2))


@pytest.mark.parametrize("stop", [2, 8, 9])
@pytest.mark.parametrize("stateful", [False, True])
def test_accelerate_resumes_with_workers_that_fetch_ahead(stateful, stop, tmp_path):
    accelerator, loader = prepared({"use_stateful_dataloader": stateful}, workers=1)
    for _ in itertools.islice(loader, stop):
        accelerator.save_state(tmp_path)
    accelerator, loader = prepared({"use_stateful_dataloader": stateful}, workers=1)
    accelerator.load_state(tmp_path)
    order = sampler().order(stop // 9)[stop % 9 * BATCH :]
    assert indices(loader) == [part.tolist() for part in order.split(BATCH)]


def test_a_place_that_accelerate_no_longer_shows_is_not_guessed(monkeypatch, tmp_path):
    monkeypatch.setattr("sgd_dynamics.samplers.dealers._COUNTER", "renamed")
    accelerator, loader = prepared({})
    with pytest.raises(RuntimeError, match="skip_first_batches"):
        for _ in loader:
            accelerator.save_state(tmp_path)


@pytest.mark.parametrize("results", [2], indirect=True)
def test_ranks_measure_all_that_they_train_on(results):
    loss = Model()(X, labels=torch.tensor([row["labels"] for row in ROWS]))["loss"].item()
    for rank in results:
        assert rank["shards"] == [(N, pytest.approx(loss))] * 2
        assert sorted(rank["overfit"]) == [[0, 2], [1, 3], [4, 6], [5, 7]]
