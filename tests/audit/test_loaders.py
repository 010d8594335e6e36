import copy
import gc
import itertools
import os
import random
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset

import sgd_dynamics as sgd
from tests.audit.problem import agrees, clusters, dense_ratio, example_gradients, loader, network
from tests.ranks import on_two_ranks

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
X, Y = DATA = clusters(256)


def audit(batches, /, **options):
    return sgd.audit_order(network(), F.cross_entropy, batches, **options)


class Unsplit(IterableDataset):
    """Reshuffles in place with a generator of its own, and ignores the workers."""

    def __init__(self, noise=0.0):
        self.order, self.rng, self.noise = np.arange(256), np.random.default_rng(0), noise

    def __iter__(self):
        self.rng.shuffle(self.order)
        return ((X[i] + self.noise * torch.randn(6), Y[i], i) for i in self.order)


class Augmented(Dataset):
    def __init__(self):
        self.rng = random.Random(0)

    def __len__(self):
        return 256

    def __getitem__(self, index):
        return X[index] + 0.1 * torch.randn(6) + self.rng.random() * np.random.rand(), Y[index]


def first_two(model, batch):
    return model(batch[0]), batch[1]


@pytest.mark.parametrize(
    "build",
    [
        lambda: DataLoader(Augmented(), 16, shuffle=True),
        lambda: loader(DATA, None, 16, shuffle=True, generator=torch.Generator().manual_seed(1)),
        lambda: loader(DATA, sgd.ShuffleBuffer(256, 9), 16, num_workers=2, persistent_workers=True),
        lambda: DataLoader(Unsplit(), 16),
    ],
)
def test_training_ends_on_the_same_bits(build):
    def train(audited):
        model = network(middle=lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()))
        np.random.seed(0)
        batches, optimizer = build(), torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(2):
            for step, batch in enumerate(batches):
                F.cross_entropy(*first_two(model, batch)).backward()
                if audited and (epoch, step) == (0, 3):
                    sgd.audit_order(model, F.cross_entropy, batches, forward=first_two)
                optimizer.step()
                optimizer.zero_grad()
        return copy.deepcopy(model.state_dict())

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_workers_change_nothing_for_a_plain_loader():
    before = set(mp.active_children())
    alone = audit(loader(DATA, shuffle=True))
    helped = audit(loader(DATA, shuffle=True, num_workers=2, persistent_workers=True))
    assert set(mp.active_children()) <= before
    assert alone == helped
    assert "repeat" not in str(helped)


def test_the_users_loader_is_not_kept_alive():
    audit(loader(DATA))  # What a first call imports may hold on to its frames.
    gc.disable()
    try:
        audit(batches := loader(DATA, sgd.ShuffleBuffer(256, 9)))
        reference = weakref.ref(batches)
        del batches
        assert reference() is None
    finally:
        gc.enable()


def test_a_stream_that_each_worker_reads_whole_is_noticed():
    found = audit(DataLoader(Unsplit(), 8, num_workers=2), forward=first_two)
    assert found.repeats.within_rank == sgd.Estimate(0.5)
    assert agrees(found.variance_ratio[2], 2)
    assert "each of the 2 workers" in str(found)


@pytest.mark.parametrize("dataset", [TensorDataset(*DATA), Augmented()])
def test_an_order_that_repeats_is_noticed(dataset):
    def repeats(sampler):
        found = audit(DataLoader(dataset, 32, sampler=sampler))
        assert ("repeats each epoch" in str(found)) == found.repeats.each_epoch
        assert "copies" not in str(found)
        return found.repeats.each_epoch, found.repeats.sets_epoch

    assert repeats(sgd.SingleShuffle(256)) == (True, None)
    assert repeats(DistributedSampler(dataset, 1, 0)) == (True, "DistributedSampler")
    for scheme in (sgd.RandomReshuffle, sgd.FlipFlopSingleShuffle, sgd.WithReplacement):
        assert repeats(scheme(256)) == (False, None)


def test_an_augmented_stream_needs_ids():
    batches = DataLoader(Unsplit(noise=0.1), 32)
    assert "pass ids=" in str(audit(batches, forward=first_two))
    assert audit(batches, forward=first_two, ids=lambda batch: batch[2]).repeats.recognised


def test_copies_are_estimated_in_a_long_epoch():
    x, y = clusters(20_000)
    order = torch.cat([torch.randperm(20_000), torch.arange(5000)])
    share = audit([(x[i], y[i]) for i in order.split(1000)]).repeats.within_rank
    assert agrees(share, 0.2, at_most=0.05)


def test_part_of_an_endless_stream_is_called_a_part():
    found = audit(itertools.cycle(loader(DATA)), batches=8)
    assert (found.batches, found.whole_epoch, found.repeats.each_epoch) == (8, False, None)
    assert "only the first 8 batches" in str(found)


def check_against_dense(found, order):
    gradients = example_gradients(network(), *DATA)
    assert sorted(order) == list(range(256))
    for window in (1, 4):
        assert agrees(found.variance_ratio[window], dense_ratio(gradients, order, 8 * window), 0.6)
    assert found.repeats.within_rank.value == 0


def test_a_hugging_face_stream(tmp_path):
    import datasets

    files = [str(tmp_path / f"{shard}.parquet") for shard in range(4)]
    for file, i in zip(files, torch.arange(256).chunk(4), strict=True):
        datasets.Dataset.from_dict({"x": X[i], "y": Y[i], "id": i}).to_parquet(file)
    stream = datasets.IterableDataset.from_parquet(files, cache_dir=str(tmp_path / "cache"))
    stream = stream.shuffle(seed=0, buffer_size=16, max_buffer_input_shards=1).with_format("torch")
    batches = DataLoader(stream, 8, num_workers=2)
    found = audit(batches, forward=lambda model, batch: (model(batch["x"]), batch["y"]))
    check_against_dense(found, torch.cat([batch["id"] for batch in batches]).tolist())
    assert found.poorly_mixed
    assert found.repeats.sets_epoch == "IterableDataset"
    assert stream.epoch == 0


def test_a_webdataset_stream(tmp_path):
    import webdataset as wds

    files = [str(tmp_path / f"{shard}.tar") for shard in range(4)]
    for file, shard in zip(files, torch.arange(256).chunk(4), strict=True):
        with wds.TarWriter(file) as tar:
            for i in shard.tolist():
                tar.write({"__key__": str(i), "npy": X[i].numpy(), "cls": int(Y[i])})

    def stream(**options):
        samples = wds.WebDataset(files, shardshuffle=False, **options).compose(wds.detshuffle(16))
        return samples.decode().to_tuple("npy", "cls", "__key__")

    batches = wds.WebLoader(stream().batched(8), batch_size=None, num_workers=2)
    found = audit(batches, forward=first_two)
    check_against_dense(found, [int(key) for batch in batches for key in batch[2]])
    assert found.poorly_mixed
    unsplit = DataLoader(stream(workersplitter=None), 8, num_workers=2)
    assert audit(unsplit, forward=first_two).repeats.within_rank.value == 0.5


def rank_main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    order = sgd.ShuffleBuffer(256, 64)
    split = audit(loader(DATA, order, 4))
    expected = dense_ratio(example_gradients(network(), *DATA), order.order(0), 8)
    assert agrees(split.variance_ratio[1], expected)
    assert (split.batch_size, split.examples, split.repeats.across_ranks.value) == (8, 256, 0)

    same = audit(loader(DATA, shuffle=True))
    assert same.repeats.across_ranks.value == 0.5
    assert agrees(same.variance_ratio[1], 2)
    assert "across ranks" in str(same)

    normed = network(middle=lambda: nn.BatchNorm1d(8))
    uneven = list(loader(DATA, sgd.RandomReshuffle(256)))[: 16 - rank]
    assert agrees(sgd.audit_order(normed, F.cross_entropy, uneven).variance_ratio[1], 1, 0.5)
    if rank == 0:
        assert audit(loader(DATA), distributed=False).examples == 256
    dist.destroy_process_group()


@pytest.mark.skipif(not os.path.exists("/sys/class/net/lo"), reason="names Linux's loopback")
def test_ranks_are_audited_together(tmp_path):
    on_two_ranks(rank_main, tmp_path)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (TensorDataset(*DATA), {}, "Pass the DataLoader"),
        ([], {}, "at least 4|no batches"),
        (loader(DATA, batch_size=128), {}, "at least 4 batches"),
        (loader(DATA), {"windows": [17]}, "at most 16"),
        (loader(DATA), {"windows": [0]}, "A window must be"),
        (Unsplit(), {}, "first dimension is the example"),
        (loader((X * torch.nan, Y)), {}, "not finite"),
        ([(X[:1].expand(4, 6), Y[:4])] * 4, {}, "same gradient"),
    ],
)
def test_bad_input_is_named(batches, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        audit(batches, **options)
