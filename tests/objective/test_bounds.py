"""The check before a GPU's kernel refuses just the values that the CPU's kernel refuses."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from sgd_dynamics.objective.model.device_guard import device_guard

TABLE, ROWS = torch.arange(12.0).view(3, 4), torch.tensor([True, False, True])
BY_INDEX = {
    "cross-entropy": lambda i: F.cross_entropy(TABLE, i),
    "an ignored class": lambda i: F.cross_entropy(TABLE, i, ignore_index=5),
    "pixels": lambda i: F.cross_entropy(TABLE.T[None, :, None], i[None, None]),
    "margin": lambda i: F.multi_margin_loss(TABLE, i),
    "embedding": lambda i: F.embedding(i, TABLE),
    "bag": lambda i: F.embedding_bag(i[None], TABLE),
    "gather": lambda i: TABLE.gather(1, i[None]),
    "scatter": lambda i: TABLE.clone().scatter_(1, i[None], 1.0),
    "add": lambda i: TABLE.index_add(0, i, TABLE),
    "fill": lambda i: TABLE.index_fill(1, i, 0),
    "select": lambda i: TABLE.index_select(-1, i),
    "take": lambda i: TABLE[0].take(i),
    "rows": lambda i: TABLE[i],
    "columns": lambda i: TABLE[:, i],
    "after a mask": lambda i: TABLE[ROWS, i[:2]],
    "assignment": lambda i: TABLE.clone().__setitem__((..., i), 0),
}
BY_CHANCE = {
    "input": lambda p: F.binary_cross_entropy(p, torch.ones(3)),
    "target": lambda p: F.binary_cross_entropy(torch.full((3,), 0.5), p),
    "coins": torch.bernoulli,
    "classes": lambda p: p.multinomial(1),
    "counts": torch.poisson,
}
CASES = [
    *((name, f, [0, index, 1]) for name, f in BY_INDEX.items() for index in (-100, *range(-5, 7))),
    *((name, f, [0.5, p, 1]) for name, f in BY_CHANCE.items() for p in (-0.1, 0, 1.5, torch.nan)),
]


@pytest.mark.parametrize("name", [*BY_INDEX, *BY_CHANCE])
def test_it_agrees_with_the_cpu(name):
    for _, function, values in (case for case in CASES if case[0] == name):
        try:
            function(torch.tensor(values))
        except (IndexError, RuntimeError):
            refused = pytest.raises((IndexError, RuntimeError), match="which takes values from")
        else:
            refused = nullcontext()
        with refused, device_guard(torch.device("cuda")):
            function(torch.tensor(values))
