import itertools
import pickle
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare, ks_2samp

import sgd_dynamics as sgd
from sgd_dynamics.samplers import scheme_of

NAMES = [
    "shuffle-buffer-7",
    "shuffle-buffer-7-shard-4",
    "shuffle-buffer-7-like-datasets",
    "shuffle-buffer-7-shard-3-like-webdataset",
    "block-shuffle-2-shard-4",
    "stratified",
]


@given(st.sampled_from(NAMES), st.integers(1, 40), st.integers(1, 3))
def test_every_epoch_holds_each_example_once_over_the_ranks(name, n, ranks):
    scheme = scheme_of(name, labels=np.arange(n) % 3)
    samplers = [scheme(n, seed=1, rank=rank, world_size=ranks) for rank in range(ranks)]
    for _ in range(2):
        order = [index for step in zip(*samplers, strict=True) for index in step]
        assert sorted(order[:n]) == list(range(n))
    assert scheme.name == samplers[0].name == name
    assert not scheme.uniform


@pytest.mark.parametrize("name", NAMES)
def test_resuming_continues_the_epoch(name):
    scheme = scheme_of(name, labels=np.arange(30) % 3)
    sampler, resumed = scheme(30, seed=2), pickle.loads(pickle.dumps(scheme(30, seed=2)))
    first = list(sampler)
    seen = list(itertools.islice(iter(sampler), 11))
    resumed.load_state_dict(sampler.state_dict())
    assert seen + list(resumed) == sampler.order(1).tolist() != first
    assert scheme_of(sampler)(30, seed=2).order(0).tolist() == first


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        (sgd.ShuffleBuffer(9, 3), sgd.ShuffleBuffer(9, 4)),
        (sgd.BlockShuffle(9, 3), sgd.BlockShuffle(9, 2)),
        (sgd.Stratified([0, 0, 1]), sgd.Stratified([0, 1, 1])),
    ],
)
def test_a_state_saved_with_other_options_is_refused(saved, other):
    with pytest.raises(ValueError, match="was saved with"):
        other.load_state_dict(saved.state_dict())


def test_a_small_buffer_gives_its_enumerated_orders_equally_often():
    # With two slots, each of the first three places goes to one of two examples.
    possible = [p for p in itertools.permutations(range(4)) if all(p[t] <= t + 1 for t in range(4))]
    sampler = sgd.ShuffleBuffer(4, buffer=2)
    counts = Counter(tuple(sampler.order(epoch).tolist()) for epoch in range(800))
    assert sorted(counts) == possible
    assert chisquare(list(counts.values())).pvalue > 1e-3


def library_order(library, n, buffer, seed, **options):
    if library == "datasets":
        from datasets import Dataset

        stream = Dataset.from_dict({"i": range(n)}).to_iterable_dataset()
        return next(stream.shuffle(seed=seed, buffer_size=buffer).iter(n))["i"]
    from webdataset import filters

    return list(filters.shuffle(buffer, rng=random.Random(seed), **options)(iter(range(n))))


@pytest.mark.parametrize(
    ("like", "library", "options"),
    [
        ("datasets", "datasets", {}),
        ("webdataset", "webdataset", {}),
        (None, "webdataset", {"initial": 400}),
    ],
)
def test_displacements_are_those_of_the_real_library(like, library, options):
    n, buffer, epochs = 2000, 400, range(8)
    theirs = np.array([library_order(library, n, buffer, seed, **options) for seed in epochs])

    def distance(like):
        ours = np.array([sgd.ShuffleBuffer(n, buffer, like=like).order(e) for e in epochs])
        # The variants differ most at the start of an epoch.
        pairs = [(ours - np.arange(n))[:, :400], (theirs - np.arange(n))[:, :400]]
        whole = ks_2samp((ours - np.arange(n)).ravel(), (theirs - np.arange(n)).ravel())
        return max(ks_2samp(*map(np.ravel, pairs)).statistic / 2, whole.statistic)

    assert distance(like) < 0.022  # The 0.1% level for two samples of 16,000.
    assert all(distance(other) > 0.04 for other in {None, "datasets", "webdataset"} - {like})


def test_shards_stay_whole_and_blocks_mix_only_their_shards():
    stream = sgd.ShuffleBuffer(40, buffer=1, shard=5).order(0).view(8, 5)
    assert torch.equal(stream - stream[:, :1], torch.arange(5).expand(8, 5))
    assert stream[:, 0].tolist() != sorted(stream[:, 0].tolist())
    blocks = sgd.BlockShuffle(60, shard=5, block=3).order(0).view(4, 15) // 5
    for block in blocks:
        assert block.unique(return_counts=True)[1].tolist() == [5, 5, 5]
        assert len(block.unique_consecutive()) > 3


def test_every_stretch_of_a_stratified_order_holds_the_classes_in_proportion():
    labels = np.repeat(["cat", "dog", "eel"], [600, 300, 100])
    order = labels[sgd.Stratified(labels).order(0)]
    for name, share in [("cat", 0.6), ("dog", 0.3), ("eel", 0.1)]:
        excess = np.cumsum((order == name) - share)
        assert np.ptp(excess) < 3  # A uniform shuffle strays by 10 to 20.


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sgd.ShuffleBuffer(5, buffer=0), "buffer must be"),
        (lambda: sgd.ShuffleBuffer(5, like="tf"), "like must be"),
        (lambda: sgd.BlockShuffle(5, block=0), "block must be"),
        (lambda: sgd.Stratified(torch.eye(3)), "one class for each"),
        (lambda: sgd.Stratified([0.5, 1.5]), "Bin continuous"),
        (lambda: scheme_of("shuffle-buffer-big"), "Choose from"),
        (lambda: scheme_of("stratified"), "needs the labels"),
        (lambda: scheme_of(sgd.Stratified([0, 1]))(3), "2 labels"),
    ],
)
def test_bad_options_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
