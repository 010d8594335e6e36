"""Data as people have it: sampled evenly, in real batches, and left as it was."""

import itertools
import pickle
import queue
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import webdataset
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import sgd_dynamics as sgd
from sgd_dynamics.objective import Examples
from sgd_dynamics.objective.data import evenness, streams
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.private import Copier
from sgd_dynamics.tracker.data import TrainingData

X = torch.randn(4000, 3, generator=torch.Generator().manual_seed(0))
SORTED = X * torch.linspace(1, 3, len(X))[:, None]
IDS = torch.arange(len(X))
cursor, shared_rng = 0, np.random.default_rng(0)


@pytest.fixture(autouse=True)
def short_reading_limit(monkeypatch):
    monkeypatch.setattr(streams, "MOST_OF_UNKNOWN_LENGTH", 4000)


def read(source, independent=True, **options):
    plain = {"batch_size": None, "accumulate": None, "sampler": None, "prepare": None, "seed": 0}
    options = {"examples": 200, "ranks": 1, "device": torch.device("cpu"), **plain, **options}
    return TrainingData(source, independent=lambda _: independent, together=False, **options)


def ids(examples):
    return [group.data[1].tolist() for group in examples.groups()]


def measured(source, **options):
    model = nn.Linear(3, 1, bias=False)
    top = [sgd.callbacks.HessianEigenvalues(k=1)]

    def loss_fn(output, _):
        return output.square().mean()

    tracker = sgd.track(
        model, torch.optim.SGD(model.parameters()), loss_fn, source, callbacks=top, **options
    )
    return tracker.measure(), tracker


class Stream(IterableDataset):
    def __init__(self, x, size=None):
        self.x, self.size = x, size

    def __iter__(self):
        if self.size:
            return zip(self.x.split(self.size), IDS.split(self.size), strict=True)
        return zip(self.x, IDS, strict=True)


class SizedStream(Stream):
    def __len__(self):
        return len(self.x) // (self.size or 1)


def next_batch():
    global cursor
    start, cursor = cursor, (cursor + 20) % len(X)
    return X[start : start + 20] + shared_rng.random(), IDS[start : start + 20]


def cycle(loader):
    while True:
        yield from loader


class Shards:
    def __init__(self):
        self.position, self.rng = 0, random.Random(0)

    def next_batch(self):
        self.position = (self.position + 20) % len(X)
        return X[self.position :][:20] + self.rng.random(), IDS[self.position :][:20]


def random_batches():
    generator = torch.Generator().manual_seed(0)

    def get_batch():
        rows = torch.randint(len(X), (20,), generator=generator)
        return X[rows], rows

    return get_batch


def begun(generator):
    next(generator)
    return generator


ENDLESS = {
    "global variables": lambda: lambda: next_batch(),
    "a method": lambda: Shards().next_batch,
    "a closure": random_batches,
    "a generator": lambda: cycle(DataLoader(TensorDataset(X, IDS), 20, shuffle=True)),
    "a generator that has begun": lambda: begun(cycle(DataLoader(Stream(X), 20))),
    "a generator expression": lambda: (next_batch() for _ in itertools.count()),
}


@pytest.mark.parametrize("kind", ENDLESS)
def test_endless_data_is_sampled_and_training_loses_no_batch(kind, monkeypatch):
    taken = []
    for tracked in (False, True):
        monkeypatch.setitem(globals(), "cursor", 0)
        monkeypatch.setitem(globals(), "shared_rng", np.random.default_rng(0))
        torch.manual_seed(0)
        source = ENDLESS[kind]()
        take = source if callable(source) else source.__next__
        data = read(source) if tracked else None
        taken.append([take() for _ in range(2)])
    torch.testing.assert_close(*taken, rtol=0, atol=0)
    setting, sample = data.setting(""), ids(data.examples)
    assert (setting.batch_size, setting.examples, setting.replacement) == (20, 200, True)
    assert max(map(max, sample)) > 3000 and ids(data.pool(400))[:10] == sample


def test_what_cannot_be_read_without_harm_is_refused_with_the_cure():
    def teacher():
        weights = torch.randn(3)
        while True:
            yield (x := torch.randn(4, 3)), x @ weights

    def countdown(left):
        while left := left - 1:
            yield X[:4], IDS[:4]

    fed = queue.Queue()
    for source in (iter(DataLoader(Stream(X), 4)), begun(countdown(9)), lambda: fed.get()):
        with pytest.raises(ValueError, match=r"would take examples from training\. Pass"):
            read(source)
    with pytest.raises(ValueError, match="draws `weights` at random"):
        read(teacher())
    with pytest.raises(TypeError, match="Wrap it"):
        read(lambda split: None)
    with pytest.raises(ValueError, match="had not ended after 4,000"):
        read(random_batches(), examples=None)


@pytest.mark.parametrize("size", [None, 20])
@pytest.mark.parametrize("kind", [Stream, SizedStream])
def test_a_sorted_stream_is_sampled_over_its_whole_length(kind, size):
    record, tracker = measured(DataLoader(kind(SORTED, size), None if size else 20), examples=1000)
    setting = tracker.run.setting
    assert (setting.n, setting.batch_size, setting.steps_per_epoch) == (4000, 20, 200)
    expected = torch.linalg.eigvalsh(2 * SORTED.T @ SORTED / len(X))[-1].item()
    error = record["hessian/lambda_1_stderr"]
    assert abs(record["hessian/lambda_1"] - expected) < min(3 * error, 0.2 * expected)
    # A whole batch of like examples may count for as little as one example.
    assert 3 * error < 0.6 * expected * (size or 1) ** 0.5


@pytest.mark.parametrize("size", [None, 20, 200])
def test_past_the_reading_limit_a_drifting_stream_gets_no_error(size, monkeypatch):
    monkeypatch.setattr(streams, "MOST_BYTES", 2000 * 16)
    even, drifting = (
        read(DataLoader(SizedStream(x, size), None if size else 20, collate_fn=without_ids(size)))
        for x in (X, SORTED)
    )
    assert (even.examples.design_effect, drifting.examples.design_effect) == (1, np.inf)
    assert even.setting("").n == 4000 and "does not drift" in even.notes[0]
    loader = DataLoader(
        SizedStream(SORTED, size), None if size else 20, collate_fn=without_ids(size)
    )
    record, tracker = measured(loader, examples=200)
    assert not np.isfinite(record.get("hessian/lambda_1_stderr", np.nan))
    assert "describe its beginning" in " ".join(str(tracker.summary()).split())


def test_a_length_that_is_too_short_cuts_only_a_stream_that_never_ends():
    class Misleading(Stream):
        def __len__(self):
            return 100

    class Repeating(Misleading):
        def __iter__(self):
            return itertools.cycle(super().__iter__())

    assert [read(DataLoader(kind(X), 20)).setting("").n for kind in (Misleading, Repeating)] == [
        4000,
        100,
    ]


def test_your_own_batch_sampler_is_read_from_its_first_epoch_wherever_it_stands():
    class Pairs:
        def __init__(self):
            self.order = sgd.RandomReshuffle(40)

        def __len__(self):
            return 20

        def __iter__(self):
            return zip(*[iter(self.order)] * 2, strict=True)

    loader = DataLoader(TensorDataset(X, IDS), batch_sampler=Pairs())
    loader.batch_sampler.order.load_state_dict({"epoch": 2, "position": 10})
    assert ids(read(loader).examples) == sgd.RandomReshuffle(40).order(0).view(20, 2).tolist()


def test_a_web_loader_gives_batches(tmp_path):
    with webdataset.TarWriter(shard := str(tmp_path / "shard.tar")) as writer:
        for index in range(12):
            writer.write({"__key__": str(index), "npy": X[index].numpy(), "cls": index})
    rows = webdataset.WebDataset(shard, shardshuffle=False).decode().to_tuple("npy", "cls")
    loader = webdataset.WebLoader(rows.batched(4), batch_size=None)
    assert ids(read(loader).examples) == IDS[:12].view(3, 4).tolist()


def without_ids(size):
    return lambda items: (x := items[0] if size else torch.stack([x for x, _ in items]), x[:, 0])


def test_the_tests_of_evenness_rarely_alarm_and_find_the_variance_of_like_examples():
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(30, 40, 10, 4, generator=generator)
    samples = [[Batch.of(batch) for batch in sample] for sample in noise]
    assert not any(evenness.drifts(s) or evenness.design_effect(s) > 1 for s in samples)
    # With half of the variance between batches, a mean over 10 has 5.5 times the variance.
    like = torch.randn(200, 10, generator=generator) + torch.randn(200, 1, generator=generator)
    assert evenness.design_effect([Batch.of(row) for row in like]) == pytest.approx(5.5, rel=0.2)


def test_a_subset_holds_real_batches_where_examples_interact():
    data = TensorDataset(SORTED, IDS)
    uneven = [part.tolist() for part in IDS.split([10, 30] * 100)]
    for loader in (DataLoader(data, 30), DataLoader(data, batch_sampler=uneven)):
        real = [labels.tolist() for _, labels in loader]
        for source in (loader, list(loader)):
            sampled = read(source, independent=False)
            small, large = ids(sampled.examples), ids(sampled.pool(1000))
            assert all(group in real for group in large) and large[: len(small)] == small
            assert min(map(min, small)) < 1000 and max(map(max, small)) > 3000
            assert sampled.examples.design_effect > 10
    assert "batches hold like examples" in read(DataLoader(data, 30)).notes[0]


def test_one_graph_keeps_its_nodes_in_order():
    data = TensorDataset(X[:50], IDS[:50])
    for source in (data, data.tensors, DataLoader(data, 50, shuffle=True)):
        assert ids(read(source, batch_size=50, examples=10).examples) == [list(range(50))]


def test_a_graph_network_gets_the_gradient_of_its_one_graph():
    edges, model = torch.rand(50, 50).round(), nn.Linear(3, 1)

    def forward(model, batch):
        return model(edges @ batch[0] / 25), batch[1]

    graph = X[:50], X[:50, :1]
    loss = F.mse_loss(*forward(model, graph))
    expected = torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])
    optimizer, options = torch.optim.SGD(model.parameters()), {"batch_size": 50, "callbacks": []}
    tracker = sgd.track(model, optimizer, F.mse_loss, graph, forward=forward, **options)
    assert tracker.measure()["probe/gradient_norm"] == pytest.approx(expected.norm().item())


def boxes(counts):
    return torch.tensor([[image, 0.5] for image, count in enumerate(counts) for _ in range(count)])


@pytest.mark.parametrize("most", [1, 3])
def test_a_table_of_boxes_stays_with_its_images(most):
    def collate(samples):
        return torch.stack([x for x, _ in samples]), boxes([count for _, count in samples])

    loader = DataLoader([(X[i], 1 + i * i % 5 % most) for i in range(24)], 4, collate_fn=collate)
    for source in (loader, list(loader)):
        examples = read(source).examples
        assert (len(examples), examples.batch_size) == (24, 4)
        torch.testing.assert_close([group.data for group in examples.groups()], list(loader))
    assert not any(batch.divisible for batch in Examples.read(loader).batches)


def test_detection_batches_count_their_images():
    images = [torch.zeros(3, 4, 4)] * 3
    batch = images, [{"boxes": torch.zeros(3, 4), "labels": torch.zeros(3)}] * 3
    for source, n in ((batch, 3), ([batch, batch], 6), ((images[:2], batch[1][:2]), 2)):
        examples = Examples.read(source)
        assert len(examples) == n and not any(part.divisible for part in examples.batches)


class Lazy(Dataset):
    """Opens its file on first use, counts its reads, and changes what it has stored."""

    def __init__(self, path):
        self.path, self.file, self.reads = path, None, {"count": 0}
        self.rows = [{"y": i} for i in range(100)]

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.file = self.file or open(self.path, "rb")  # noqa: SIM115
        self.file.seek(index)
        self.reads["count"] += 1
        self.rows[index]["x"] = torch.tensor(self.file.read(1)[0] + shared_rng.random())
        return self.rows[index]


class Masking:
    generator = None

    def __call__(self, rows):
        self.generator = self.generator or torch.Generator().manual_seed(1)
        noise = torch.rand(len(rows), generator=self.generator)
        return torch.stack([r["x"] for r in rows]) + noise, torch.tensor([r.pop("y") for r in rows])


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_the_data_set_the_collator_and_prepare_end_as_they_began(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(100)))
    loader, calls = DataLoader(Lazy(tmp_path / "data"), 5, collate_fn=Masking()), []
    before = pickle.dumps((loader, shared_rng))
    data = read(loader, examples=20, prepare=lambda batch: calls.append(1) or batch)
    x, y = data.pool(50).groups(50)[0].data
    assert pickle.dumps((loader, shared_rng)) == before and not calls
    assert len(set(y.tolist())) == 50 and (x - y - 1).abs().max() < 1


def test_a_copy_shares_the_data_and_still_protects_it():
    class Shuffling(IterableDataset):
        def __init__(self):
            self.rows, self.images = np.arange(4e5).reshape(100, -1), torch.zeros(100, 4000)

        def __iter__(self):
            np.random.shuffle(self.rows)
            return iter(self.rows[:, :2])

    stream = Shuffling()
    twin = Copier()(stream)
    assert twin.images is stream.images and np.shares_memory(twin.rows, stream.rows)
    assert len(read(DataLoader(stream, 10)).examples) == 100
    assert (np.diff(stream.rows[:, 0]) > 0).all()


WRITES = {
    "method": lambda row: row.add_(1),
    "item": lambda row: row.__setitem__(slice(None), 1),
    "out": lambda row: torch.add(row, 1, out=row),
    "inplace": lambda row: F.threshold(row, 0, 1, inplace=True),
    "numpy": lambda row: row.numpy().fill(1),
}
STORES = {
    "tensor": lambda: torch.zeros(100, 4000),
    "array": lambda: np.zeros((100, 4000), np.float32),
    "list": lambda: [torch.zeros(3) for _ in range(100)],
}


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("write", WRITES)
def test_a_data_set_that_writes_to_its_data_writes_to_a_copy(write, store):
    class Writing(Dataset):
        def __init__(self):
            self.rows = STORES[store]()

        def __len__(self):
            return 100

        def __getitem__(self, index):
            WRITES[write](torch.as_tensor(self.rows[index]))
            return self.rows[index][:3], index

    dataset = Writing()
    x, _ = read(DataLoader(dataset, 10), examples=10).examples.groups()[0].data
    assert x.eq(1).all() and not any(row.any() for row in dataset.rows)


@pytest.mark.parametrize("base", ["RandomSampler", "DistributedSampler", "Sampler"])
def test_a_sampler_with_an_order_of_its_own_is_run_whatever_its_class(base):
    class Evens(getattr(torch.utils.data, base)):
        def __init__(self):
            self.data_source = self.dataset = X
            self.num_replicas, self.shuffle, self.replacement = 2, True, False

        def __len__(self):
            return 20

        def __iter__(self):
            return iter(range(0, 40, 2))

    data = read(DataLoader(TensorDataset(X, IDS), 10, sampler=Evens()))
    assert ids(data.examples) == [list(range(0, 20, 2)), list(range(20, 40, 2))]
    assert data.setting("").n == 20 and data.setting("").scheme.startswith("order unknown")


def test_a_stream_from_an_open_file_keeps_its_place(tmp_path):
    class Lines(IterableDataset):
        def __iter__(self):
            return map(float, self.file)

    (tmp_path / "lines").write_text("\n".join(map(str, range(12))))
    stream = Lines()
    with open(tmp_path / "lines") as stream.file:
        assert read(DataLoader(stream, 4)).examples.groups(12)[0].data.tolist() == list(range(12))
        assert list(stream) == list(range(12))


def test_frozen_noise_is_not_the_noise_that_made_toy_data():
    torch.manual_seed(0)
    x = torch.randn(64, 2)
    noisy = read((x, x), prepare=lambda batch: (torch.randn_like(batch[0]), batch[1]))
    assert F.mse_loss(*noisy.examples.batches[0].data) > 1


def test_a_list_of_rows_is_not_taken_for_batches():
    rows = list(zip(torch.randn(40, 5), torch.randn(40, 1), strict=True))
    with pytest.raises(ValueError, match="wrap the list in a DataLoader"):
        Examples.read(rows, batch_size=8)
