"""Streams are read as their workers would read them, or refused with a cure."""

import multiprocessing
import sqlite3

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from sgd_dynamics.objective import Examples


class Sources(IterableDataset):
    def __iter__(self):
        start = 100 * get_worker_info().id
        return iter(torch.arange(start, start + 8.0))


class Split(IterableDataset):
    rows = torch.arange(16.0)

    def __iter__(self):
        info = get_worker_info()
        return iter(self.rows[info.id :: info.num_workers] if info else self.rows)


@pytest.mark.parametrize("stream", [Sources, Split])
def test_all_the_workers_examples_are_read_once(stream):
    loader = DataLoader(stream(), 4, num_workers=2)
    found = [batch.data.tolist() for batch in Examples.read(loader).groups()]
    assert found == [batch.tolist() for batch in loader] and get_worker_info() is None


def test_a_stream_that_holds_a_cursor_is_refused():
    stream = Split()
    stream.cursor = sqlite3.connect(":memory:").cursor()
    with pytest.raises(ValueError, match="Cursor that cannot be copied"):
        Examples.read(DataLoader(stream, 4))


def test_a_counter_that_workers_share_is_not_moved():
    counter = multiprocessing.Value("i", 0)

    def collate(rows):
        with counter.get_lock():
            counter.value += 1
        return torch.stack(rows)

    assert len(Examples.read(DataLoader(Split(), 4, collate_fn=collate))) == 16
    assert counter.value == 0
